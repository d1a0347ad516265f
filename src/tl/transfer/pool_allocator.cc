#include "tl/transfer/pool_allocator.h"

#include <algorithm>
#include <bit>

namespace skua::transfer {
namespace {

constexpr std::size_t kWordBits = 64;

constexpr std::uint64_t low_bits(std::size_t count) {
  return count >= kWordBits ? UINT64_MAX : (std::uint64_t{1} << count) - 1;
}

}  // namespace

PoolAllocator::PoolAllocator(std::size_t size)
    : free_((size / kUnit + kWordBits - 1) / kWordBits), capacity_(size), free_bytes_(size) {
  for (std::size_t unit = 0; unit < size / kUnit; ++unit) flip(unit, 1);
}

std::size_t PoolAllocator::block_size(std::size_t length) { return std::bit_ceil(std::max(length, kUnit)); }

std::optional<std::size_t> PoolAllocator::take(std::size_t length) {
  const std::size_t size = block_size(length);
  if (size > free_bytes_) return std::nullopt;
  while (free_[first_free_] == 0) ++first_free_;
  const std::size_t units = size / kUnit;
  const auto first = units < kWordBits ? find_within_word(units) : find_words(units / kWordBits);
  if (!first) return std::nullopt;
  flip(*first, units);
  free_bytes_ -= size;
  return *first * kUnit;
}

void PoolAllocator::give_back(std::size_t offset, std::size_t length) {
  flip(offset / kUnit, block_size(length) / kUnit);
  free_bytes_ += block_size(length);
  first_free_ = std::min(first_free_, offset / kUnit / kWordBits);
}

std::optional<std::size_t> PoolAllocator::find_within_word(std::size_t units) const {
  const std::uint64_t aligned_starts = UINT64_MAX / low_bits(units);
  for (std::size_t word = first_free_; word < free_.size(); ++word) {
    std::uint64_t runs = free_[word];
    for (std::size_t run = 1; run < units; run *= 2) runs &= runs >> run;
    runs &= aligned_starts;
    if (runs != 0) return word * kWordBits + std::countr_zero(runs);
  }
  return std::nullopt;
}

std::optional<std::size_t> PoolAllocator::find_words(std::size_t words) const {
  for (std::size_t word = 0; word + words <= free_.size(); word += words) {
    const std::uint64_t* first = &free_[word];
    if (std::all_of(first, first + words, [](std::uint64_t bits) { return bits == UINT64_MAX; })) {
      return word * kWordBits;
    }
  }
  return std::nullopt;
}

void PoolAllocator::flip(std::size_t first_unit, std::size_t units) {
  for (std::size_t unit = first_unit; unit < first_unit + units; unit += kWordBits) {
    free_[unit / kWordBits] ^= low_bits(units) << (unit % kWordBits);
  }
}

}  // namespace skua::transfer
