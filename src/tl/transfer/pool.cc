#include "tl/transfer/pool.h"

#include <algorithm>

#include "base/log.h"

namespace skua::transfer {

bool Pool::holds_fragment(std::uint64_t offset, std::size_t length) const {
  return offset < size() && length <= size() - offset && offset % kPiece + length <= kPiece;
}

std::optional<std::uintptr_t> Pool::pin(const md::Allocation& user, std::size_t offset) {
  auto pins = std::ranges::find_if(pins_, [&](const Pins& known) {
    return known.runtime == user.runtime && known.context == user.context;
  });
  if (pins == pins_.end()) {
    pins = pins_.insert(pins, Pins{user.runtime, user.context, {}});
    pins->pieces.resize((size() + kPiece - 1) / kPiece);
  }

  const std::size_t start = offset - offset % kPiece;
  auto& piece = pins->pieces[offset / kPiece];
  if (!piece) {
    auto pinned = user.runtime->pin(user, at(start), std::min(kPiece, size() - start));
    piece = pinned ? std::move(*pinned) : nullptr;
    if (!pinned && log::first_time("pin the pool")) {
      log::warn(
          "cannot pin staging memory, so copies block and are slower: {}. Fix: free pinned host memory, or "
          "lower UCX_SKUA_STAGE_BYTES",
          pinned.error().message);
    }
  }
  if (*piece == nullptr) return std::nullopt;
  return (*piece)->gpu_address + (offset - start);
}

}  // namespace skua::transfer
