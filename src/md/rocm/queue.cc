#include "md/rocm/queue.h"

#include <sched.h>

#include <array>
#include <optional>
#include <vector>

namespace skua::md::rocm {
namespace {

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
      if (auto started = start(copy, batch); !started) {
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
      for (Batch& batch = batches_[finished_ % kMaxInFlight]; !batch.empty(); retire_last(batch)) {
        const hsa_signal_value_t value = driver_.hsa_signal_load_scacquire(batch.back());
        if (value > 0) return finished_;
        if (value < 0) return break_down(value);
      }
    }
    return finished_;
  }

 private:
  using Batch = std::vector<hsa_signal_t>;  // of the copies that are not known to have ended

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
    batch.push_back(signal);
    return {};
  }

  void retire_last(Batch& batch) {
    idle_.push_back(batch.back());
    batch.pop_back();
  }

  void drain(Batch& batch) {
    for (; !batch.empty(); retire_last(batch)) {
      while (driver_.hsa_signal_load_scacquire(batch.back()) > 0) sched_yield();
    }
  }

  Error break_down(hsa_signal_value_t value) {
    for (Batch& batch : batches_) drain(batch);
    broken_ = fail(UCS_ERR_IO_ERROR, "a copy (hsa_amd_memory_async_copy) failed: its signal reads {}", value);
    return *broken_;
  }

  const Driver& driver_;
  hsa_agent_t gpu_;
  hsa_agent_t other_;
  Direction direction_;
  std::array<Batch, kMaxInFlight> batches_;
  std::vector<hsa_signal_t> idle_;  // has room for all signals
  std::size_t signal_count_ = 0;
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
