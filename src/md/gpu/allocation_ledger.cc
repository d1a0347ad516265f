#include "md/gpu/allocation_ledger.h"

#include <mutex>

namespace skua::md {
namespace {

constexpr std::size_t kMaxEntries = std::size_t{1} << 16;

}  // namespace

AllocationLedger& AllocationLedger::of_process() {
  static auto& ledger = *new AllocationLedger;  // outlives every exit handler
  return ledger;
}

bool AllocationLedger::note(const Allocation& allocation, FreeListener on_free) {
  const auto is_known = [&] {
    const auto entry = table_.find(allocation.base);
    return entry != table_.end() && entry->second.allocation.id == allocation.id &&
           entry->second.allocation.runtime == allocation.runtime;
  };
  if (const std::shared_lock reading(mutex_); is_known()) return false;

  // Reports go out under the lock, or another thread could find the new entry and then a stale key.
  const std::lock_guard writing(mutex_);
  if (is_known()) return false;
  auto entry = table_.lower_bound(allocation.base + allocation.length - 1);
  while (entry != table_.end() && entry->first + entry->second.allocation.length > allocation.base)
    entry = retire(entry);
  // Reporting a live allocation costs only its registrations.
  if (table_.size() == kMaxEntries) retire(entry != table_.end() ? entry : table_.begin());
  table_.emplace(allocation.base, Entry{allocation, on_free});
  return true;
}

std::uintptr_t AllocationLedger::next_allocation(std::uintptr_t begin, std::uintptr_t end) {
  const std::shared_lock reading(mutex_);
  for (auto entry = std::make_reverse_iterator(table_.lower_bound(begin));
       entry != table_.rend() && entry->first < end; ++entry) {
    if (entry->second.allocation.runtime->allocation_id(reinterpret_cast<const void*>(entry->first)) != 0)
      return entry->first;
  }
  return end;
}

AllocationLedger::Table::iterator AllocationLedger::retire(Table::iterator entry) {
  if (entry->second.on_free != nullptr) entry->second.on_free(entry->second.allocation);
  return table_.erase(entry);
}

}  // namespace skua::md
