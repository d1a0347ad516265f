#include "md/gpu/allocation_ledger.h"

#include <mutex>

namespace skua::md {
namespace {

constexpr std::size_t kMaxEntries = std::size_t{1} << 16;

}  // namespace

bool AllocationLedger::note(const Allocation& allocation) {
  const auto is_known = [&] {
    const auto entry = table_.find(allocation.base);
    return entry != table_.end() && entry->second.id == allocation.id;
  };
  if (const std::shared_lock reading(mutex_); is_known()) return false;

  // Reports go out under the lock, or another thread could find the new entry and then a stale key.
  const std::lock_guard writing(mutex_);
  if (is_known()) return false;
  auto entry = table_.lower_bound(allocation.base + allocation.length - 1);
  while (entry != table_.end() && entry->first + entry->second.length > allocation.base)
    entry = retire(entry);
  // Reporting a live allocation costs only its registrations.
  if (table_.size() == kMaxEntries) retire(entry != table_.end() ? entry : table_.begin());
  table_.emplace(allocation.base, allocation);
  return true;
}

AllocationLedger::Table::iterator AllocationLedger::retire(Table::iterator entry) {
  on_free_(entry->second);
  return table_.erase(entry);
}

}  // namespace skua::md
