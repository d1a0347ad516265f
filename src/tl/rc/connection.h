#pragma once

#include <uct/api/uct.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

#include "base/queue.h"
#include "tl/rc/queues.h"
#include "tl/transfer/link.h"

namespace skua::wire {
class Endpoint;
}

namespace skua::rc {

class Interface;

// What is to be done when a signalled work request has completed.
struct Operation {
  Operation* next = nullptr;
  int requests = 0;  // that end with it; 0 for a flush that waits for the operation before it
  uct_completion_t* completion = nullptr;
  transfer::Fragment* ticket = nullptr;
  SendBuffer* buffer = nullptr;
  uct_unpack_callback_t unpack = nullptr;  // takes what was read into the buffer
  void* unpack_argument = nullptr;
  ibv_sge local = {};
  bool needs_landing = false;  // a read into GPU memory that a kernel may not see yet
};

// One queue pair: an endpoint's, or the far end of a peer's. A caller asks has_room() or can_send() before it
// posts. A post that fails ends the connection, like one that the network loses.
class Connection final : public transfer::Link {
 public:
  // `endpoint` is null where the peer has called.
  Connection(Interface& interface, wire::Endpoint* endpoint, const PortAddress& port, std::uint64_t worker)
      : interface_(interface), endpoint_(endpoint), peer_port_(port), peer_worker_(worker) {}

  void attach(Queues& queues, QueuePair pair);
  void open(const Terms& peer);
  void fail(const Error& error);

  // Destroys the queue pair, and then completes all that was under way with `status`.
  void close(ucs_status_t status);

  bool is_outgoing() const { return endpoint_ != nullptr; }
  bool has_ended() const { return state_ == State::ended; }
  const PortAddress& peer_port() const { return peer_port_; }
  std::uint64_t peer_worker() const { return peer_worker_; }
  std::uint32_t number() const { return number_; }
  std::size_t max_inline() const { return max_inline_; }

  bool has_room(int requests) {
    if (state_ != State::open && !settle_fence()) [[unlikely]]
      return false;
    return room_ >= requests && queues_->room >= requests;
  }
  bool can_send() { return credits_ > 0 && has_room(1); }

  // Null if there is none now. It goes back with the operation that names it.
  SendBuffer* take_buffer();
  void give_back(SendBuffer& buffer) {
    queues_->give_back(buffer);
    --buffers_;
  }

  // The path of most short messages: nothing is due with this one, neither a signal nor a fence.
  bool is_clear_for(std::size_t length) const {
    return state_ == State::open && length <= max_inline_ && credits_ > 0 && room_ > 0 &&
           unsignalled_ < kMostUnsignalled && fence_flag_ == 0 && queues_->room > queues_->scarce;
  }
  void send_clear(std::uint32_t what, std::uint64_t header, const void* payload, unsigned length) {
    --credits_;
    ++unsignalled_;
    reserve(1);
    ShortMessage& message = queues_->short_message;
    message.request.imm_data = label::to_wire(what);
    message.piece.length = sizeof header + length;
    message.header = header;
    if (length != 0) std::memcpy(message.payload, payload, length);
    ring_doorbell(message.request);
  }

  // `piece` holds no more than max_inline().
  void send_inline(std::uint32_t what, ibv_sge piece);
  void send_registered(std::uint32_t what, std::span<ibv_sge> pieces, const Operation& then);

  // These need room for two. With `flush`, a read of the same memory follows the write.
  void write_inline(ibv_sge local, transfer::WireAddress remote, bool flush);
  void write_registered(transfer::WireAddress remote, bool flush, const Operation& then);
  void read_registered(transfer::WireAddress remote, const Operation& then);

  // A write of no bytes, which the peer's NIC acknowledges.
  void probe(uct_completion_t* completion);

  ucs_status_t flush(uct_completion_t* completion);
  void fence();

  // The interface's fence() has taken it off its list.
  void leave_fence_list() { listed_for_fence_ = false; }

  // For each message that is not a grant. True when the peer is owed one.
  bool count_message() { return ++taken_ == grant_size_; }

  // False if there is no room now.
  bool grant();
  void take_grant();

  void complete_next();
  void fail_with(const ibv_wc& completion);

  // The message just sent needs an answer, until the user sends another or the peer hangs up.
  void await_answer() { credits_when_asked_ = credits_; }
  void forget_answer() { credits_when_asked_.reset(); }

  // Finds out whether a peer that we are waiting for is still there, and at a `roll_call` any that has
  // called. Other idle connections stay silent, and so outlast any outage.
  void tick(bool roll_call);

  bool send(std::span<const std::byte> bytes) override;
  bool read(transfer::WireAddress local, transfer::WireAddress remote, std::size_t length,
            transfer::Fragment& ticket) override;
  bool write(transfer::WireAddress local, transfer::WireAddress remote, std::size_t length, bool flush,
             transfer::Fragment& ticket) override;
  void take_error_notice(const Error& error) override;

 private:
  enum class State : std::uint8_t { open, fence_due, connecting, ended };

  static constexpr int kMostUnsignalled = kSendDepth / 2 - 1;

  void ring_doorbell(ibv_send_wr& first) {
    if (const int error = ibv_post_send(qp_.get(), &first, &refused_); error != 0) [[unlikely]]
      fail_to_post(error);
  }

  void reserve(int requests) {
    room_ -= requests;
    queues_->room -= requests;
  }

  void submit(ibv_send_wr& first, unsigned flags, int count);
  void post_quietly(ibv_send_wr& request, unsigned flags);
  void post_signalled(ibv_send_wr& request, unsigned flags, const Operation& then);
  void post_with_read_behind(ibv_send_wr& write, unsigned flags, transfer::WireAddress remote,
                             const Operation& then);
  void expect(const Operation& then, int requests);
  void read_behind_writes(uct_completion_t* completion);
  void note_remote_access();
  bool settle_fence();
  void land(const Operation& read);
  void finish(Operation& operation, ucs_status_t status);
  void fail_to_post(int error);
  std::string advice_on(ibv_wc_status status) const;

  State state_ = State::connecting;
  int credits_ = 0;
  int room_ = kSendDepth;
  int unsignalled_ = 0;
  unsigned fence_flag_ = 0;
  std::uint32_t max_inline_ = 0;
  Queues* queues_ = nullptr;
  Owned<ibv_qp> qp_;
  ibv_send_wr* refused_ = nullptr;  // verbs wants a place for it

  std::uint32_t number_ = 0;
  int taken_ = 0;  // messages since our last grant
  int grant_size_ = 0;
  int buffers_ = 0;
  int landings_ = 0;  // reads whose landing has not been posted
  std::optional<int> credits_when_asked_;
  bool unordered_writes_ = false;  // to a peer with relaxed ordering, since the last read behind them
  bool listed_for_fence_ = false;
  Queue<Operation> operations_;

  Interface& interface_;
  wire::Endpoint* const endpoint_;
  const PortAddress peer_port_;
  const std::uint64_t peer_worker_;
  Terms peer_;
  ucs_status_t fault_ = UCS_OK;
};

}  // namespace skua::rc
