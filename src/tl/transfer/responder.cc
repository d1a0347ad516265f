#include "tl/transfer/responder.h"

#include <algorithm>

#include "base/log.h"

namespace skua::transfer {
namespace {

using Kind = Message::Kind;

Error deregistered() { return fail(UCS_ERR_INVALID_ADDR, "the buffer was deregistered during the transfer"); }

}  // namespace

bool Request::acquire() {
  return binding->acquire(part()) && (Fragment::acquire() || (binding->release(part()), false));
}

bool Request::release() {
  binding->release(part());
  return Fragment::release();
}

Result<> Responder::take_request(Link& link, const Message& message) {
  LinkState::Incoming& incoming = link.state.incoming;
  if (incoming.requests > kMaxRequests) return fail(UCS_ERR_EXCEEDS_LIMIT, "the peer has too many requests");
  if (incoming.stopped) return {};
  if (incoming.requests++ == 0) ++busy_links_;
  Request& request = requests_.take();
  request.role = this;
  request.is_pipelined = true;
  request.link = &link;
  request.sends = message.kind == Kind::read;
  request.address = message.address;
  request.asked = message;
  if (message.kind != Kind::map) {
    incoming.waiting.push(request);
    resources_.schedule(link);
    return {};
  }
  // Not behind the others, which may be waiting for the peer's own answer to one of these.
  auto exported = resources_.registry.export_at(message.token, message.address);
  if (exported) request.exported = std::make_unique<md::Export>(std::move(*exported));
  answer(request, exported ? Result<>() : exported.error());
  return {};
}

bool Responder::start_next(Link& link) {
  Queue<Request>& waiting = link.state.incoming.waiting;
  if (waiting.empty()) return false;
  Request& request = waiting.pop();
  if (request.asked.kind == Kind::atomic) return answer(request, apply_atomic(request)), true;
  const Result<bool> started = start_part(request);
  if (!started) return answer(request, started.error()), true;
  if (!*started) waiting.push_front(request);
  return *started;
}

// Before each copy, since the application may have run in between.
Result<> Responder::admit(Request& request) {
  const Message& asked = request.asked;
  const bool is_atomic = asked.kind == Kind::atomic;
  const std::uint64_t right = is_atomic       ? UCT_MD_MEM_ACCESS_REMOTE_ATOMIC
                              : request.sends ? UCT_MD_MEM_ACCESS_REMOTE_GET
                                              : UCT_MD_MEM_ACCESS_REMOTE_PUT;
  request.unmaps = ucx::count_unmaps();
  auto binding = resources_.registry.admit(
      asked.token, request.address, is_atomic ? asked.atomic.size : asked.length - request.served(), right);
  SKUA_TRY(binding);
  request.binding = std::move(*binding);
  return {};
}

// Another thread may unmap host memory at any moment. One that has started since admit() is not held up.
template <class Access>
Result<> Responder::access_host(Request& request, const Access& access) {
  for (;;) {
    if (!request.acquire()) return deregistered();
    bool is_mapped = false;
    {
      const ucx::UnmapGuard guard(request.address, request.address + request.length);
      is_mapped = ucx::count_unmaps() == request.unmaps;
      if (is_mapped) access();
    }
    request.release();
    if (is_mapped) return {};
    SKUA_TRY(admit(request));
  }
}

Result<> Responder::apply_atomic(Request& request) {
  const Atomic& atomic = request.asked.atomic;
  request.length = atomic.size;
  SKUA_TRY(admit(request));
  if (request.address % atomic.size != 0) {
    return fail(UCS_ERR_INVALID_ADDR, "an atomic's address {:#x} is not aligned", request.address);
  }
  if (!request.binding->is_gpu()) {
    return access_host(request, [&] { request.value = apply_on_host(atomic, request.address); });
  }
  if (!request.acquire()) return deregistered();
  const auto found = apply_on_gpu(atomic, request.binding->access.allocation, request.address);
  request.release();
  SKUA_TRY(found);
  request.value = *found;
  return {};
}

// False while it waits for room in the pool, or for a mapping.
Result<bool> Responder::start_part(Request& request) {
  const Message& asked = request.asked;
  request.length = asked.length - request.served();
  if (asked.window_token != 0) return start_relayed(request);
  if (LocalPeer* peer = request.link->local_peer()) {
    SKUA_TRY(admit(request));
    if (!resources_.registry.settings().allows(Route::staged)) {
      return fail(UCS_ERR_UNSUPPORTED,
                  "a buffer cannot go zero-copy, and UCX_SKUA_ROUTES leaves out staged.");
    }
    if (!peer->pool->holds_fragment(asked.window.address, asked.length)) {
      return fail(UCS_ERR_INVALID_ADDR, "the request reaches outside its sender's pool");
    }
    copy_with_host(request, *peer->pool, asked.window.address);
    return true;
  }

  if (request.binding == nullptr) SKUA_TRY(admit(request));
  SKUA_TRY(resources_.open_host_pool());
  HostPool& pool = *resources_.host().pool;
  const auto block =
      pool.for_network_responders.take(request.link->state.incoming.host_pool_bytes, busy_links_,
                                       std::min(request.length, resources_.largest_fragment()), true);
  if (!block) return false;
  request.block = *block;
  request.length = block->length;
  if (!request.sends) return resources_.enqueue(request), true;
  SKUA_TRY(admit(request));
  copy_with_host(request, pool, block->offset);
  return true;
}

Result<bool> Responder::start_relayed(Request& request) {
  const Message& asked = request.asked;
  SKUA_TRY(admit(request));
  if (request.link->local_peer() == nullptr || !request.binding->is_gpu()) {
    return fail(UCS_ERR_UNSUPPORTED, "only GPU memory of this host can be relayed");
  }
  const md::Allocation& user = request.binding->access.allocation;
  const auto import = mapper_.locate(*request.link, user, asked.window_token, asked.window.address);
  SKUA_TRY(import);
  if (*import == nullptr) return false;
  if (!(*import)->range.holds({asked.window.address, asked.window.address + asked.length})) {
    return fail(UCS_ERR_INVALID_ADDR, "the request reaches outside its sender's pool");
  }
  SKUA_TRY(mapper_.start_copy(request, user, **import, asked.window_token, asked.window.address));
  return true;
}

void Responder::copy_with_host(Request& request, HostPool& pool, std::size_t offset) {
  md::Binding& binding = *request.binding;
  if (binding.is_gpu()) return resources_.copy_with_host(request, binding.access.allocation, pool, offset);
  request.status =
      access_host(request, [&] { request.copy_on_host(pool, offset); }) ? UCS_OK : UCS_ERR_INVALID_ADDR;
  copied(request);
}

void Responder::copied(Fragment& fragment) {
  auto& request = static_cast<Request&>(fragment);
  if (request.link->state.incoming.stopped) return forget(request);
  if (request.status == UCS_ERR_INVALID_ADDR) {
    // What has gone may be the peer's pool instead, and then another path will do.
    const bool is_still_there = request.import != nullptr && admit(request);
    return answer(request, is_still_there ? fail(UCS_ERR_BUSY, "the relay pool has gone") : deregistered());
  }
  if (request.status != UCS_OK)
    return answer(request, fail(request.status, "its GPU failed to copy the bytes"));
  if (request.sends && request.block.budget != nullptr) return resources_.enqueue(request);
  end_part(request);
}

void Responder::moved(Fragment& fragment) {
  auto& request = static_cast<Request&>(fragment);
  if (request.link->state.incoming.stopped) return forget(request);
  if (request.sends) return end_part(request);
  if (const Result<> admitted = admit(request); !admitted) return answer(request, admitted);
  copy_with_host(request, *resources_.host().pool, request.block.offset);
}

void Responder::end_part(Request& request) {
  if (request.import == nullptr) resources_.counters.add(Counter::served_bytes, request.length);
  if (request.import != nullptr && request.link->state.copies == 0)
    request.value = 1 + resources_.copies.extra_delay_within(request.binding->access.allocation).count();
  request.address += request.length;
  if (request.served() == request.asked.length) return answer(request, {});
  request.drop_resources();
  request.link->state.incoming.waiting.push_front(request);
  resources_.schedule(*request.link);
}

void Responder::answer(Request& request, const Result<>& outcome) {
  if (!outcome) {
    const Error& error = request.error.emplace(outcome.error());
    // The peer has other paths than those within the GPUs, and logs it if they fail too.
    const bool is_last_resort = request.asked.kind != Kind::map && request.asked.window_token == 0;
    if (is_last_resort &&
        log::first_time(fmt::format("refuse a request {}", static_cast<int>(error.status)))) {
      log::warn("refused a peer's {}: {}",
                request.asked.kind == Kind::atomic ? "atomic"
                : request.sends                    ? "get"
                                                   : "put",
                error.message);
    }
  }
  request.drop_resources();
  request.is_answered = true;
  resources_.enqueue(request);
}

bool Responder::post(Fragment& fragment) {
  auto& request = static_cast<Request&>(fragment);
  if (request.is_answered) return send_answer(request) && (forget(request), true);
  const Message& asked = request.asked;
  const WireAddress here = resources_.host().for_wire(request.block.offset);
  const WireAddress there{asked.window.address + request.served(), asked.window.key};
  return request.sends ? request.link->write(here, there, request.length, asked.window_needs_flush, request)
                       : request.link->read(here, there, request.length, request);
}

bool Responder::send_answer(const Request& request) {
  Message message{.kind = request.asked.kind == Kind::map ? Kind::mapping : Kind::reply,
                  .tag = request.asked.tag,
                  .value = request.value};
  if (request.error) {
    message.status = request.error->status == UCS_ERR_NO_RESOURCE ? UCS_ERR_NO_MEMORY : request.error->status;
    message.cause = request.error->message;
  }
  if (request.exported == nullptr) return send_message(*request.link, message);
  const auto& [range, region, handle] = *request.exported;
  const SharedAllocation shared{range.begin,       range.length(),          region.slot,
                                region.generation, bool(handle.descriptor), handle.bytes};
  message.shared = &shared;
  return send_message(*request.link, message, handle.descriptor.get());
}

void Responder::stop(Link& link) {
  LinkState::Incoming& incoming = link.state.incoming;
  incoming.stopped = true;
  if (incoming.requests == 0) return;
  while (!incoming.waiting.empty()) forget(incoming.waiting.pop());
  link.state.outbox.remove_if([&](Fragment& fragment) {
    return fragment.role == this && (forget(static_cast<Request&>(fragment)), true);
  });
  resources_.copies.cancel([&](const md::CopyJob& job) {
    const auto& fragment = static_cast<const Fragment&>(job);
    return fragment.role == this && fragment.link == &link;
  });
}

void Responder::forget(Link& link) {
  for (auto request = requests_.all().begin(); link.state.incoming.requests != 0; ++request) {
    if (request->link == &link) forget(*request);
  }
  link.state.incoming.stopped = false;
}

void Responder::forget(Request& request) {
  request.drop_resources();
  if (--std::exchange(request.link, nullptr)->state.incoming.requests == 0) --busy_links_;
  request.binding.reset();
  request.is_answered = false;
  request.value = 0;
  request.error.reset();
  request.exported.reset();
  requests_.give_back(request);
}

}  // namespace skua::transfer
