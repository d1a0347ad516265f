// An interface's completions, and the work that waits for them.
#include <algorithm>

#include "base/log.h"
#include "md/gpu/vendors.h"
#include "tl/rc/interface.h"

namespace skua::rc {
namespace {

using Event = ConnectionEvent::Kind;

// Peers that have died are looked for only after a new connection, since only those make their number grow.
constexpr int kTicksBeforeKeepalive = 4;

}  // namespace

Connection* Interface::connection_to(const Peer& peer, unsigned flow) {
  const std::uint64_t id = manager_->acquire(address_.id.index, peer, flow);
  keep_progressing(true);
  return id != 0 ? &connection_with(id) : nullptr;
}

Connection& Interface::connection_with(std::uint64_t id) {
  auto& connection = connections_[id];
  if (connection == nullptr) connection = std::make_unique<Connection>(*this, id);
  return *connection;
}

void Interface::schedule(Connection& connection) {
  scheduled_.insert(connection.id());
  has_deferred_work_ = true;
}

void Interface::await_room(Connection& connection) {
  awaiting_room_.insert(connection.id());
  has_deferred_work_ = true;
}

void Interface::close(std::unique_ptr<Channel> responder) {
  responder->leave(UCS_ERR_CANCELED);
  engine().stop(*responder, nullptr, UCS_ERR_CANCELED);
  if (responder->finish_closing()) return;
  closing_.push_back(std::move(responder));
  has_deferred_work_ = true;
}

void Interface::forget(QueuePair& pair) {
  Queues& queues = pair.queues;
  pair.reserve(pair.room - kSendDepth);
  queues.queue_pairs.erase(pair.get()->qp_num);
  queues.recent_number = 0;
}

void Interface::note_path(const std::optional<RailPath>& old, const RailPath& way, const std::string& cause) {
  const bool was_home = !old || old->is_home();
  if (was_home && !way.is_home() && !std::exchange(loss_logged_, true)) {
    log::warn(
        "skua_rc has lost the rail of {} to a peer, and goes on from {}. The cause: {}. Fix: check that "
        "rail's "
        "link and addresses, or leave it out with UCX_NET_DEVICES.",
        port_.name(), way.describe(), cause);
  } else if (!was_home && way.is_home() && std::exchange(loss_logged_, false)) {
    log::diag("skua_rc is back on the path from {}", way.describe());
  }
}

// The way of most active messages: nothing is due with this one, neither a refill nor a grant.
[[gnu::always_inline]] inline bool Interface::deliver_at_once(const Queues& queues,
                                                              const ibv_wc& completion) {
  const std::uint32_t what = Label::from_wire(completion.imm_data);
  if (completion.qp_num != queues.recent_number || completion.status != IBV_WC_SUCCESS ||
      completion.opcode != IBV_WC_RECV || what >= UCT_AM_ID_MAX) [[unlikely]] {
    return false;
  }
  QueuePair& pair = *queues.recent;
  ReceiveBuffers& buffers = *pair.buffers;
  if (buffers.is_refill_next() || pair.is_grant_next()) [[unlikely]]
    return false;
  auto& buffer = *reinterpret_cast<ReceiveBuffer*>(completion.wr_id);
  buffers.recycle(buffer);
  pair.count_message();
  deliver(what, buffer.data(), completion.byte_len);
  return true;
}

unsigned Interface::progress() {
  if (has_deferred_work_.load(std::memory_order_relaxed) || is_inherited()) [[unlikely]]
    return finish_progress(progress_slowly());
  const int count = ibv_poll_cq(home_cq_, kBatch, batch_.data());
  if (count == 0) return finish_progress(0);
  if (count == 1 && !gpu_writes_need_flush.load(std::memory_order_relaxed) &&
      deliver_at_once(*home_, batch_.front()))
    return finish_progress(1);
  return finish_progress(handle_batch(*home_, count));
}

unsigned Interface::handle_batch(Queues& queues, int count) {
  if (count < 0) [[unlikely]]
    return lose(queues, verbs::failure("ibv_poll_cq", EIO)), 0;
  if (gpu_writes_need_flush.load(std::memory_order_relaxed)) md::flush_rdma_writes();
  const ibv_wc* completion = batch_.data();
  const ibv_wc* const end = completion + count;
  do {
    if (!deliver_at_once(queues, *completion)) handle(queues, *completion);
  } while (++completion != end);
  return count;
}

QueuePair* Interface::find(Queues& queues, std::uint32_t number) {
  if (number == queues.recent_number) return queues.recent;
  auto found = queues.queue_pairs.find(number);
  if (found == queues.queue_pairs.end()) {
    // A peer's first message can be quicker than the event of its connection.
    take_events();
    found = queues.queue_pairs.find(number);
  }
  if (found == queues.queue_pairs.end()) return nullptr;
  queues.recent_number = number;
  return queues.recent = found->second;
}

// An active message is delivered even if its connection has ended since.
void Interface::handle(Queues& queues, const ibv_wc& completion) {
  QueuePair* pair = find(queues, completion.qp_num);
  const bool succeeded = completion.status == IBV_WC_SUCCESS;
  if ((completion.wr_id & QueuePair::kSendBit) != 0) {
    if (pair == nullptr) return;
    return succeeded ? pair->connection->complete(*pair, completion.wr_id)
                     : pair->connection->complete_with_error(*pair, completion);
  }
  auto* buffer = reinterpret_cast<ReceiveBuffer*>(completion.wr_id);
  if (pair == nullptr) {
    // Its queue pair never drained. The peer has been told that this did not arrive.
    if (queues.shared_queue() != nullptr) queues.shared_buffers().recycle(*buffer);
    return;
  }
  Connection& connection = *pair->connection;
  const std::uint32_t what = Label::from_wire(completion.imm_data);
  if (!succeeded) {
    connection.complete_with_error(*pair, completion);
  } else if (completion.opcode != IBV_WC_RECV) {
    if (!pair->counts_puts || Label::of(what).kind != Label::Kind::put) {
      connection.fail(fail(UCS_ERR_INVALID_PARAM, "the peer sent a write with immediate data"));
    } else if (pair->count_message()) {
      connection.grant(*pair);
    }
  } else if (what >= UCT_AM_ID_MAX) {
    connection.receive(*pair, Label::of(what), {buffer->data(), completion.byte_len});
  } else {
    deliver(what, buffer->data(), completion.byte_len);
    if (pair->count_message()) connection.grant(*pair);
  }
  if (pair->buffers->recycle(*buffer) && (succeeded || queues.shared_queue() != nullptr)) refill(*pair);
  // Only the slow way looks whether it has drained.
  if (pair->has_stopped()) queues.recent_number = 0, schedule(connection);
}

void Interface::refill(QueuePair& pair) {
  const bool is_shared = pair.queues.shared_queue() != nullptr;
  if (!is_shared && pair.has_stopped()) return schedule(*pair.connection);
  if (const Result<> refilled = pair.buffers->refill(); !refilled) pair.connection->fail(refilled.error());
}

void Interface::lose(const Queues& queues, const Error& error) {
  for (const auto& [id, connection] : connections_) connection->lose(queues, error);
}

// Runs no callback. An event other than a new queue pair waits for the completions that came before it, which
// may be successes or tell the cause better.
void Interface::take_events() {
  if (connection_events_.empty()) return;
  for (ConnectionEvent& event : connection_events_.take()) {
    if (event.kind != Event::attached) {
      deferred_events_.push_back(std::move(event));
      continue;
    }
    Queues& queues = event.made->queues;
    Connection& connection = connection_with(event.connection);
    queues.queue_pairs[event.made->get()->qp_num] = event.made.get();
    const bool is_home = event.made->way.from_home;
    connection.attach(std::move(event.made), event.error.message);
    if (const Result<> usable = use(queues, is_home); !usable) connection.fail(usable.error());
    queues.follow_peers();
    if (ticks_to_keepalive_ == 0) ticks_to_keepalive_ = kTicksBeforeKeepalive;
  }
  has_deferred_work_ = true;
}

Result<> Interface::use(Queues& queues, bool is_home) {
  if (std::ranges::count(queues_, &queues) != 0) return {};
  queues_.push_back(&queues);
  if (is_home) home_ = &queues, home_cq_ = queues.cq();
  keep_progressing(true);
  return events().watch(queues.completions().fd(), this);
}

// With `to_the_end`, all that were in the queue at the call.
unsigned Interface::poll(Queues& queues, bool to_the_end) {
  unsigned handled = 0;
  if (!queues.backlog.empty()) md::flush_rdma_writes();
  for (const ibv_wc& completion : std::exchange(queues.backlog, {})) handle(queues, completion), ++handled;
  for (int left = to_the_end ? queues.cq()->cqe : 1; left > 0; left -= kBatch) {
    const int count = ibv_poll_cq(queues.cq(), kBatch, batch_.data());
    if (count != 0) handled += handle_batch(queues, count);
    if (count < kBatch) break;
  }
  return handled;
}

unsigned Interface::progress_slowly() {
  if (is_inherited() || (connections_.empty() && connection_events_.empty() && queues_.empty())) return 0;
  has_deferred_work_ = false;
  take_events();
  std::vector<ConnectionEvent> events = std::exchange(deferred_events_, {});
  unsigned count = 0;
  // By index: a completion may bring further queues.
  for (std::size_t i = 0; i < queues_.size(); ++i) count += poll(*queues_[i], !events.empty());
  for (ConnectionEvent& event : events) count += handle(event);

  scheduled_.merge(awaiting_room_);
  awaiting_room_.clear();
  for (const std::uint64_t id : std::exchange(scheduled_, {})) {
    const auto found = connections_.find(id);
    if (found != connections_.end() && !found->second->advance()) connections_.erase(id);
  }
  std::erase_if(closing_, [](const auto& responder) { return responder->finish_closing(); });
  // Only the home rail is polled on the quick path.
  const auto is_in_use = [&](const Queues* queues) {
    return queues != home_ && !queues->queue_pairs.empty();
  };
  if (home_ == nullptr || !closing_.empty() || std::ranges::any_of(queues_, is_in_use))
    has_deferred_work_ = true;
  return count;
}

unsigned Interface::handle(ConnectionEvent& event) {
  if (event.kind == Event::tick) return tick(), 0;
  if (event.kind == Event::queues_lost) return lose(*event.queues, event.error), 1;
  const auto found = connections_.find(event.connection);
  if (found == connections_.end()) return 0;
  if (event.kind == Event::peer_released) released_by_.insert(found->second->peer_worker());
  found->second->handle(event);
  return 1;
}

void Interface::tick() {
  const bool keepalive = ticks_to_keepalive_ != 0 && --ticks_to_keepalive_ == 0;
  for (const auto& [id, connection] : connections_)
    connection->tick(keepalive, released_by_.contains(connection->peer_worker()));
  released_by_.clear();
}

bool Interface::prepare_to_sleep(unsigned /*events*/) {
  if (is_inherited()) return true;
  for (Queues* queues : queues_) {
    if (!queues->completions().rearm()) return false;
    // A completion that came before this raises no event.
    ibv_wc completion;
    if (queues->backlog.empty() && ibv_poll_cq(queues->cq(), 1, &completion) > 0)
      queues->backlog.push_back(completion);
    if (!queues->backlog.empty()) return has_deferred_work_ = true, false;
  }
  return scheduled_.empty() && deferred_events_.empty() && connection_events_.empty();
}

}  // namespace skua::rc
