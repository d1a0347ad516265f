#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "md/gpu/bounce_buffer.h"

namespace skua::md {

// Starting a copy takes as long as moving 16 KiB. So short messages that lie close together in one GPU
// allocation leave it in one copy, to memory that no peer can see. A gatherer serves one queue.
class Gatherer {
 public:
  // One copy to the host that covers all of `batch`, if that lies in `allocation` and it pays. `number` is
  // the batch's in its queue. The bytes stay at least until `finished` has passed it.
  std::optional<Copy> gather(std::span<const Copy> batch, const Allocation& allocation, std::uint64_t number,
                             std::uint64_t finished);

 private:
  std::optional<BounceBuffer> bounce_;
  bool tried_ = false;
};

}  // namespace skua::md
