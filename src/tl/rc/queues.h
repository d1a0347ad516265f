#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "base/queue.h"
#include "tl/rc/format.h"
#include "tl/rc/port.h"
#include "tl/rc/verbs.h"

namespace skua::rc {

inline constexpr std::size_t kSegment = 8256;  // 8 KiB, and room for UCP's headers
inline constexpr std::size_t kMaxShort = 128;
inline constexpr std::size_t kMaxPieces = 3;  // of one message
inline constexpr int kSendDepth = 128;

struct SendBuffer {
  SendBuffer* next;
  std::byte* data;
  std::uint32_t key;

  ibv_sge piece(std::size_t length) const {
    return {reinterpret_cast<std::uintptr_t>(data), static_cast<std::uint32_t>(length), key};
  }
};

// A receive's wr_id points to one. A send's is 0.
struct ReceiveBuffer {
  ibv_recv_wr request;
  ibv_sge room;

  std::byte* data() const { return reinterpret_cast<std::byte*>(room.addr); }
};

// An inline send that is kept ready. Providers are quicker with one piece than with two.
struct ShortMessage {
  ibv_send_wr request{};
  ibv_sge piece{};
  std::uint64_t header = 0;
  std::byte payload[kMaxShort - sizeof header]{};
};

struct QueuePair {
  Owned<ibv_qp> qp;
  std::uint32_t max_inline = 0;
  Terms terms;  // ours
};

// What the connections of one interface share. The const methods are for any thread, and the rest for the
// worker's.
class Queues {
 public:
  static Result<std::unique_ptr<Queues>> open(const Port& port);
  explicit Queues(const Port& port);

  // One that is ready for connect().
  Result<QueuePair> make_pair() const;

  // Lowers the terms in `own` to what both sides can do. EINVAL with the queue pair still in its initial
  // state may mean that the device has too few slots for the peer's reads.
  Result<> connect(ibv_qp* qp, Terms& own, const Terms& peer, const ibv_ah_attr& path) const;

  bool owns(const void* queue) const { return queue == completions_.get() || queue == receives_.get(); }
  SignallingQueue& completions() { return completions_; }

  void recycle(ReceiveBuffer& buffer) {
    buffer.request.next = spent_;
    spent_ = &buffer.request;
    ++spent_count_;
  }
  bool wants_refill() const { return spent_count_ >= refill_batch_; }
  Result<> refill();

  // Both give null if there is none now.
  SendBuffer* take_buffer() { return idle_.empty() ? nullptr : &idle_.pop(); }
  Result<SendBuffer*> grow();
  void give_back(SendBuffer& buffer) { idle_.push_front(buffer); }

  // For what is read and not wanted.
  ibv_sge sink(std::uint32_t length) const { return {sink_.address(), length, sink_.local_key()}; }

  // Work requests that the completion queue has room for. After an error every one completes, signalled or
  // not. Unsignalled ones may keep their room for ever, so below `scarce` all are signalled.
  int room = 0;
  int scarce = 0;

  ShortMessage short_message;

 private:
  Result<> start();
  Result<> pin(PinnedMemory& memory, std::size_t size, unsigned access) const;

  const Port& port_;
  PinnedMemory source_;
  PinnedMemory sink_;
  PinnedMemory receive_memory_;
  std::vector<ReceiveBuffer> receive_buffers_;
  std::vector<PinnedMemory> send_memory_;
  std::deque<SendBuffer> send_buffers_;
  Queue<SendBuffer> idle_;
  SignallingQueue completions_;
  Owned<ibv_srq> receives_;
  ibv_recv_wr* spent_ = nullptr;
  unsigned spent_count_ = 0;
  unsigned refill_batch_ = 0;
};

}  // namespace skua::rc
