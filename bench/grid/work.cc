#include "grid/work.h"

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>

namespace skua::bench {

Pattern pattern_named(std::string_view name) {
  constexpr std::array<std::string_view, 6> kPatterns = {"latency", "bandwidth", "halo",
                                                         "kv-read", "kv-write",  "allreduce"};
  const auto* found = std::ranges::find(kPatterns, name);
  if (found == kPatterns.end()) throw std::invalid_argument("no work is called " + std::string(name));
  return static_cast<Pattern>(found - kPatterns.begin());
}

// No two messages touch, so no transport can merge them.
Step::Step(Pattern pattern, std::size_t size, std::size_t count, const Team& team)
    : pattern(pattern), size(size) {
  constexpr std::size_t kPage = 4096;
  const std::uint64_t rank = team.rank();
  const std::size_t dimensions = std::countr_zero<unsigned>(team.size());
  const std::size_t stride = (size + kPage - 1) / kPage * kPage + kPage;
  const std::size_t slots = std::bit_ceil(count);
  for (std::size_t i = 0; i < count; ++i) {
    if (pattern == Pattern::kv_read || pattern == Pattern::kv_write) {
      // An odd factor permutes the slots.
      messages.push_back({i * 389 % slots * 2 * size, i * 619 % slots * 2 * size, rank ^ 1});
    } else {
      const std::size_t dimension = pattern == Pattern::halo ? i / 2 % dimensions : 0;
      messages.push_back({i * stride, i * stride, rank ^ (std::uint64_t{1} << dimension)});
    }
  }
  if (pattern == Pattern::bandwidth || pattern == Pattern::kv_write) receives = rank % 2 == 1;
  if (pattern == Pattern::kv_read) receives = rank % 2 == 0;
}

}  // namespace skua::bench
