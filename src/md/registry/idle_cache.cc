#include "md/registry/idle_cache.h"

namespace skua::md {

void IdleCache::put(std::shared_ptr<Binding> binding) {
  const Range range = binding->range;
  if (const auto twin = by_range_.find(range); twin != by_range_.end()) remove(twin);
  by_range_.emplace(range, by_age_.insert(by_age_.end(), std::move(binding)));
  bytes_ += range.length();
  while (by_age_.size() > limits_.entries || bytes_ > limits_.bytes) {
    remove(by_range_.find(by_age_.front()->range));
  }
}

std::shared_ptr<Binding> IdleCache::take(Range range, std::uint64_t rights) {
  const auto entry = by_range_.find(range);
  if (entry == by_range_.end()) return nullptr;
  auto binding = remove(entry);
  return binding->access.rights == rights && binding->is_current(range) ? binding : nullptr;
}

void IdleCache::drop_stale() {
  for (auto next = by_range_.begin(); next != by_range_.end();) {
    const auto entry = next++;
    if (!(*entry->second)->is_current(entry->first)) remove(entry);
  }
}

void IdleCache::clear() {
  by_range_.clear();
  by_age_.clear();
  bytes_ = 0;
}

std::shared_ptr<Binding> IdleCache::remove(Index::iterator entry) {
  auto binding = std::move(*entry->second);
  bytes_ -= entry->first.length();
  by_age_.erase(entry->second);
  by_range_.erase(entry);
  return binding;
}

}  // namespace skua::md
