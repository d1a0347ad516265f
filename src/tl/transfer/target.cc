#include "tl/transfer/target.h"

#include <algorithm>

#include "base/log.h"

namespace skua::transfer {
namespace {

using Step = Fragment::Step;

// A request that is larger than our own fragments is served in parts; this is how far it has come.
std::size_t served(const Fragment& fragment) { return fragment.address - fragment.request.address; }

Error withdrawn() { return fail(UCS_ERR_INVALID_ADDR, "the buffer was deregistered during the transfer"); }

}  // namespace

Result<> Target::take_request(Link& link, const Message& request) {
  if (link.requests_ >= kMaxRequests)
    return fail(UCS_ERR_EXCEEDS_LIMIT, "the peer has too many staging requests");
  Fragment& fragment =
      shop_.new_fragment(link, request.kind == Message::Kind::read, request.address, request.length);
  fragment.is_request = true;
  fragment.request = request;
  ++link.requests_;
  if (const Result<> accepted = accept(fragment); !accepted) refuse(fragment, accepted.error());
  return {};
}

Result<> Target::accept(Fragment& fragment) {
  const Message& request = fragment.request;
  auto binding =
      registry_.admit(request.token, request.address, request.length,
                      fragment.sends ? UCT_MD_MEM_ACCESS_REMOTE_GET : UCT_MD_MEM_ACCESS_REMOTE_PUT);
  SKUA_TRY(binding);
  fragment.binding = std::move(*binding);

  if (Pool* shared = fragment.link->peer_pool()) {
    if (!shared->holds_fragment(request.window.address, request.length)) {
      return fail(UCS_ERR_INVALID_ADDR, "the request reaches outside its sender's pool");
    }
    fragment.pool = shared;
    fragment.offset = request.window.address;
    copy(fragment);
    return {};
  }
  SKUA_TRY(shop_.open_pool());
  fragment.step = Step::starved;
  starved_.push(fragment);
  return {};
}

unsigned Target::feed_starved() {
  unsigned count = 0;
  for (; !starved_.empty() && find_room(starved_.front()); ++count) begin_part(starved_.pop());
  return count;
}

bool Target::find_room(Fragment& fragment) {
  const std::size_t length =
      std::min(fragment.request.length - served(fragment), shop_.source.largest_fragment);
  const auto room = shop_.service_room->take(length);
  if (!room) return false;
  fragment.length = length;
  fragment.pool = shop_.pool;
  fragment.offset = *room;
  return true;
}

void Target::begin_part(Fragment& fragment) {
  if (fragment.sends) return copy(fragment);
  shop_.enqueue(fragment, Step::queued);
}

void Target::copy(Fragment& fragment) {
  md::Binding& binding = *fragment.binding;
  if (binding.is_gpu() && !binding.revoked()) return shop_.start_copy(fragment, binding.access.allocation);
  if (!binding.while_live([&] { Workshop::copy_on_host(fragment); })) return refuse(fragment, withdrawn());
  copied(fragment);
}

void Target::copied(Fragment& fragment) {
  if (fragment.status != UCS_OK)
    return refuse(fragment, fail(fragment.status, "its GPU failed to copy the bytes"));
  // Its owner may have reused the buffer under the copy.
  if (fragment.sends && fragment.binding->revoked()) return refuse(fragment, withdrawn());
  if (fragment.sends && fragment.link->peer_pool() == nullptr) return shop_.enqueue(fragment, Step::queued);
  end_part(fragment);
}

void Target::crossed(Fragment& fragment) {
  if (fragment.sends) return end_part(fragment);
  copy(fragment);
}

void Target::end_part(Fragment& fragment) {
  shop_.counters.add(Counter::served_bytes, fragment.length);
  release_room(fragment);
  fragment.address += fragment.length;
  if (served(fragment) == fragment.request.length) return shop_.enqueue(fragment, Step::replying);
  fragment.step = Step::starved;
  starved_.push_front(fragment);
}

void Target::refuse(Fragment& fragment, const Error& error) {
  if (log::first_time(fmt::format("refuse a request {}", static_cast<int>(error.status)))) {
    log::warn("refused a peer's {}: {}", fragment.sends ? "get" : "put", error.message);
  }
  release_room(fragment);
  fragment.status = error.status == UCS_ERR_NO_RESOURCE ? UCS_ERR_NO_MEMORY : error.status;
  fragment.cause = error.message;
  shop_.enqueue(fragment, Step::replying);
}

bool Target::post(Fragment& fragment) {
  Link& link = *fragment.link;
  const Message& request = fragment.request;
  if (fragment.step == Step::replying) {
    if (!link.send_message({.tag = request.tag, .status = fragment.status, .cause = fragment.cause}))
      return false;
    forget(fragment);
    return true;
  }
  const WireAddress here = fragment.pool->for_wire(fragment.offset);
  const WireAddress there{request.window.address + served(fragment), request.window.key};
  if (!(fragment.sends ? link.write(here, there, fragment.length, request.window_needs_flush, fragment)
                       : link.read(here, there, fragment.length, fragment))) {
    return false;
  }
  fragment.step = Step::moving;
  return true;
}

void Target::abandon(Link& link) {
  if (link.requests_ == 0) return;
  starved_.remove_if([&](const Fragment& fragment) { return fragment.link == &link; });
  link.outbox_.remove_if([](const Fragment& fragment) { return fragment.is_request; });
  for (Fragment& fragment : shop_.fragments.all()) {
    if (fragment.link == &link && fragment.is_request) forget(fragment);
  }
}

void Target::release_room(Fragment& fragment) {
  if (fragment.pool != nullptr && fragment.link->peer_pool() == nullptr) {
    shop_.service_room->give_back(fragment.offset, fragment.length);
  }
  fragment.pool = nullptr;
}

void Target::forget(Fragment& fragment) {
  release_room(fragment);
  --fragment.link->requests_;
  shop_.recycle(fragment);
}

}  // namespace skua::transfer
