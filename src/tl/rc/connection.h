#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "tl/rc/channel.h"
#include "tl/rc/connection_manager.h"

namespace skua::rc {

Error stale_key();

// All traffic between one interface and one peer's on one path, in both directions and for any number of
// endpoints. It uses one queue pair at a time, and outlasts it: every operation is kept until it has
// completed, and what has not arrived is posted again on the next. That one may be on another rail.
class Connection {
 public:
  Connection(Interface& interface, std::uint64_t id);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  // connection.cc: channels and messages.
  std::uint64_t id() const { return id_; }
  std::uint64_t peer_worker() const { return peer_worker_; }
  void add(Channel& endpoint);

  // Nothing touches the channel's memory afterwards. Gives the completions of its operations.
  std::vector<uct_completion_t*> remove(Channel& channel);

  // Ends one channel, for `operation` if that is not null.
  void refuse(Channel& channel, Operation* operation, const Error& error);

  // Ends all. `error` names the path already where the connection manager has found it.
  void fail(const Error& error);

  void receive(QueuePair& from, Label label, std::span<const std::byte> payload);
  void grant(QueuePair& to);

  // Finds out whether a peer that we are waiting for is still there, and at a `keepalive` any that has no
  // endpoint of ours. Other idle connections stay silent, and so outlast any outage.
  void tick(bool keepalive, bool peer_has_left);
  ucs_status_t flush();

  // Whether a write to the peer's memory is under way for `endpoint`, or with null for any.
  bool is_writing(const Channel* endpoint) const;

  // send_queue.cc: posting and completing.
  bool has_room() {
    reclaim_quota();
    return state_ == State::open && unsent_.empty() && current_->room > 0 && current_->queues.room > 0;
  }
  bool has_credit() const { return current_->credits > 0; }
  bool peer_is_relaxed() const { return current_->peer.relaxed_ordering; }
  bool has_operations_of(const Channel& channel) const;
  SendBuffer* take_buffer(bool urgent);

  void enqueue(Operation& operation) { unsent_.push(operation); }
  void post(Operation& operation) { enqueue(operation), transmit(); }
  void post_reply(Operation& operation) { replies_.push(operation), transmit(); }
  void transmit();

  // Completes `completion` with the operations so far. False if that takes a work request.
  bool mark(Channel& channel, uct_completion_t* completion);

  // Lets the channel's next short messages skip every check, if nothing is due with them.
  void offer_quota(Channel& channel);
  void reclaim_quota() {
    if (quota_holder_ != nullptr) take_quota_back();
  }

  // The message's bytes may be written between these two.
  void queue_in_quota(Operation& message, std::uint32_t what, std::uint32_t length) {
    message.head = {.label = what};
    message.own_piece.length = length;
    sent_.push(message);
    short_message_.imm_data = Label::to_wire(what);
    short_message_.sg_list = &message.own_piece;
  }
  void send_queued() { ring_doorbell(short_message_); }

  void complete(QueuePair& on, std::uint64_t wr_id);

  // recovery.cc: one queue pair after another.
  void handle(ConnectionEvent& event);
  void attach(std::shared_ptr<QueuePair> pair, const std::string& cause);
  void complete_with_error(QueuePair& on, const ibv_wc& completion);
  void lose(const Queues& queues, const Error& error);

  // Goes on with what had to wait for completions, outside any callback. False when it can be destroyed.
  bool advance();

 private:
  enum class State : std::uint8_t { open, connecting, ended };
  using Cause = ConnectionManager::Cause;

  // A queue pair's counts where the operations in doubt begin.
  struct Doubt {
    std::uint64_t queue_pair = 0;
    std::uint32_t messages = 0;
    std::uint32_t packets = 0;
  };

  struct Request {
    ibv_send_wr request;
    std::array<ibv_sge, kMaxPieces> pieces;
  };

  static constexpr int kMostUnsignalled = 63;

  // Over all that have not completed, except control messages that wait to be posted.
  template <class Condition>
  bool any_operation(Condition holds) const {
    for (const OperationList* list : {&in_doubt_, &sent_, &replies_, &unsent_}) {
      for (Operation* operation = list->first(); operation != nullptr; operation = operation->next) {
        if (holds(*operation)) return true;
      }
    }
    return false;
  }
  template <class Visit>
  void for_each_operation(Visit visit) const {
    any_operation([&](Operation& operation) { return visit(operation), false; });
  }

  void end(const Error& error);
  void release();
  void close_responder(std::uint32_t id, bool aborted);
  void receive_for_channel(Label label, std::span<const std::byte> payload);
  void send_control(Label label, std::initializer_list<std::uint64_t> words = {});
  std::string advice_on(ibv_wc_status status, const Operation* operation) const;

  void ring_doorbell(ibv_send_wr& first) {
    if (const int error = ibv_post_send(qp_, &first, &refused_); error != 0) [[unlikely]]
      fail_to_post(error);
  }
  [[gnu::noinline]] void fail_to_post(int error);
  void take_quota_back();
  void count_short_messages(int count);
  OperationList* next_list();
  bool prepare(Operation& operation, Request& made);
  bool name_remote(Operation& operation, ibv_send_wr& request);
  Result<int> name_local(Operation& operation, std::span<ibv_sge> pieces);
  void finish(Operation& last);
  void discard(OperationList& list);
  static void cancel(Operation& operation, ucs_status_t status);

  bool is_usable() const { return current_ != nullptr && !current_->has_stopped(); }
  QueuePair* find(std::uint64_t queue_pair) const;
  void stop();
  void repair(Cause cause, const Error& error, bool is_strike);
  void retire_oldest();
  void send_resume();
  void take_resume(std::span<const std::byte> payload);
  void resume();
  Result<> settle_doubts(const Report& report);
  void serve_key(QueuePair& from, std::uint32_t key);
  void take_key(std::span<const std::byte> reply);

  ibv_qp* qp_ = nullptr;
  OperationList sent_;  // on the oldest queue pair
  ibv_send_wr short_message_{};
  ibv_send_wr* refused_ = nullptr;  // verbs wants a place for it

  State state_ = State::connecting;
  QueuePair* current_ = nullptr;  // the newest, which may have stopped
  Channel* quota_holder_ = nullptr;
  OperationList control_;  // these three wait to be posted, and go in this order
  OperationList replies_;
  OperationList unsent_;

  Interface& interface_;
  const std::uint64_t id_;
  std::uint64_t peer_worker_ = 0;
  std::optional<RailPath> way_;
  std::unordered_map<std::uint32_t, Channel*> endpoints_;  // by id, as is the next
  std::unordered_map<std::uint32_t, std::unique_ptr<Channel>> responders_;
  std::uint32_t last_channel_ = 0;
  bool peer_has_closed_ = false;

  std::vector<std::shared_ptr<QueuePair>> queue_pairs_;  // the oldest first; all but the newest are draining
  OperationList in_doubt_;                               // were posted on one that is gone
  Doubt doubt_;
  std::uint64_t last_queue_pair_ = 0;  // that was stopped
  std::vector<Report> reports_;        // these two are sent until the peer has them
  std::vector<std::uint32_t> aborted_;
  std::vector<Report> peer_reports_;
  std::vector<std::uint32_t> peer_aborted_;
  bool resume_sent_ = false;
  bool resume_received_ = false;
  int strikes_ = 0;  // queue pairs that have failed since an operation last completed

  std::unordered_map<std::uint32_t, Keys> peer_keys_;  // on its other rail, by those of its home
  bool awaits_key_ = false;
  Operation* key_wanted_by_ = nullptr;
};

}  // namespace skua::rc
