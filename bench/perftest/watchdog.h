#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>

#include "base/file_descriptor.h"

namespace skua::perftest {

// A thread that watches the peer's socket and the clock, so that the timed loops need not, and so that
// a call that never returns still ends the run.
class Watchdog {
 public:
  // `give_up` must not return.
  Watchdog(int peer_socket, unsigned timeout, std::function<void(const std::string&)> give_up);
  ~Watchdog();

  // From the main thread, whenever something has completed.
  void beat() { beats_.store(beats_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed); }

  bool peer_hung_up() const { return hung_up_.load(std::memory_order_relaxed); }

  // From now on the peer may go.
  void release_peer() { released_ = true; }

 private:
  void watch(int peer_socket, unsigned timeout);

  std::function<void(const std::string&)> give_up_;
  std::atomic<std::uint64_t> beats_ = 0;
  std::atomic<bool> hung_up_ = false;
  std::atomic<bool> released_ = false;
  FileDescriptor stop_;
  std::thread thread_;
};

}  // namespace skua::perftest
