#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <unordered_map>
#include <vector>

#include "md/registry/binding.h"

namespace skua::md {

using Bindings = std::vector<std::shared_ptr<Binding>>;

struct CacheLimits {
  std::size_t entries = 1024;
  std::size_t bytes = SIZE_MAX;
  int sweep_seconds = 1;  // between looks for freed memory; 0 for none
};

// GPU registrations that nobody holds, kept because making one takes a thousand times as long as
// finding it. The one that has been idle longest goes first. What is dropped goes to `dropped`, for the
// caller to deregister outside its lock.
class IdleCache {
 public:
  explicit IdleCache(CacheLimits limits) : limits_(limits) {}

  void put(std::shared_ptr<Binding> binding, Bindings& dropped);

  // Only the very same range and rights will do: a peer must reach no more than was registered for it.
  std::shared_ptr<Binding> take(Range range, std::uint64_t rights, Bindings& dropped);

  void drop_stale(Bindings& dropped);
  void clear(Bindings& dropped);
  bool empty() const { return by_age_.empty(); }

 private:
  using Ages = std::list<std::shared_ptr<Binding>>;
  struct Hash {
    std::size_t operator()(Range range) const noexcept { return range.begin * 31 + range.end; }
  };
  using Index = std::unordered_map<Range, Ages::iterator, Hash>;

  std::shared_ptr<Binding> remove(Index::iterator entry);

  CacheLimits limits_;
  std::size_t bytes_ = 0;
  Ages by_age_;
  Index by_range_;
};

}  // namespace skua::md
