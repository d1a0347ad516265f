#pragma once

#include <atomic>
#include <mutex>

#include "base/ucx/async_handler.h"

namespace skua::tl::copy {

// A UCX that does not know a GPU's memory type finds no protocol for a rendezvous from it, and tells the
// sender nothing. No plugin sees that message or can end it. This names the cause once a process shows the
// signs: it has met no peer with skua, and a buffer that UCP was given has not been copied for seconds.
class StockPeerWatch {
 public:
  // `vendor` is null where there is nothing to watch.
  explicit StockPeerWatch(const char* vendor) : vendor_(vendor) {}

  void on_protocol_choice();
  void on_skua_peer() { settled_ = true; }
  void on_zero_copy() { settled_ = true; }
  void on_buffer() { waiting_.store(true, std::memory_order_relaxed); }
  void on_copy() {
    waiting_.store(false, std::memory_order_relaxed);
    copied_.store(true, std::memory_order_relaxed);
  }

 private:
  void tick();

  const char* vendor_;
  std::atomic<bool> waiting_ = false;
  std::atomic<bool> copied_ = false;  // since the last tick
  unsigned seconds_ = 0;
  std::atomic<bool> settled_ = false;
  std::once_flag started_;
  ucx::AsyncTimer timer_;  // the last, so that it ends first
};

}  // namespace skua::tl::copy
