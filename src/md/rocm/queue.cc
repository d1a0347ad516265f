#include "md/rocm/queue.h"

#include <sched.h>

#include <array>
#include <deque>
#include <optional>
#include <vector>

namespace skua::md::rocm {
namespace {

// ROCr makes a copy within a GPU a kernel from this size on. Its queue for them has 64 slots, and while those
// wait behind the application's kernels the next call would spin. So a Queue holds further ones back.
constexpr std::size_t kKernelCopyBytes = std::size_t{1} << 20;
constexpr std::size_t kMaxKernelCopies = 8;

// Each copy has a signal of its own. Without PCIe atomics the engine does not decrement a signal, but stores
// one less than it held at submission, so copies that shared one would finish early or never.
class Queue final : public CopyQueue {
 public:
  Queue(const Driver& driver, hsa_agent_t gpu, hsa_agent_t other, Direction direction)
      : driver_(driver), gpu_(gpu), other_(other), direction_(direction) {}
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  ~Queue() override {
    if (driver_.process.inherited()) return;
    while (!held_.empty() && finished()) sched_yield();
    for (Batch& batch : batches_) drain(batch);
    for (const hsa_signal_t signal : idle_) driver_.hsa_signal_destroy(signal);
  }

  Result<> submit(std::span<const Copy> copies) override {
    if (broken_) return *broken_;
    if (copies.size() > kMaxBatch || submitted_ - finished_ == kMaxInFlight) {
      return fail(UCS_ERR_EXCEEDS_LIMIT, "too many copies for one queue");
    }
    Batch& batch = batches_[submitted_ % kMaxInFlight];
    batch.reserve(copies.size());
    for (const Copy& copy : copies) {
      if (is_kernel(copy) && (kernel_copies_ == kMaxKernelCopies || !held_.empty())) {
        held_.push_back({copy, submitted_});
      } else if (auto started = start(copy, batch); !started) {
        std::erase_if(held_, [&](const Held& held) { return held.batch == submitted_; });
        drain(batch);
        return started;
      }
    }
    ++submitted_;
    return {};
  }

  Result<std::uint64_t> finished() override {
    if (broken_) return *broken_;
    for (; finished_ < submitted_; ++finished_) {
      for (Batch& batch = batches_[finished_ % kMaxInFlight]; !batch.empty();) {
        const hsa_signal_value_t value = driver_.hsa_signal_load_scacquire(batch.back().signal);
        if (value > 0) return finished_;
        if (value < 0) {
          return break_down(fail(UCS_ERR_IO_ERROR,
                                 "a copy (hsa_amd_memory_async_copy) failed: its signal reads {}", value));
        }
        retire_last(batch);
        if (const auto started = start_held(); !started) return break_down(started.error());
      }
    }
    return finished_;
  }

 private:
  struct Running {
    hsa_signal_t signal;
    bool is_kernel;
  };
  using Batch = std::vector<Running>;  // the copies that are not known to have ended

  struct Held {
    Copy copy;
    std::uint64_t batch;
  };

  bool is_kernel(const Copy& copy) const {
    return gpu_.handle == other_.handle && copy.length >= kKernelCopyBytes;
  }

  Result<> start_held() {
    for (; !held_.empty() && kernel_copies_ < kMaxKernelCopies; held_.pop_front())
      SKUA_TRY(start(held_.front().copy, batches_[held_.front().batch % kMaxInFlight]));
    return {};
  }

  Result<> start(const Copy& copy, Batch& batch) {
    if (idle_.empty()) {
      idle_.reserve(signal_count_ + 1);
      hsa_signal_t signal{};
      // With a GPU as its only consumer, a signal raises no interrupt and takes none of the kernel's events.
      SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_signal_create, 1, 1, &gpu_, &signal));
      idle_.push_back(signal);
      ++signal_count_;
    }
    const hsa_signal_t signal = idle_.back();
    driver_.hsa_signal_store_screlease(signal, 1);
    auto* on_gpu = reinterpret_cast<void*>(copy.device);
    auto* on_other = reinterpret_cast<void*>(copy.host_on_gpu);
    const bool inward = direction_ == Direction::to_device;
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_memory_async_copy, inward ? on_gpu : on_other,
                              inward ? gpu_ : other_, inward ? on_other : on_gpu, inward ? other_ : gpu_,
                              copy.length, 0, nullptr, signal));
    idle_.pop_back();
    batch.push_back({signal, is_kernel(copy)});
    kernel_copies_ += is_kernel(copy) ? 1 : 0;
    return {};
  }

  void retire_last(Batch& batch) {
    idle_.push_back(batch.back().signal);
    kernel_copies_ -= batch.back().is_kernel ? 1 : 0;
    batch.pop_back();
  }

  void drain(Batch& batch) {
    for (; !batch.empty(); retire_last(batch)) {
      while (driver_.hsa_signal_load_scacquire(batch.back().signal) > 0) sched_yield();
    }
  }

  Error break_down(Error cause) {
    for (Batch& batch : batches_) drain(batch);
    held_.clear();
    broken_ = std::move(cause);
    return *broken_;
  }

  const Driver& driver_;
  hsa_agent_t gpu_;
  hsa_agent_t other_;
  Direction direction_;
  std::array<Batch, kMaxInFlight> batches_;
  std::vector<hsa_signal_t> idle_;  // has room for all signals
  std::size_t signal_count_ = 0;
  std::deque<Held> held_;
  std::size_t kernel_copies_ = 0;
  std::uint64_t submitted_ = 0;
  std::uint64_t finished_ = 0;
  std::optional<Error> broken_;
};

}  // namespace

std::unique_ptr<CopyQueue> create_queue(const Driver& driver, hsa_agent_t gpu, hsa_agent_t other,
                                        Direction direction) {
  return std::make_unique<Queue>(driver, gpu, other, direction);
}

}  // namespace skua::md::rocm
