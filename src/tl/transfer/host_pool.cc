#include "tl/transfer/host_pool.h"

#include <algorithm>

#include "base/background.h"
#include "base/log.h"

namespace skua::transfer {
namespace {

constexpr std::size_t kLargestPage = std::size_t{64} << 10;
constexpr std::size_t kLargestPool = std::size_t{2} << 30;

Result<std::shared_ptr<HostPool>> wrap(Result<SharedMemory> memory) {
  SKUA_TRY(memory);
  return std::make_shared<HostPool>(std::move(*memory));
}

}  // namespace

Result<std::shared_ptr<HostPool>> HostPool::create(std::size_t size) {
  return wrap(
      SharedMemory::create("skua-pool", std::max(size / kLargestPage, std::size_t{1}) * kLargestPage));
}

Result<std::shared_ptr<HostPool>> HostPool::attach(const FileDescriptor& fd) {
  return wrap(SharedMemory::attach(fd, kLargestPage, kLargestPool));
}

HostPool::HostPool(SharedMemory memory)
    : memory_(std::move(memory)),
      allocator_(bytes().size()),
      for_network_initiators(allocator_, bytes().size() / 2),
      for_network_responders(allocator_, bytes().size() / 2),
      for_local_initiators(allocator_, bytes().size()) {}

// Unpinning waits for the application's kernels. The memory goes after all that it has put off.
HostPool::~HostPool() {
  if (pins_.empty()) return;
  background::run([pins = std::make_shared<std::vector<Pins>>(std::move(pins_)),
                   memory = std::make_shared<SharedMemory>(std::move(memory_))]() mutable {
    pins->clear();
    background::dispose(std::move(memory));
  });
}

bool HostPool::holds_fragment(std::uint64_t offset, std::size_t length) const {
  const std::size_t size = bytes().size();
  return offset < size && length <= size - offset && offset % kPiece + length <= kPiece;
}

std::optional<std::uintptr_t> HostPool::pin(const md::Allocation& user, std::size_t offset) {
  auto pins = std::ranges::find_if(pins_, [&](const Pins& known) {
    return known.runtime == user.runtime && known.context == user.context;
  });
  if (pins == pins_.end()) {
    pins = pins_.insert(pins, Pins{user.runtime, user.context, {}});
    pins->pieces.resize((bytes().size() + kPiece - 1) / kPiece);
  }

  const std::size_t start = offset - offset % kPiece;
  auto& piece = pins->pieces[offset / kPiece];
  if (!piece) {
    auto pinned = user.runtime->pin(user, at(start), std::min(kPiece, bytes().size() - start));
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
