#include "tl/transfer/pool_budget.h"

#include <algorithm>
#include <bit>

namespace skua::transfer {
namespace {

constexpr std::size_t kUnit = PoolAllocator::kUnit;
constexpr std::size_t kLeastWorthwhileBlock = std::size_t{256} << 10;

std::size_t room_of(std::size_t length) { return length == 0 ? 0 : PoolAllocator::block_size(length); }

}  // namespace

// A link may hold as much as is free for each busy link. So n silent peers leave about one part in n of the
// pool to the rest, until the shares come down to the least block.
std::optional<PoolBudget::Block> PoolBudget::take(std::size_t& link_bytes, std::size_t busy_links,
                                                  std::size_t length, bool divisible) {
  const std::size_t free = std::min(allocator_.free_bytes(), limit_ - held_);
  const std::size_t even = busy_links > 1 ? free / busy_links : std::max(free, for_lone_link_);
  const std::size_t share = even > link_bytes ? even - link_bytes : 0;

  // A link that holds some of the pool waits for a worthwhile block, and one that holds none takes any.
  const std::size_t least =
      !divisible ? length : std::min(length, link_bytes == 0 ? kUnit : kLeastWorthwhileBlock);
  if (link_bytes != 0 && share < room_of(least)) return std::nullopt;
  if (divisible) length = std::min(length, std::max(std::bit_floor(share), kUnit));
  for (; length >= least; length = room_of(length) / 2) {
    if (const auto offset = room_of(length) <= free ? allocator_.take(length) : std::nullopt) {
      held_ += room_of(length);
      link_bytes += room_of(length);
      return Block{this, &link_bytes, *offset, length};
    }
    if (length <= kUnit) break;
  }
  return std::nullopt;
}

void PoolBudget::Block::shrink(std::size_t kept) {
  if (budget == nullptr) return;
  const std::size_t room = room_of(length);
  if (kept == 0) budget->allocator_.give_back(offset, length);
  for (std::size_t half = room / 2; kept != 0 && half >= room_of(kept); half /= 2) {
    budget->allocator_.give_back(offset + half, half);
  }
  budget->held_ -= room - room_of(kept);
  *link_bytes -= room - room_of(kept);
  length = kept;
  if (kept == 0) budget = nullptr;
}

}  // namespace skua::transfer
