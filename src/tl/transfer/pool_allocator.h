#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace skua::transfer {

// Hands out the parts of a pool. Low offsets go first, so that light traffic touches and pins little.
// Its books lie outside the pool, which peers can write to.
class PoolAllocator {
 public:
  static constexpr std::size_t kUnit = 4096;

  // `size` is a multiple of the unit.
  explicit PoolAllocator(std::size_t size);

  // The room that `length` bytes take: a power of two. A block lies at a multiple of its size.
  static std::size_t block_size(std::size_t length);

  std::optional<std::size_t> take(std::size_t length);
  void give_back(std::size_t offset, std::size_t length);

  std::size_t capacity() const { return capacity_; }
  std::size_t free_bytes() const { return free_bytes_; }

 private:
  std::optional<std::size_t> find_within_word(std::size_t units) const;
  std::optional<std::size_t> find_words(std::size_t words) const;
  void flip(std::size_t first_unit, std::size_t units);

  std::vector<std::uint64_t> free_;  // a bit for each unit
  std::size_t first_free_ = 0;       // no word before it has a free unit
  std::size_t capacity_;
  std::size_t free_bytes_;
};

}  // namespace skua::transfer
