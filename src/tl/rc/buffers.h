#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>

#include "base/queue.h"
#include "tl/rc/memory.h"

namespace skua::rc {

inline constexpr std::size_t kSegment = 8256;  // 8 KiB, and room for UCP's headers

struct SendBuffer {
  SendBuffer* next;
  std::byte* data;
  std::uint32_t key;

  ibv_sge piece(std::size_t length) const {
    return {reinterpret_cast<std::uintptr_t>(data), static_cast<std::uint32_t>(length), key};
  }
};

// An interface's buffers for what is copied before it is sent, or after it is read.
class SendBuffers {
 public:
  explicit SendBuffers(Device& device) : device_(device) {}

  // Null if there is none now. An `urgent` one may lie beyond the usual bound.
  SendBuffer* take() { return idle_.empty() ? nullptr : &idle_.pop(); }
  Result<SendBuffer*> grow(bool urgent);
  void give_back(SendBuffer& buffer) { idle_.push_front(buffer); }

 private:
  Device& device_;
  std::deque<PinnedMemory> memory_;
  std::deque<SendBuffer> all_;
  Queue<SendBuffer> idle_;
};

// A receive's wr_id points to one.
struct ReceiveBuffer {
  ibv_recv_wr request;
  ibv_sge room;

  std::byte* data() const { return reinterpret_cast<std::byte*>(room.addr); }
};

// The buffers of a shared receive queue, or of one queue pair's own. They are posted in batches.
class ReceiveBuffers {
 public:
  void serve(ibv_srq* queue, int batch) { shared_ = queue, until_refill_ = batch_ = batch; }
  void serve(ibv_qp* qp, int batch) { own_ = qp, until_refill_ = batch_ = batch; }

  // Adds and posts buffers.
  Result<> grow(Device& device, int count);
  int size() const { return static_cast<int>(all_.size()); }

  // True when refill() is due.
  bool recycle(ReceiveBuffer& buffer) {
    buffer.request.next = spent_;
    spent_ = &buffer.request;
    return --until_refill_ <= 0;
  }
  bool is_refill_next() const { return until_refill_ <= 1; }
  Result<> refill();

  // For a queue pair that has stopped, and is not refilled.
  bool are_all_back() const { return batch_ - until_refill_ == size(); }

 private:
  ibv_recv_wr* spent_ = nullptr;
  int until_refill_ = 0;
  int batch_ = 0;
  ibv_srq* shared_ = nullptr;
  ibv_qp* own_ = nullptr;
  std::deque<PinnedMemory> memory_;
  std::deque<ReceiveBuffer> all_;
};

}  // namespace skua::rc
