#include "md/registry/allocation_leases.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "base/fork.h"

namespace skua::md {
namespace {

struct Table {
  struct Entry {
    std::uintptr_t end = 0;
    const Runtime* runtime = nullptr;
    std::uint64_t id = 0;
    std::weak_ptr<AllocationLeases> leases;
  };

  std::mutex mutex;
  std::map<std::uintptr_t, Entry> by_base;
  ProcessMark process;
};

Table& table() {
  static auto& process = *new Table;  // outlives every exit handler
  return process;
}

}  // namespace

std::shared_ptr<AllocationLeases> AllocationLeases::of(const Allocation& allocation) {
  const std::lock_guard lock(table().mutex);
  Table::Entry& entry = table().by_base[allocation.base];
  auto leases =
      entry.runtime == allocation.runtime && entry.id == allocation.id ? entry.leases.lock() : nullptr;
  if (leases == nullptr) leases = std::make_shared<AllocationLeases>(allocation);
  entry = {allocation.base + allocation.length, allocation.runtime, allocation.id, leases};
  return leases;
}

Range AllocationLeases::end_within(Range freed) {
  if (table().process.inherited()) return {};
  std::vector<std::shared_ptr<AllocationLeases>> ended;
  Range span{freed.begin, freed.begin};
  {
    const std::lock_guard lock(table().mutex);
    auto& entries = table().by_base;
    for (auto entry = entries.lower_bound(freed.begin); entry != entries.end() && entry->first < freed.end;) {
      if (entry->first != freed.begin && entry->second.end > freed.end) break;
      span.end = std::max(span.end, entry->second.end);
      ended.push_back(entry->second.leases.lock());
      entry = entries.erase(entry);  // the free may fail, and the memory be registered again
    }
  }
  for (const auto& allocation : ended) {
    if (allocation != nullptr) allocation->leases_.end(1);
  }
  return span;
}

AllocationLeases::AllocationLeases(const Allocation& allocation)
    : runtime_(*allocation.runtime), base_(allocation.base), id_(allocation.id) {
  leases_.open(1);
}

AllocationLeases::~AllocationLeases() {
  if (table().process.inherited()) return;
  const std::lock_guard lock(table().mutex);
  const auto entry = table().by_base.find(base_);
  if (entry != table().by_base.end() && entry->second.leases.expired()) table().by_base.erase(entry);
}

}  // namespace skua::md
