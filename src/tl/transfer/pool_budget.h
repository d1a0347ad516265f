#pragma once

#include <cstddef>
#include <optional>

#include "tl/transfer/pool_allocator.h"

namespace skua::transfer {

// The part of a pool that one role may use. It is divided fairly among links, so that peers which have
// stopped answering leave room for the others.
class PoolBudget {
 public:
  struct Block {
    PoolBudget* budget = nullptr;  // null for no block
    std::size_t* link_bytes = nullptr;
    std::size_t offset = 0;
    std::size_t length = 0;

    // Gives back all beyond `kept` bytes.
    void shrink(std::size_t kept);
  };

  // A link that is alone may hold `for_lone_link` bytes, where that is more than its fair share.
  PoolBudget(PoolAllocator& allocator, std::size_t limit, std::size_t for_lone_link = 0)
      : allocator_(allocator), limit_(limit), for_lone_link_(for_lone_link) {}

  std::size_t limit() const { return limit_; }

  // For one of `busy_links`, which holds `link_bytes`. The block may be shorter if `divisible`.
  std::optional<Block> take(std::size_t& link_bytes, std::size_t busy_links, std::size_t length,
                            bool divisible);

 private:
  PoolAllocator& allocator_;
  std::size_t limit_;
  std::size_t for_lone_link_;
  std::size_t held_ = 0;
};

}  // namespace skua::transfer
