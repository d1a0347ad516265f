#pragma once

#include <map>
#include <shared_mutex>

#include "md/gpu/runtime.h"

namespace skua::md {

// The allocations that UCP has asked about. UCP caches registrations by address, and asks about a buffer
// before it looks there. So where no hook reports a free, another allocation at a known address reveals it in
// time.
class AllocationLedger {
 public:
  explicit AllocationLedger(FreeListener on_free) : on_free_(on_free) {}

  // Reports each allocation that this one has replaced. True if it is new.
  bool note(const Allocation& allocation);

 private:
  using Table = std::map<std::uintptr_t, Allocation, std::greater<>>;  // by base; they never overlap

  Table::iterator retire(Table::iterator entry);

  FreeListener on_free_;
  std::shared_mutex mutex_;
  Table table_;
};

}  // namespace skua::md
