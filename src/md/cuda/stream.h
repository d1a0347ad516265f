#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <span>

#include "md/cuda/arrival_watch.h"
#include "md/cuda/driver.h"
#include "md/gpu/runtime.h"

namespace skua::md::cuda {

// `width` is 4 or 8. The write is fenced against all that came before it in its stream.
CUstreamBatchMemOpParams stream_write(CUdeviceptr address, std::uint64_t value, std::size_t width);

// The stream of one copy queue, and how far its batches have come. A batch ends in a flag or an event: the
// flag is seen 1 us sooner, and the event holds up the next batch 2 us less. Only the destructor and poll()
// may be called in any context.
class Stream {
 public:
  Stream(const Driver& driver, Context context) : driver_(driver), context_(context) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  // Each batch gets `scratch_bytes`.
  Result<> open(std::size_t scratch_bytes);

  // Stream writes are missing from old drivers and some virtual GPUs, and only a trial tells.
  bool try_stream_write() const;

  CUstream handle() const { return stream_; }
  std::size_t in_flight() const { return submitted_ - finished_; }
  std::uint64_t finished() const { return finished_; }

  // Pinned memory that is the next batch's own until it has finished.
  std::byte* scratch() const { return pinned_ + kFlagSpace + slot_of(submitted_) * scratch_bytes_; }

  // Issues the batch's stream writes, whose last element is left free for the flag.
  Result<> end_with_flag(std::span<CUstreamBatchMemOpParams> writes);
  Result<> end_with_event();

  // A batch of one short copy to the host, on an idle stream, that needs neither: see ArrivalWatch.
  Result<> start_watched(const Copy& copy);

  // Before the next batch: an unfinished watched copy gets its event after all.
  Result<> stop_watching();

  Result<> poll();
  void wait() const { driver_.cuStreamSynchronize(stream_); }

 private:
  static constexpr std::size_t kFlagStride = 64;
  static constexpr std::size_t kFlagSpace = CopyQueue::kMaxInFlight * kFlagStride;

  struct Slot {
    CUevent event = nullptr;  // made when it is first needed
    bool ends_in_event = false;
  };

  static std::size_t slot_of(std::uint64_t batch) { return batch % CopyQueue::kMaxInFlight; }
  std::uint32_t* flag_of(std::uint64_t batch) const {
    return reinterpret_cast<std::uint32_t*>(pinned_ + slot_of(batch) * kFlagStride);
  }
  Result<> record_event(Slot& slot);
  Result<> poll_watched();
  Result<> check_for_failure();
  Result<bool> is_idle() const;

  const Driver& driver_;
  Context context_;
  CUstream stream_ = nullptr;
  std::array<Slot, CopyQueue::kMaxInFlight> slots_{};
  std::byte* pinned_ = nullptr;  // the flags, then the scratch space
  std::size_t scratch_bytes_ = 0;
  std::uint64_t submitted_ = 0;
  std::uint64_t finished_ = 0;
  std::optional<ArrivalWatch> watch_;
  unsigned idle_polls_ = 0;
  std::chrono::steady_clock::time_point next_query_;
};

}  // namespace skua::md::cuda
