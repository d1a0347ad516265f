#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/shared_memory.h"
#include "md/gpu/runtime.h"
#include "tl/transfer/message.h"
#include "tl/transfer/pool_budget.h"

namespace skua::transfer {

// The memory of the staged route: this worker's, or a peer's that is mapped here. It is pinned for the GPUs
// piece by piece, as copies reach it.
class HostPool {
 public:
  static Result<std::shared_ptr<HostPool>> create(std::size_t size);
  static Result<std::shared_ptr<HostPool>> attach(const FileDescriptor& fd);
  explicit HostPool(SharedMemory memory);
  HostPool(const HostPool&) = delete;
  HostPool& operator=(const HostPool&) = delete;
  ~HostPool();

  int fd() const { return memory_.fd(); }
  std::span<std::byte> bytes() const { return memory_.bytes(); }
  std::byte* at(std::size_t offset) const { return bytes().data() + offset; }

  // Whether an allocator could have handed out this range.
  bool holds_fragment(std::uint64_t offset, std::size_t length) const;

  // Where `user`'s GPU sees the fragment at `offset`. Empty if it cannot be pinned, which is logged.
  std::optional<std::uintptr_t> pin(const md::Allocation& user, std::size_t offset);

 private:
  static constexpr std::size_t kPiece = kMaxFragment;

  struct Pins {
    const md::Runtime* runtime;
    std::uint64_t context;
    std::vector<std::optional<std::unique_ptr<md::PinnedRange>>> pieces;  // null where pinning failed
  };

  SharedMemory memory_;
  std::vector<Pins> pins_;
  PoolAllocator allocator_;

 public:
  // Across a network each role has half, so that two sides whose own transfers fill their halves can still
  // answer each other. Within a host, answering takes nothing from the pool.
  PoolBudget for_network_initiators;
  PoolBudget for_network_responders;
  PoolBudget for_local_initiators;
};

}  // namespace skua::transfer
