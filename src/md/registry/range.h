#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>

namespace skua::md {

struct Range {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  std::size_t length() const { return end - begin; }
  bool holds(Range other) const {
    return begin <= other.begin && other.begin <= other.end && other.end <= end;
  }
  bool overlaps(Range other) const { return begin < other.end && other.begin < end; }
  auto operator<=>(const Range&) const = default;
};

}  // namespace skua::md
