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
  // Vendors share it, since an address may pass from one to another.
  static AllocationLedger& of_process();

  // Reports each allocation that this one has replaced, to the listener that it was noted with, if any. True
  // if it is new.
  bool note(const Allocation& allocation, FreeListener on_free);

  // Where the first live allocation starts between the two, or `end`.
  std::uintptr_t next_allocation(std::uintptr_t begin, std::uintptr_t end);

 private:
  struct Entry {
    Allocation allocation;
    FreeListener on_free;
  };
  using Table = std::map<std::uintptr_t, Entry, std::greater<>>;  // by base; they never overlap

  Table::iterator retire(Table::iterator entry);

  std::shared_mutex mutex_;
  Table table_;
};

}  // namespace skua::md
