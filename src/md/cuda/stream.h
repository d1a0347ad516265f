#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <span>

#include "md/cuda/arrival_watch.h"
#include "md/cuda/driver.h"
#include "md/cuda/resources.h"
#include "md/gpu/runtime.h"

namespace skua::md::cuda {

// `width` is 4 or 8. The write is fenced against all that came before it in its stream.
CUstreamBatchMemOpParams stream_write(CUdeviceptr address, std::uint64_t value, std::size_t width);

// The stream of one copy queue, and how far its batches have come. A batch ends in a flag or an event: the
// flag is seen 1 us sooner, and the event holds up the next batch 2 us less. A kernel writes its own flag.
// Only the destructor, poll() and wait_if_alive() may be called in any context.
class Stream {
 public:
  explicit Stream(std::shared_ptr<Resources> resources)
      : resources_(std::move(resources)), driver_(resources_->driver), context_(resources_->context) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  // Each batch gets `scratch_bytes`.
  Result<> open(std::size_t scratch_bytes);

  // Stream writes are missing from old drivers and some virtual GPUs, and only a trial tells.
  bool try_stream_write() const;

  CUstream handle() const { return stream_; }
  bool is_exclusive() const { return exclusive_; }
  std::size_t in_flight() const { return submitted_ - finished_; }
  std::uint64_t finished() const { return finished_; }

  // Pinned memory that is the next batch's own until it has finished.
  std::byte* scratch() const { return &pinned_[kFlagSpace + slot_of(submitted_) * scratch_bytes_]; }
  kernel::Status* status() const { return status_of(submitted_); }

  // A whole batch, once the kernel is loaded. A large one needs CopyKernel::kTableBytes of scratch. False if
  // it did not start, and the cause is then logged once.
  bool start_kernel(std::span<const Copy> batch, Direction direction, bool cancellable);

  // Plain copies, as a part of the next batch.
  Result<> start_copies(std::span<const Copy> copies, Direction direction, bool batch_call) const;

  // Issues the batch's stream writes, whose last element is left free for the flag.
  Result<> end_with_flag(std::span<CUstreamBatchMemOpParams> writes);
  Result<> end_with_event();

  // A batch of one short copy to the host, on an idle stream, that needs neither: see ArrivalWatch.
  Result<> start_watched(const Copy& copy);

  // Before the next batch: an unfinished watched copy gets its event after all.
  Result<> stop_watching();

  Result<> poll();
  void wait() const { driver_.cuStreamSynchronize(stream_); }
  void wait_if_alive() const;

 private:
  static constexpr std::size_t kFlagSpace = CopyQueue::kMaxInFlight * sizeof(kernel::Status);

  struct Slot {
    CUevent event = nullptr;  // made when it is first needed
    bool ends_in_event = false;
  };

  static std::size_t slot_of(std::uint64_t batch) { return batch % CopyQueue::kMaxInFlight; }
  kernel::Status* status_of(std::uint64_t batch) const {
    return reinterpret_cast<kernel::Status*>(pinned_.data()) + slot_of(batch);
  }
  Result<> record_event(Slot& slot);
  Result<> poll_watched();
  Result<> check_for_failure();
  Result<bool> is_idle() const;

  std::shared_ptr<Resources> resources_;
  const Driver& driver_;
  Context context_;
  CUstream stream_ = nullptr;
  bool exclusive_ = false;  // no other queue had the stream when this one got it
  std::optional<std::uint32_t> counter_;
  std::array<Slot, CopyQueue::kMaxInFlight> slots_{};
  std::span<std::byte> pinned_;  // the flags, then the scratch space
  std::size_t scratch_bytes_ = 0;
  std::uint64_t submitted_ = 0;
  std::uint64_t finished_ = 0;
  std::optional<ArrivalWatch> watch_;
  unsigned idle_polls_ = 0;
  std::chrono::steady_clock::time_point next_query_;
};

}  // namespace skua::md::cuda
