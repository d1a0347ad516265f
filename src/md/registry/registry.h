#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/counters.h"
#include "base/fork.h"
#include "base/settings.h"
#include "base/ucx/async_handler.h"
#include "md/registry/binding.h"
#include "md/registry/exports.h"
#include "md/registry/idle_cache.h"
#include "md/registry/remote_key.h"

namespace skua::md {

// A NIC's tokens have no slot in a directory. This one tells a peer that it may ask for each chunk's key.
inline constexpr std::size_t kSlotOfChunks = 1;

inline bool has_chunk_keys(RemoteKey key) {
  return !key.direct() && Directory::slot_of(key.token()) == kSlotOfChunks;
}

// A memory handle. UCP caches these and may miss a free, so the GPU memory behind one is checked on
// each use, and bound again if it has changed.
class Registration {
 public:
  // For host memory, whose access never changes and needs no lock. Otherwise null.
  const Access* fixed_access() const { return fixed_access_; }

  // Of the memory at its start when it was made. Null for host memory.
  Runtime* runtime() const { return runtime_; }

 private:
  friend class Registry;

  Range range_;
  std::uint64_t rights_ = 0;
  const Access* fixed_access_ = nullptr;
  Runtime* runtime_ = nullptr;
  Bindings bindings_;      // the oldest first
  std::size_t index_ = 0;  // in Registry::live_
  unsigned narrow_tries_ = 0;
};

// The memory that is registered with one wire's domain. Any thread may call.
class Registry {
 public:
  // `nic` is null for a wire within one host, and otherwise outlives the registry.
  Registry(Settings settings, Nic* nic, CacheLimits limits = {});
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;
  ~Registry();

  // A buffer without a route is registered all the same: it is the transfers that then fail.
  Result<Registration*> add(void* address, std::size_t length, std::uint64_t rights);

  // Waits for the copies that peers are making. None starts afterwards.
  void remove(Registration* registration, bool invalidate);

  // For a transfer that this side starts.
  Result<Access> access(Registration& registration, std::uintptr_t address, std::size_t length);

  // A null `address` stands for the whole registration.
  Result<RemoteKey> key(Registration& registration, void* address, std::size_t length);

  // For a peer's request: the live binding that `token` names, if it holds the range and grants `right`.
  Result<std::shared_ptr<Binding>> admit(std::uint64_t token, std::uintptr_t address, std::size_t length,
                                         std::uint64_t right);

  // For a peer that wants to map the allocation at `address`.
  Result<Export> export_at(std::uint64_t token, std::uintptr_t address);

  // The same for a peer in this process, which needs no mapping.
  static Result<OwnExport> export_in_process(std::uint64_t token, std::uintptr_t address);

  // For the peers of a registry without a NIC.
  Result<std::shared_ptr<Directory>> directory();

  // Releases what is held of memory that has been freed. A timer calls it too.
  void sweep();

  // Sweeps every registry of the process, and empties their caches.
  static void drop_all_cached();

  // Visits the NIC of every registry of the process. None is closed meanwhile.
  static void for_each_nic(const std::function<void(Nic&, const Settings&)>& visit);

  const Settings& settings() const { return settings_; }

 private:
  class Lock;

  static bool stretch(Registration& registration, Range wanted);
  static void before_free(Range range, bool may_be_live);
  Binding& current_binding(Lock& lock, Registration& registration, Range wanted);
  Binding& bind(Lock& lock, Registration& registration, Range wanted, Range limits);
  void publish(const std::shared_ptr<Binding>& binding);
  void unpublish(const std::shared_ptr<Binding>& binding);
  void unbind_dead(Lock& lock, Registration& registration);
  void revoke(Binding& binding);
  Result<OwnExport> allocation_for_peer(std::uint64_t token, std::uintptr_t address);
  Result<> open_exports();
  void announce_downgrade(Binding& binding);
  void start_sweeping();

  const Settings settings_;
  Nic* const nic_;
  const int sweep_seconds_;
  std::mutex mutex_;
  Counters counters_;
  IdleCache cache_;
  std::vector<std::unique_ptr<Registration>> live_;
  std::unordered_map<std::uint64_t, std::shared_ptr<Binding>> by_token_;
  std::optional<Exports> exports_;  // never replaced
  std::optional<ucx::AsyncTimer> sweeper_;
  ProcessMark process_;
};

}  // namespace skua::md
