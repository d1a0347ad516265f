#include "tl/transfer/engine.h"

#include <algorithm>

namespace skua::transfer {
namespace {

// Fragments that one progress call starts for a link. Host copies run in it, and should not hold up
// the replies that free the pool.
constexpr unsigned kMaxRounds = 64;

Transfer transfer_of(Link& link, bool is_put, const LocalBuffer& local, RemoteBuffer remote,
                     uct_completion_t* completion) {
  return {.link = &link,
          .is_put = is_put,
          .local = local.address,
          .access = local.access,
          .remote = remote.address,
          .key = remote.key,
          .length = local.length,
          .completion = completion};
}

}  // namespace

Engine::Engine(md::Registry& registry, Counters& counters, PoolSource pool)
    : shop_(counters, std::move(pool)), initiator_(shop_), target_(shop_, registry) {}

ucs_status_t Engine::put(Link& link, const LocalBuffer& from, RemoteBuffer to, uct_completion_t* completion) {
  return initiator_.start(transfer_of(link, true, from, to, completion));
}

ucs_status_t Engine::get(Link& link, const LocalBuffer& to, RemoteBuffer from, uct_completion_t* completion) {
  return initiator_.start(transfer_of(link, false, to, from, completion));
}

ssize_t Engine::put_packed(Link& link, uct_pack_callback_t pack, void* argument, RemoteBuffer to) {
  return initiator_.put_packed(link, pack, argument, to);
}

ucs_status_t Engine::get_unpacked(Link& link, uct_unpack_callback_t unpack, void* argument,
                                  std::size_t length, RemoteBuffer from, uct_completion_t* completion) {
  Transfer transfer = transfer_of(link, false, {0, length, {}}, from, completion);
  transfer.unpack = unpack;
  transfer.unpack_argument = argument;
  return initiator_.start(transfer);
}

Result<> Engine::receive(Link& link, std::span<const std::byte> message) {
  const auto decoded = decode(message);
  SKUA_TRY(decoded);
  if (decoded->kind == Message::Kind::reply) return initiator_.take_reply(link, *decoded);
  if (decoded->kind != Message::Kind::complaint) return target_.take_request(link, *decoded);
  link.peer_complained(error_in(*decoded));
  return {};
}

void Engine::moved(Fragment& ticket) {
  ticket.is_request ? target_.crossed(ticket) : initiator_.crossed(ticket);
}

void Engine::cancel(Link& link, ucs_status_t status) {
  // Once its transfer has completed, a buffer is its owner's again.
  if (link.fragments_ != 0 || link.requests_ != 0) {
    shop_.copier.drain();
    collect_copies();
  }
  initiator_.cancel(link, status);
  initiator_.run_completions_of(link);
}

void Engine::abandon(Link& link, ucs_status_t status) {
  cancel(link, status);
  target_.abandon(link);
  for (auto fragment = shop_.fragments.all().begin(); link.fragments_ != 0; ++fragment) {
    if (fragment->link == &link) initiator_.finish(*fragment, status);
  }
  if (std::exchange(link.scheduled_, false)) std::erase(shop_.scheduled, &link);
}

unsigned Engine::progress() {
  shop_.copier.poll();
  unsigned count = collect_copies();
  count += target_.feed_starved();
  count += run_links();
  shop_.copier.submit();
  return count + initiator_.run_completions();
}

unsigned Engine::collect_copies() {
  unsigned count = 0;
  for (CopyJob* job = nullptr; (job = shop_.copier.next_finished()) != nullptr; ++count) {
    auto& fragment = static_cast<Fragment&>(*job);
    fragment.is_request ? target_.copied(fragment) : initiator_.copied(fragment);
  }
  return count;
}

// Links take turns, a fragment at a time.
unsigned Engine::run_links() {
  auto& links = shop_.scheduled;
  unsigned count = 0;
  for (unsigned round = 0; round < kMaxRounds; ++round) {
    const unsigned before = count;
    for (Link* link : links) {
      if (link->complaint_) Workshop::send_complaint(*link);
      if (initiator_.start_fragment(*link)) ++count;
      for (; !link->outbox_.empty(); ++count) {
        Fragment& fragment = link->outbox_.pop();
        if (post(fragment)) continue;
        link->outbox_.push_front(fragment);
        break;
      }
    }
    std::erase_if(links, [](Link* link) {
      link->scheduled_ = !link->unstarted_.empty() || !link->outbox_.empty() || link->complaint_;
      return !link->scheduled_;
    });
    if (count == before || links.empty()) break;
  }
  if (count != 0 && links.size() > 1) std::rotate(links.begin(), links.begin() + 1, links.end());
  return count;
}

bool Engine::post(Fragment& fragment) {
  return fragment.is_request ? target_.post(fragment) : initiator_.post(fragment);
}

}  // namespace skua::transfer
