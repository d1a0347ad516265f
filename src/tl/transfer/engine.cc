#include "tl/transfer/engine.h"

#include <algorithm>

namespace skua::transfer {
namespace {

// Fragments that one progress call starts for a link. Host copies run in it, and should not hold up
// the replies that free the pool.
constexpr unsigned kMaxRounds = 64;

// From here on, the GPU starts on a request while its user is still posting the rest.
constexpr Load kWorthStartingEarly{.bytes = std::size_t{128} << 20, .transfers = 256};

Transfer transfer_of(Transfer::Kind kind, const LocalBuffer& local, const RemoteBuffer& remote,
                     uct_completion_t* completion) {
  return {.link = &remote.link,
          .origin = &remote.origin,
          .kind = kind,
          .local = local.address,
          .access = local.access,
          .remote = remote.address,
          .key = remote.key,
          .length = local.length,
          .completion = completion};
}

}  // namespace

Engine::Engine(md::Registry& registry, Counters& counters, PoolSource pool)
    : resources_(registry, counters, std::move(pool)),
      mapper_(resources_),
      initiator_(resources_, mapper_),
      responder_(resources_, mapper_) {}

ucs_status_t Engine::put(const LocalBuffer& from, const RemoteBuffer& to, uct_completion_t* completion) {
  return start(transfer_of(Transfer::Kind::put, from, to, completion));
}

ucs_status_t Engine::get(const LocalBuffer& to, const RemoteBuffer& from, uct_completion_t* completion) {
  return start(transfer_of(Transfer::Kind::get, to, from, completion));
}

ucs_status_t Engine::start(const Transfer& transfer) {
  const ucs_status_t status = initiator_.start(transfer);
  if (status != UCS_INPROGRESS || !resources_.is_local() || transfer.access.allocation.runtime == nullptr ||
      transfer.key.route() == Route::host) {
    return status;
  }
  unsubmitted_.bytes += transfer.length;
  if (++unsubmitted_.transfers >= kWorthStartingEarly.transfers ||
      unsubmitted_.bytes >= kWorthStartingEarly.bytes) {
    run_links();
    if (!initiator_.launches_wait()) resources_.copies.submit(false);
  }
  return status;
}

ucs_status_t Engine::atomic(const Atomic& atomic, void* result, const RemoteBuffer& at,
                            uct_completion_t* completion) {
  Transfer transfer = transfer_of(
      Transfer::Kind::atomic, {reinterpret_cast<std::uintptr_t>(result), atomic.size, {}}, at, completion);
  transfer.atomic = atomic;
  return start(transfer);
}

ssize_t Engine::put_packed(uct_pack_callback_t pack, void* argument, const RemoteBuffer& to) {
  return initiator_.put_packed(transfer_of(Transfer::Kind::put, {0, 0, {}}, to, nullptr), pack, argument);
}

ucs_status_t Engine::get_unpacked(uct_unpack_callback_t unpack, void* argument, std::size_t length,
                                  const RemoteBuffer& from, uct_completion_t* completion) {
  Transfer transfer = transfer_of(Transfer::Kind::get, {0, length, {}}, from, completion);
  transfer.unpack = unpack;
  transfer.unpack_argument = argument;
  return start(transfer);
}

Result<> Engine::receive(Link& link, std::span<const std::byte> message) {
  const auto decoded = decode(message, received_);
  SKUA_TRY(decoded);
  switch (decoded->kind) {
    case Message::Kind::reply:
      return initiator_.take_reply(link, *decoded);
    case Message::Kind::mapping:
      return mapper_.take_mapping(link, *decoded);
    case Message::Kind::error_notice:
      link.take_error_notice(error_in(*decoded));
      return {};
    default:
      return responder_.take_request(link, *decoded);
  }
}

void Engine::stop(Link& link, const Origin* origin, ucs_status_t status) {
  initiator_.stop(link, origin, status);
  if (origin == nullptr) responder_.stop(link);
  collect_copies();
}

// Once its transfer has completed, a buffer is its owner's again.
void Engine::cancel(Link& link, const Origin& origin, ucs_status_t status) {
  do {
    stop(link, &origin, status);
  } while (origin.copies != 0);
  initiator_.complete(link, &origin);
}

void Engine::abandon(Link& link, ucs_status_t status) {
  do {
    stop(link, nullptr, status);
  } while (link.is_copying());
  initiator_.complete(link, nullptr);
  initiator_.forget(link);
  responder_.forget(link);
  if (std::exchange(link.state.scheduled, false)) std::erase(resources_.scheduled, &link);
}

void Engine::sweep_mappings(const LocalPeer* departed) {
  mapper_.imports().sweep(departed != nullptr ? departed->directory.get() : nullptr);
}

unsigned Engine::progress() {
  unsigned count = collect_copies();
  count += run_links();
  resources_.copies.submit(true);
  return count + initiator_.run_completions();
}

unsigned Engine::collect_copies() {
  Queue<md::CopyJob> jobs = resources_.copies.collect();
  const auto count = static_cast<unsigned>(jobs.size());
  while (!jobs.empty()) {
    auto& fragment = static_cast<Fragment&>(jobs.pop());
    --fragment.link->state.copies;
    fragment.role->copied(fragment);
  }
  return count;
}

// Links take turns, a fragment at a time.
unsigned Engine::run_links() {
  unsubmitted_ = {};
  auto& links = resources_.scheduled;
  unsigned count = 0;
  for (unsigned round = 0; round < kMaxRounds && !links.empty(); ++round) {
    const unsigned before = count;
    for (Link* link : links) {
      Resources::send_error_notice(*link);
      count += unsigned{responder_.start_next(*link)} + unsigned{initiator_.start_next(*link)};
      for (Queue<Fragment>& outbox = link->state.outbox; !outbox.empty(); ++count) {
        Fragment& fragment = outbox.pop();
        if (fragment.role->post(fragment)) continue;
        outbox.push_front(fragment);
        break;
      }
    }
    std::erase_if(links, [](Link* link) {
      LinkState& state = link->state;
      state.scheduled = !state.outgoing.unstarted.empty() || !state.incoming.waiting.empty() ||
                        !state.outbox.empty() || state.error_notice;
      return !state.scheduled;
    });
    if (count == before) break;
  }
  if (count != 0 && links.size() > 1) std::rotate(links.begin(), links.begin() + 1, links.end());
  return count;
}

}  // namespace skua::transfer
