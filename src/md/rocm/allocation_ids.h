#pragma once

#include <atomic>
#include <map>
#include <shared_mutex>

#include "md/gpu/runtime.h"
#include "md/rocm/driver.h"

namespace skua::md::rocm {

// HSA has no buffer ids. These are counted here, and end with the runtime's deallocation callback.
class AllocationIds {
 public:
  explicit AllocationIds(const Driver& driver) : driver_(driver) {}

  // Gives `allocation` its id. Memory whose release would go unseen is neither shared nor capable of RDMA,
  // because a key for it could go stale.
  void identify(Allocation& allocation);

  // The allocation that holds `address`, if it is known and its release will be seen.
  std::optional<Allocation> find(std::uintptr_t address);

  std::uint64_t new_id() { return ++last_id_; }

  void set_listener(FreeListener listener) { listener_ = listener; }

 private:
  struct Entry {
    Allocation allocation;
    bool watched;
  };

  static void on_free(void* base, void* self) noexcept;

  const Driver& driver_;
  std::atomic<FreeListener> listener_ = nullptr;
  std::shared_mutex mutex_;
  std::map<std::uintptr_t, Entry, std::greater<>> entries_;  // by base; they never overlap
  std::atomic<std::uint64_t> last_id_ = 0;
};

}  // namespace skua::md::rocm
