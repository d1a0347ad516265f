#include "md/cuda/kernel.h"

#include <algorithm>

namespace skua::md::cuda {
namespace {

using kernel::kTileBytes;
using kernel::Piece;

constexpr std::size_t kMostInline = kernel::kInlinePieces.back();
constexpr std::size_t kMostBlocks = 32768;  // beyond this many, blocks get more tiles each

// Each piece in the table costs a read across the bus, and blocks that share one read it in turn.
constexpr std::size_t kLeastTablePieceBytes = 4 * kTileBytes;

std::size_t divide_up(std::size_t number, std::size_t divisor) { return (number + divisor - 1) / divisor; }

// Cuts the copies into pieces of `longest` bytes at most, and counts those. Empty if there are over `room`.
std::optional<std::size_t> cut(std::span<const Copy> batch, Direction direction, std::size_t longest,
                               std::span<Piece> room) {
  std::size_t count = 0;
  for (const Copy& copy : batch) {
    const auto [to, from] = ends_of(copy, direction);
    for (std::size_t at = 0; at < copy.length; at += longest) {
      if (count == room.size()) return std::nullopt;
      room[count++] = {to + at, from + at, std::min(longest, copy.length - at)};
    }
  }
  return count;
}

}  // namespace

CopyKernel::~CopyKernel() {
  if (module_ == nullptr || !context_.alive(driver_)) return;
  const ContextScope scope(driver_, context_.handle);
  driver_.cuModuleUnload(module_);
}

// The linker compiles the text before the gate, so that little time passes between the gate and the load.
Result<> CopyKernel::load(IdleGate& gate) {
  CUlinkState link = nullptr;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuLinkCreate, 0, nullptr, nullptr, &link));
  std::string text = kernel::source();
  void* image = nullptr;
  std::size_t size = 0;
  Result<> loaded = SKUA_DRIVER_CALL(driver_, cuLinkAddData, link, CU_JIT_INPUT_PTX, text.data(),
                                     text.size() + 1, "skua_copy", 0, nullptr, nullptr);
  if (loaded) loaded = SKUA_DRIVER_CALL(driver_, cuLinkComplete, link, &image, &size);
  if (loaded) loaded = install(image, gate);
  driver_.cuLinkDestroy(link);
  loaded_.store(bool(loaded), std::memory_order_release);
  return loaded;
}

// With lazy loading, it is cuModuleGetFunction that puts the code on the GPU, behind all queued work.
Result<> CopyKernel::install(const void* image, IdleGate& gate) {
  gate.wait();
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuModuleLoadData, &module_, image));
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    gate.wait();
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuModuleGetFunction, &entries_[index], module_,
                              kernel::entry_name(kernel::kInlinePieces[index]).c_str()));
  }
  return {};
}

std::optional<std::uint32_t> CopyKernel::take_counter() {
  const std::lock_guard lock(mutex_);
  if (free_counters_.empty())
    return next_counter_ < kernel::kCounters ? std::optional(next_counter_++) : std::nullopt;
  const std::uint32_t counter = free_counters_.back();
  free_counters_.pop_back();
  return counter;
}

void CopyKernel::put_back(std::uint32_t counter) {
  const std::lock_guard lock(mutex_);
  free_counters_.push_back(counter);
}

Result<> CopyKernel::launch(const Launch& launch, std::span<const Copy> batch, Direction direction) const {
  std::size_t total = 0;
  for (const Copy& copy : batch) total += copy.length;
  kernel::Parameter parameter;  // the pieces are not cleared: that would cost more than writing them
  parameter.header = {reinterpret_cast<std::uintptr_t>(launch.status), 0, launch.counter, launch.cancellable};

  // Every piece gets as many blocks as the mean copy needs, and longer copies are cut to that. So there are
  // at most twice as many pieces as copies.
  const std::size_t block_bytes = divide_up(total, kMostBlocks * kTileBytes) * kTileBytes;
  std::size_t parts = divide_up(divide_up(total, batch.size()), block_bytes);
  auto pieces = batch.size() <= kMostInline ? cut(batch, direction, parts * block_bytes, parameter.pieces)
                                            : std::nullopt;
  if (!pieces) {
    const std::size_t longest =
        std::max(kLeastTablePieceBytes, divide_up(total, kMaxBatch * kTileBytes) * kTileBytes);
    pieces = cut(batch, direction, longest, {reinterpret_cast<Piece*>(launch.table), 2 * kMaxBatch});
    parameter.header.table = reinterpret_cast<std::uintptr_t>(launch.table);
    parts = 1;
  }
  const bool small = parameter.header.table != 0 || *pieces <= kernel::kInlinePieces.front();
  void* arguments[] = {&parameter};
  return SKUA_DRIVER_CALL(driver_, cuLaunchKernel, small ? entries_.front() : entries_.back(), *pieces, parts,
                          1, kernel::kThreads, 1, 1, 0, launch.stream, arguments, nullptr);
}

}  // namespace skua::md::cuda
