// An interface's connections and completions.
#include <algorithm>

#include "base/log.h"
#include "md/gpu/vendors.h"
#include "tl/rc/interface.h"

namespace skua::rc {
namespace {

// Callers that have died are looked for only after a new call, since only those make their number grow.
constexpr int kTicksBeforeRollCall = 4;

}  // namespace

Result<> Interface::use(Queues& queues) {
  if (queues_ != nullptr) return {};
  queues_ = &queues;
  completions_ = queues.completions().get();
  keep_progressing(true);
  return events().watch(queues.completions().fd(), this);
}

void Interface::enlist(Connection& connection, QueuePair pair) {
  connection.attach(*queues_, std::move(pair));
  connections_[connection.number()] = &connection;
}

void Interface::call(Connection& connection, const InterfaceAddress& peer) {
  const auto queues = switchboard_->queues();
  if (const Result<> usable = queues ? use(**queues) : queues.error(); !usable) {
    return connection.fail(usable.error());
  }
  auto pair = switchboard_->call(connection.peer_port(), peer);
  pair ? enlist(connection, std::move(*pair)) : connection.fail(pair.error());
}

// Some drivers drop the completions of a queue pair with it, and with them the messages and buffers of the
// shared receive queue. Others leave them, to be taken for those of the next that has its number.
void Interface::disconnect(Connection& connection, Owned<ibv_qp> qp, ucs_status_t fault) {
  const std::uint32_t number = connection.number();
  connections_.erase(number);
  std::erase(unfenced_, &connection);
  std::erase(owing_, &connection);
  std::erase_if(endings_, [&](const News::Ending& ending) { return ending.qp == number; });
  recent_qp_ = 0;
  recent_ = nullptr;
  switchboard_->end(number, fault, [&] {
    ibv_qp_attr stopped{};
    stopped.qp_state = IBV_QPS_ERR;
    ibv_modify_qp(qp.get(), &stopped, IBV_QP_STATE);
    collect_completions();
    qp.reset();
    collect_completions();
  });
  const auto orphan = [&](ibv_wc& completion) {
    if (completion.qp_num == number) completion.qp_num = 0;
  };
  std::ranges::for_each(batch_, orphan);
  std::ranges::for_each(backlog_, orphan);
}

// Our own endpoints find out by themselves that a peer has left or died. After any other fault they fail
// too, since a rendezvous of ours may be waiting for the transfer that was lost.
void Interface::retire(Connection& incoming, const Error& error) {
  const bool left = error.status == UCS_ERR_CANCELED || error.status == UCS_ERR_ENDPOINT_TIMEOUT ||
                    error.status == UCS_ERR_CONNECTION_RESET;
  if (error.status != UCS_ERR_CANCELED) log::report(error, left ? log::Level::diag : log::Level::warn);
  if (!left) fail_endpoints_to(incoming.peer_worker(), error);
  if (error.status == UCS_ERR_CANCELED) hung_up_.insert(incoming.peer_worker());
  retired_.push_back(incoming.number());
  has_chores_ = true;
}

void Interface::fail_all(const Error& error) {
  for (const auto& [qp, connection] : connections_) connection->fail(error);
}

inline Connection* Interface::find(std::uint32_t qp) { return qp == recent_qp_ ? recent_ : find_slowly(qp); }

Connection* Interface::find_slowly(std::uint32_t qp) {
  auto found = connections_.find(qp);
  if (found == connections_.end() && qp != 0) {
    // A caller's first message can be quicker than the news of its call.
    read_news();
    found = connections_.find(qp);
  }
  if (found == connections_.end()) return nullptr;
  recent_qp_ = qp;
  return recent_ = found->second;
}

inline void Interface::count_message(Connection& connection) {
  if (connection.count_message()) [[unlikely]]
    grant(connection);
}

void Interface::grant(Connection& connection) {
  if (connection.grant()) return;
  owing_.push_back(&connection);
  has_chores_ = true;
}

// An active message is delivered even if its connection has ended since.
[[gnu::always_inline]] inline void Interface::handle(const ibv_wc& completion) {
  Connection* connection = find(completion.qp_num);
  if (completion.status == IBV_WC_SUCCESS) [[likely]] {
    if (completion.wr_id == 0) return connection != nullptr ? connection->complete_next() : void();
    if (const std::uint32_t what = label::from_wire(completion.imm_data);
        what < UCT_AM_ID_MAX && completion.opcode == IBV_WC_RECV) [[likely]] {
      auto& buffer = *reinterpret_cast<ReceiveBuffer*>(completion.wr_id);
      if (connection != nullptr) count_message(*connection);
      queues_->recycle(buffer);
      return deliver(what, buffer.data(), completion.byte_len);
    }
  }
  handle_rare(completion, connection);
}

void Interface::handle_rare(const ibv_wc& completion, Connection* connection) {
  auto* buffer = reinterpret_cast<ReceiveBuffer*>(completion.wr_id);
  if (buffer != nullptr) queues_->recycle(*buffer);
  if (connection == nullptr || connection->has_ended()) return;
  if (completion.status != IBV_WC_SUCCESS || buffer == nullptr) return connection->fail_with(completion);

  const std::uint32_t what = label::from_wire(completion.imm_data);
  if (what == label::kGrant) return connection->take_grant();
  if (what != label::kStaging || completion.opcode != IBV_WC_RECV) {
    return connection->fail(
        fail(UCS_ERR_INVALID_PARAM, "the peer sent a message of unknown kind {:#x}", what));
  }
  count_message(*connection);
  const Result<> taken = engine().receive(*connection, {buffer->data(), completion.byte_len});
  if (!taken) connection->fail(taken.error());
}

unsigned Interface::progress() {
  if (has_chores_.load(std::memory_order_relaxed) || is_inherited()) [[unlikely]]
    return finish_progress(poll_after_chores());
  return finish_progress(poll_completions());
}

[[gnu::always_inline]] inline unsigned Interface::poll_completions() {
  const int count = ibv_poll_cq(completions_, kBatch, batch_.data());
  return count == 0 ? 0 : handle_batch(count);
}

unsigned Interface::poll_after_chores() {
  if (is_inherited() || switchboard_ == nullptr || (queues_ == nullptr && !switchboard_->has_news()))
    return 0;
  const unsigned count = do_chores();
  // Newer completions must not overtake the backlog.
  return queues_ != nullptr && backlog_.empty() ? count + poll_completions() : count;
}

unsigned Interface::handle_batch(int count) {
  if (count < 0) [[unlikely]]
    return fail_to_poll(), 0;
  md::flush_rdma_writes();
  const ibv_wc* completion = batch_.data();
  const ibv_wc* const end = completion + count;
  do {
    handle(*completion);
  } while (++completion != end);
  if (queues_->wants_refill()) refill();
  return count;
}

void Interface::fail_to_poll() { fail_all(verbs_failure("ibv_poll_cq", EIO)); }

void Interface::refill() {
  const Result<> refilled = queues_->refill();
  if (refilled) return;
  fail_all(refilled.error());
  has_chores_ = true;
}

unsigned Interface::do_chores() {
  has_chores_ = false;
  unsigned count = switchboard_->has_news() ? read_news() : 0;
  if (!backlog_.empty()) md::flush_rdma_writes();
  // By index and by value: a callback that closes an endpoint adds to it.
  for (std::size_t i = 0; i < backlog_.size(); ++i, ++count) handle(ibv_wc(backlog_[i]));
  backlog_.clear();
  if (queues_ != nullptr && queues_->wants_refill()) refill();

  // After the completions that came before them, which may be successes or tell the cause better.
  for (const News::Ending& ending : std::exchange(endings_, {})) {
    ending.qp == 0 ? fail_all(ending.error) : connections_.at(ending.qp)->fail(ending.error);
    ++count;
  }
  for (const std::uint32_t qp : std::exchange(retired_, {})) {
    incoming_.extract(qp).mapped()->close(UCS_ERR_CANCELED);
    ++count;
  }
  if (std::exchange(ticked_, false)) tick();
  std::erase_if(owing_, [](Connection* connection) { return connection->grant(); });
  if (!owing_.empty() || queues_ == nullptr) has_chores_ = true;
  return count;
}

unsigned Interface::read_news() {
  News news = switchboard_->take_news();
  if (news.queues == nullptr) return 0;
  const Result<> usable = use(*news.queues);
  for (News::Arrival& arrival : news.arrivals) {
    auto& connection = incoming_[arrival.pair.terms.qp];
    connection = std::make_unique<Connection>(*this, nullptr, arrival.port, arrival.worker);
    enlist(*connection, std::move(arrival.pair));
    connection->open(arrival.peer);
    if (ticks_to_roll_call_ == 0) ticks_to_roll_call_ = kTicksBeforeRollCall;
  }
  if (!usable) fail_all(usable.error());
  for (const News::Answer& answer : news.answers) connections_.at(answer.qp)->open(answer.peer);
  if (!news.endings.empty()) {
    collect_completions();
    std::ranges::move(news.endings, std::back_inserter(endings_));
    has_chores_ = true;
  }
  ticked_ |= news.tick;
  if (ticked_) has_chores_ = true;
  return news.arrivals.size() + news.answers.size();
}

void Interface::tick() {
  const bool roll_call = ticks_to_roll_call_ != 0 && --ticks_to_roll_call_ == 0;
  for (const auto& [qp, connection] : connections_) {
    if (hung_up_.contains(connection->peer_worker())) connection->forget_answer();
    connection->tick(roll_call);
  }
  hung_up_.clear();
}

// Runs no callback.
void Interface::collect_completions() {
  std::array<ibv_wc, kBatch> more;
  for (int count = kBatch; count == kBatch;) {
    count = ibv_poll_cq(completions_, kBatch, more.data());
    backlog_.insert(backlog_.end(), more.begin(), more.begin() + std::max(count, 0));
  }
  if (!backlog_.empty()) has_chores_ = true;
}

bool Interface::prepare_to_sleep(unsigned /*events*/) {
  if (is_inherited() || switchboard_ == nullptr) return true;
  if (completions_ != nullptr) {
    if (!queues_->completions().rearm()) return false;
    collect_completions();
  }
  // Room for a grant may have come with the last completions.
  std::erase_if(owing_, [](Connection* connection) { return connection->grant(); });
  return backlog_.empty() && retired_.empty() && endings_.empty() && !ticked_ && !switchboard_->has_news();
}

}  // namespace skua::rc
