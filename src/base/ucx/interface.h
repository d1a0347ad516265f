#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "base/result.h"
#include "base/ucx/abi.h"
#include "base/ucx/deferred_calls.h"
#include "base/ucx/worker_lock.h"

namespace skua::ucx {

class Interface;

struct InterfaceArguments {
  abi::Domain* domain;
  uct_worker_h worker;
  const uct_iface_params_t& parameters;
  const void* settings;  // as Plugin::settings describes them; they go after the call
};

// A peer, as it described itself. UCX may leave out either address, and gives lengths only sometimes.
struct PeerAddress {
  const uct_device_addr_t* device = nullptr;
  const uct_iface_addr_t* interface = nullptr;
  std::optional<std::size_t> device_length = {};
  std::optional<std::size_t> interface_length = {};
  unsigned path = 0;  // below dev_num_paths, for a new endpoint
};

struct CostQuestion {
  abi::Operation operation = abi::Operation::last;
  ucs_memory_type_t local_type = UCS_MEMORY_TYPE_UNKNOWN;
  ucs_memory_type_t remote_type = UCS_MEMORY_TYPE_UNKNOWN;
  ucs_sys_device_t local_device = UCS_SYS_DEVICE_ID_UNKNOWN;
  ucs_sys_device_t remote_device = UCS_SYS_DEVICE_ID_UNKNOWN;
};

// In seconds, and bytes a second.
struct Costs {
  double send_overhead;
  double completion_overhead;
  double receive_overhead;
  double latency;
  uct_ppn_bandwidth_t bandwidth;
  bool refused = false;

  // Keeps a protocol off the lane. A UCX that does not ask for refusals sees a very slow lane.
  static constexpr Costs refusal() { return {1, 0, 0, 1, {1e3, 0}, true}; }
};

// A scatter-gather put, of UCX 1.22.
struct PutList {
  void* const* buffers;
  const std::size_t* lengths;
  const uct_mem_h* handles;
  const std::uint64_t* remote_addresses;
  const uct_rkey_t* keys;
  std::size_t count;
};

// The data path is not virtual: see endpoint_operations.h.
class Endpoint : public uct_ep_t {
 public:
  explicit Endpoint(Interface& interface);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  virtual ~Endpoint() = default;

  virtual bool is_connected_to(const PeerAddress& peer) const = 0;

  // For an interface that has a max_put_list().
  virtual ucs_status_t put_list(const PutList& /*list*/, uct_completion_t* /*completion*/) {
    return UCS_ERR_UNSUPPORTED;
  }

  // UCX is done with it. An endpoint that has work to finish may outlive this.
  virtual void destroy() { delete this; }
};

// A UCT interface whose endpoints connect to an interface. Its data path, progress, flush, fence and arm
// run under its lock.
class Interface : public abi::Interface {
 public:
  // `data_path` comes from endpoint_operations<>().
  Interface(const InterfaceArguments& arguments, const uct_iface_ops_t& data_path);
  Interface(const Interface&) = delete;
  Interface& operator=(const Interface&) = delete;
  virtual ~Interface();

  // Once it is whole, and when UCX is done with it.
  virtual void activate() {}
  virtual void destroy() { delete this; }

  WorkerLock& lock() const { return *lock_; }

  // There is work, or may be soon: see poll_lazily().
  void stay_alert() { idle_calls_.store(0, std::memory_order_relaxed); }

  // `attributes` holds the defaults.
  virtual void describe(uct_iface_attr_t& attributes) const = 0;

  virtual std::size_t max_put_list() const { return 0; }

  // `costs` holds what describe() gave.
  virtual void estimate(const CostQuestion& question, Costs& costs) const;

  virtual void write_device_address(uct_device_addr_t* address) const;
  virtual void write_address(uct_iface_addr_t* address) const = 0;
  virtual Result<> reaches(const PeerAddress& peer) const = 0;
  virtual Result<std::unique_ptr<Endpoint>> connect(const PeerAddress& peer) = 0;

  virtual unsigned progress() = 0;
  virtual ucs_status_t flush(unsigned flags) = 0;

  // Before progress(), if the lock was marked.
  virtual unsigned resume() { return 0; }

  // Before a flush() that does not come from a callback. True if it has left work for resume().
  virtual bool prepare_flush() { return false; }
  virtual ucs_status_t fence() { return UCS_OK; }
  virtual int event_fd() const { return -1; }
  virtual ucs_status_t arm(unsigned /*events*/) { return UCS_ERR_UNSUPPORTED; }

  // Hands an active message, which the handler may not keep, to the user. `id` is below UCT_AM_ID_MAX.
  void deliver(std::uint8_t id, void* data, std::size_t length) {
    if (deferred_ != nullptr) [[unlikely]]
      return deferred_->add_message(id, data, length);
    am[id].cb(am[id].arg, data, length, 0);
  }
  void defer_messages_to(DeferredCalls* calls) { deferred_ = calls; }

  // Tells the user that `endpoint` has failed. Returns whether the user deals with that.
  bool report_failure(Endpoint& endpoint, ucs_status_t status);

 protected:
  // Whether the user has asked for progress. UCP does not for a side that is only a target.
  bool progress_enabled() const { return enabled_.load(std::memory_order_relaxed) != 0; }

  // Has the worker call progress() even so.
  void keep_progressing(bool keep);

  // Has it not call progress() until then, whatever the user asks.
  void progress_only_when_kept() { only_when_kept_ = true; }

  // For an interface that carries no host traffic, and should not slow that down: when it has been idle for
  // long, most progress calls pass it by, until stay_alert() or a mark on its lock.
  void poll_lazily() { is_lazy_ = true; }

  bool is_deferring() const { return deferred_ != nullptr; }
  void share_lock(WorkerLock& lock) { lock_ = &lock; }

 private:
  static unsigned run_progress_lazily(void* argument) noexcept;
  void set_progress(unsigned enable, unsigned disable);

  WorkerLock* lock_ = &own_lock_;
  DeferredCalls* deferred_ = nullptr;
  std::atomic<std::uint64_t> idle_calls_ = 0;
  WorkerLock own_lock_;
  uct_error_handler_t on_failure_ = nullptr;
  void* on_failure_argument_ = nullptr;
  std::mutex progress_mutex_;  // UCP also enables progress from its asynchronous thread
  std::atomic<unsigned> enabled_ = 0;
  bool kept_ = false;
  bool only_when_kept_ = false;
  bool is_lazy_ = false;
  int progress_id_ = UCS_CALLBACKQ_ID_NULL;
};

inline Endpoint::Endpoint(Interface& interface) : uct_ep_t{&interface} {}

}  // namespace skua::ucx
