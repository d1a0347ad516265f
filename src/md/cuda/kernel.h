#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "md/cuda/driver.h"
#include "md/cuda/idle_gate.h"
#include "md/cuda/kernel_source.h"

namespace skua::md::cuda {

// The kernel that moves a whole batch, in one context. Unlike the driver's copies it checks no address: a bad
// one ends the context. Call load() and launch() with the context current.
class CopyKernel {
 public:
  static constexpr std::size_t kMaxBatch = 1024;
  static constexpr std::size_t kTableBytes = 2 * kMaxBatch * sizeof(kernel::Piece);

  struct Launch {
    CUstream stream;
    std::uint32_t counter;
    kernel::Status* status;  // pinned, like the table, and the launch's own until it has an outcome
    std::byte* table;        // of kTableBytes; a batch that fits the parameter needs none
    bool cancellable;
  };

  CopyKernel(const Driver& driver, Context context) : driver_(driver), context_(context) {}
  CopyKernel(const CopyKernel&) = delete;
  CopyKernel& operator=(const CopyKernel&) = delete;
  ~CopyKernel();

  // Takes some 50 ms, and waits for the application's kernels.
  Result<> load(IdleGate& gate);
  bool loaded() const { return loaded_.load(std::memory_order_acquire); }

  // Each stream that launches needs a counter of its own.
  std::optional<std::uint32_t> take_counter();
  void put_back(std::uint32_t counter);

  Result<> launch(const Launch& launch, std::span<const Copy> batch, Direction direction) const;

 private:
  Result<> install(const void* image, IdleGate& gate);

  const Driver& driver_;
  Context context_;
  CUmodule module_ = nullptr;
  std::array<CUfunction, kernel::kInlinePieces.size()> entries_{};
  std::atomic<bool> loaded_ = false;
  std::mutex mutex_;
  std::vector<std::uint32_t> free_counters_;
  std::uint32_t next_counter_ = 0;
};

}  // namespace skua::md::cuda
