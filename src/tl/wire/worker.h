#pragma once

#include <poll.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>
#include <vector>

#include "base/private_descriptor.h"
#include "base/settings.h"
#include "base/ucx/worker_lock.h"
#include "tl/transfer/host_pool.h"

namespace skua::wire {

class Interface;

// What the wire interfaces of one UCT worker share: a lock, the host pool, and the responder thread, which
// progresses them while the worker does not. All but of() and the destructor need the lock.
class Worker {
 public:
  static std::shared_ptr<Worker> of(uct_worker_h worker, const Settings& settings);
  explicit Worker(const Settings& settings);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  ucx::WorkerLock& lock() { return lock_; }
  Result<std::shared_ptr<transfer::HostPool>> host_pool();
  bool has_responder() const { return responder_.joinable(); }

  // Whether UCP's flush of the worker flushes each endpoint: see flush.cc.
  bool flushes_endpoints() const { return flushes_endpoints_; }

  const std::vector<Interface*>& interfaces() const { return interfaces_; }
  void add(Interface& interface);
  void remove(Interface& interface);

  // There is a first connection, so from now on the worker progresses its wires.
  void engage();

  // The worker progresses again. Runs the calls that were kept for it.
  unsigned resume();

  // There is work that no event will announce.
  void wake_responder() {
    if (responder_asleep_) [[unlikely]]
      interrupt_responder();
  }

 private:
  enum class Activity : std::uint8_t { held_up, working, waiting_for_gpu, idle };

  static void stop_all_at_exit();
  void interrupt_responder();
  void stop_responder();
  void respond();
  void serve_until_resumed();
  Activity serve_once();
  void sleep(std::vector<pollfd>& descriptors, int milliseconds);

  ucx::WorkerLock lock_;
  const std::size_t pool_bytes_;
  const bool flushes_endpoints_;
  std::shared_ptr<transfer::HostPool> host_pool_;
  std::vector<Interface*> interfaces_;
  bool engaged_ = false;

  bool responder_asleep_ = false;
  std::atomic<bool> stopping_ = false;
  PrivateDescriptor interruption_;
  std::thread responder_;
  ProcessMark process_;
};

}  // namespace skua::wire
