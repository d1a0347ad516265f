#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "md/gpu/runtime.h"

namespace skua::md {

// Runtime::copy for any vendor: through a pinned bounce buffer and the vendor's own CopyQueue.
class BlockingCopier {
 public:
  BlockingCopier();
  ~BlockingCopier();

  Result<> copy(const Allocation& allocation, Direction direction, std::byte* host, std::uintptr_t device,
                std::size_t length);

 private:
  class Lane;

  Result<std::unique_ptr<Lane>> take_lane(const Allocation& allocation, Direction direction);
  void put_back(std::unique_ptr<Lane> lane);
  static void discard(std::unique_ptr<Lane> lane);

  // Threads that copy at the same time each hold a lane, so that none waits for another's bytes.
  std::mutex mutex_;
  std::vector<std::unique_ptr<Lane>> idle_;  // the most recently used is last
};

// Spins until `count` of the queue's batches have finished.
Result<> wait_for(CopyQueue& queue, std::uint64_t count);

}  // namespace skua::md
