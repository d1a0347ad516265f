#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/verbs/queue_pair.h"
#include "tl/rc/queues.h"

namespace skua::rc {

class Connection;

inline constexpr std::size_t kMaxShort = 128;
inline constexpr std::size_t kMaxPieces = 3;  // of one message
inline constexpr int kSendDepth = 127;        // one more slot is kept for the marker of stop()
inline constexpr std::uint32_t kPacketMask = 0xffffff;

// One way from a rail of ours to one of a peer's. An interface's home is the rail that UCX opened it on.
struct RailPath {
  Rail* rail = nullptr;
  verbs::Path path = {};
  std::uint32_t datagram_qp = 0;  // the peer's
  bool from_home = true;
  bool to_home = true;

  bool is_home() const { return from_home && to_home; }
  bool joins_same_rails(const RailPath& other) const {
    return rail == other.rail && datagram_qp == other.datagram_qp && to_home == other.to_home;
  }

  // "rxe0:1, GID ..., to GID ..."
  std::string describe() const;

  // `error`, with both ends of the path.
  Error failure(const Error& error) const {
    return fail(error.status, "the skua_rc connection from {} failed: {}", describe(), error.message);
  }
};

// How far the peer's work requests have got on a queue pair that has stopped.
struct Report {
  std::uint64_t queue_pair = 0;
  std::uint32_t messages = 0;
  std::optional<std::uint32_t> packets;  // modulo 2^24, where the device tells
};

// A connection's queue pair on one path. The connection manager makes and connects it, and then leaves it to
// the worker.
class QueuePair final : EventListener {
 public:
  // A send's wr_id has the lowest bit set, which a receive's never has.
  static constexpr std::uint64_t kSendBit = 1;
  static constexpr std::uint64_t kStopMarker = 3;

  QueuePair(Queues& on, const RailPath& over, std::uint64_t connection_id, std::uint64_t attempt)
      : queues(on), id(attempt), way(over), connection_id_(connection_id) {}
  QueuePair(const QueuePair&) = delete;
  QueuePair& operator=(const QueuePair&) = delete;
  ~QueuePair() { queues.return_to_budget(budgeted_); }

  Result<> open();
  Result<> connect(const ConnectionParams& params, unsigned flow);
  ConnectionParams params() const;

  Result<> start_sending(unsigned peer_read_depth);
  ibv_qp* get() const { return qp_.get(); }
  std::uint32_t max_inline() const { return qp_.max_inline(); }
  bool is_sending() const { return sending_ && !stopped_; }

  // A queue pair that goes at once takes completions with it, and buffers of the shared receive queue. So it
  // is first stopped, and destroyed when it has drained.
  void stop();
  bool has_stopped() const { return stopped_; }
  bool has_drained() const;
  Report report() const;

  std::uint32_t packets_for(std::size_t bytes) const;
  void reserve(int requests) {
    room -= requests;
    queues.room -= requests;
  }

  // For each message that takes a credit. True when the peer is owed a grant.
  bool count_message() { return --until_grant_ == 0; }
  bool is_grant_next() const { return until_grant_ == 1; }
  void count_grant() { until_grant_ = credits_ / 2, granted_ += until_grant_; }

  ReceiveBuffers* buffers = nullptr;
  Connection* connection = nullptr;
  Queues& queues;
  const std::uint64_t id;  // the same at both ends
  const RailPath way;
  ConnectionParams peer;
  std::uint64_t peer_worker = 0;
  bool resumes = false;      // it follows another
  bool counts_puts = false;  // in place of packets, for the report

  int room = kSendDepth;
  int credits = 0;
  int unsignalled = 0;
  std::uint32_t messages_sent = 0;
  std::uint32_t packets_sent = 0;

  bool has_flushed = false;
  bool awaits_marker = false;
  bool saw_last_receive = false;
  int ticks_stopped = 0;

 private:
  void on_event(const ibv_async_event& event) override;

  int until_grant_ = 0;
  std::uint32_t granted_ = 0;  // received messages, up to the last grant
  int credits_ = 0;            // that the peer starts with
  int budgeted_ = 0;
  bool sending_ = false;
  bool stopped_ = false;
  const std::uint64_t connection_id_;
  std::unique_ptr<ReceiveBuffers> own_buffers_;
  verbs::QueuePair qp_;
};

}  // namespace skua::rc
