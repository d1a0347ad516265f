#include "md/registry/idle_cache.h"

namespace skua::md {

void IdleCache::put(std::shared_ptr<Binding> binding, Bindings& dropped) {
  const Range range = binding->range;
  if (const auto twin = by_range_.find(range); twin != by_range_.end()) dropped.push_back(remove(twin));
  by_range_.emplace(range, by_age_.insert(by_age_.end(), std::move(binding)));
  bytes_ += range.length();
  while (by_age_.size() > limits_.entries || bytes_ > limits_.bytes) {
    dropped.push_back(remove(by_range_.find(by_age_.front()->range)));
  }
}

std::shared_ptr<Binding> IdleCache::take(Range range, std::uint64_t rights, Bindings& dropped) {
  const auto entry = by_range_.find(range);
  if (entry == by_range_.end()) return nullptr;
  auto binding = remove(entry);
  if (binding->access.rights == rights && binding->is_current(range)) return binding;
  dropped.push_back(std::move(binding));
  return nullptr;
}

void IdleCache::drop_stale(Bindings& dropped) {
  for (auto next = by_range_.begin(); next != by_range_.end();) {
    const auto entry = next++;
    if (!(*entry->second)->is_current(entry->first)) dropped.push_back(remove(entry));
  }
}

void IdleCache::clear(Bindings& dropped) {
  dropped.insert(dropped.end(), by_age_.begin(), by_age_.end());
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
