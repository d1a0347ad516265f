#include "md/gpu/gatherer.h"

#include <algorithm>
#include <utility>

namespace skua::md {
namespace {

constexpr std::size_t kSpans = 4;
constexpr std::size_t kSpanBytes = std::size_t{16} << 10;
constexpr std::size_t kLongestPart = 4096;  // the processor copies it sooner than the driver starts it

}  // namespace

std::optional<Copy> Gatherer::gather(std::span<const Copy> batch, const Allocation& allocation,
                                     std::uint64_t number, std::uint64_t finished) {
  if (batch.size() < 2 || number - finished >= kSpans) return std::nullopt;
  std::uintptr_t begin = UINTPTR_MAX;
  std::uintptr_t end = 0;
  for (const Copy& copy : batch) {
    if (copy.length > kLongestPart) return std::nullopt;
    begin = std::min(begin, copy.device);
    end = std::max(end, copy.device + copy.length);
  }
  // Between allocations there may be holes.
  if (end - begin > kSpanBytes || begin < allocation.base || end > allocation.base + allocation.length) {
    return std::nullopt;
  }
  if (!std::exchange(tried_, true)) {
    if (auto made = BounceBuffer::create(allocation, kSpans * kSpanBytes)) bounce_.emplace(std::move(*made));
  }
  if (!bounce_) return std::nullopt;
  return bounce_->copy(number % kSpans * kSpanBytes, begin, end - begin);
}

}  // namespace skua::md
