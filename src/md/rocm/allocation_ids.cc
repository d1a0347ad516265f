#include "md/rocm/allocation_ids.h"

#include <mutex>

#include "base/ucx/memory_events.h"

namespace skua::md::rocm {

void AllocationIds::identify(Allocation& allocation) {
  const std::lock_guard lock(mutex_);
  const auto known = entries_.find(allocation.base);
  const bool same = known != entries_.end() && known->second.allocation.length == allocation.length;
  if (same && known->second.watched) {
    allocation = known->second.allocation;
    return;
  }
  const bool watched = driver_.hsa_amd_register_deallocation_callback(
                           reinterpret_cast<void*>(allocation.base), on_free, this) == HSA_STATUS_SUCCESS;
  allocation.rdma_capable = allocation.rdma_capable && watched;
  allocation.shareable = allocation.shareable && watched;
  allocation.id = same && !watched ? known->second.allocation.id : new_id();

  // What overlaps was released unseen.
  auto stale = entries_.lower_bound(allocation.base + allocation.length - 1);
  while (stale != entries_.end() && stale->first + stale->second.allocation.length > allocation.base) {
    stale = entries_.erase(stale);
  }
  entries_.emplace(allocation.base, Entry{allocation, watched});
}

std::optional<Allocation> AllocationIds::find(std::uintptr_t address) {
  const std::shared_lock lock(mutex_);
  const auto below = entries_.lower_bound(address);
  if (below == entries_.end() || !below->second.watched) return std::nullopt;
  const Allocation& allocation = below->second.allocation;
  return address - allocation.base < allocation.length ? std::optional(allocation) : std::nullopt;
}

void AllocationIds::on_free(void* base, void* self) noexcept {
  auto& ids = *static_cast<AllocationIds*>(self);
  if (ids.driver_.process.inherited()) return;
  std::unique_lock lock(ids.mutex_);
  const auto entry = ids.entries_.extract(reinterpret_cast<std::uintptr_t>(base));
  lock.unlock();
  if (!entry) return;
  const Allocation& allocation = entry.mapped().allocation;
  ucx::announce_gpu_free(allocation.base, allocation.base + allocation.length);
  if (const FreeListener listener = ids.listener_) listener(allocation);
}

}  // namespace skua::md::rocm
