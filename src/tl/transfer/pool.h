#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "md/gpu/runtime.h"
#include "tl/transfer/message.h"

namespace skua::transfer {

// Staging memory: this worker's, or a peer's that is mapped here. It is pinned for the GPUs piece by piece,
// as copies reach it, and must go before the memory does.
class Pool {
 public:
  // `memory` is whole pages. `origin` is its first byte as the wire names it.
  explicit Pool(std::span<std::byte> memory, WireAddress origin = {}, std::uint32_t local_key = 0)
      : memory_(memory), origin_(origin), local_key_(local_key) {}

  std::size_t size() const { return memory_.size(); }
  std::byte* at(std::size_t offset) const { return memory_.data() + offset; }
  WireAddress for_peer(std::size_t offset) const { return {origin_.address + offset, origin_.key}; }
  WireAddress for_wire(std::size_t offset) const { return {origin_.address + offset, local_key_}; }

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

  std::span<std::byte> memory_;
  WireAddress origin_;
  std::uint32_t local_key_;
  std::vector<Pins> pins_;
};

}  // namespace skua::transfer
