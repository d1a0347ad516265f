#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <span>

#include "md/cuda/driver.h"
#include "md/runtime.h"

namespace skua::md::cuda {

// `width` is 4 or 8. The write is fenced against all that came before it in its stream.
CUstreamBatchMemOpParams stream_write(CUdeviceptr address, std::uint64_t value, std::size_t width);

// The streams of one copy queue, and how far its batches have come. Batches that are in flight together take
// turns on the streams, so that marking the end of one does not hold up the next. Only the destructor and
// poll() make the context current themselves.
class Streams {
 public:
  static constexpr std::size_t kMaxStreams = 4;

  Streams(const Driver& driver, Context context) : driver_(driver), context_(context) {}
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  ~Streams();

  // Without `flags`, or without stream writes, batches end in events. Each batch gets `scratch_bytes`.
  Result<> open(std::size_t count, bool flags, std::size_t scratch_bytes);
  bool has_stream_writes() const { return flags_; }

  std::size_t in_flight() const { return submitted_ - finished_; }
  std::uint64_t finished() const { return finished_; }

  // The next batch's stream, and pinned memory that is its own until it has finished.
  CUstream begin_batch();
  std::byte* scratch() const { return pinned_ + kFlagSpace + slot_of(submitted_) * scratch_bytes_; }

  // Issues the batch's stream writes, whose last element is left free for the flag.
  Result<> end_batch(std::span<CUstreamBatchMemOpParams> writes);

  Result<> poll();
  void wait_for_all() const;

 private:
  static constexpr std::size_t kFlagStride = 64;
  static constexpr std::size_t kFlagSpace = CopyQueue::kMaxInFlight * kFlagStride;

  static std::size_t slot_of(std::uint64_t batch) { return batch % CopyQueue::kMaxInFlight; }
  std::uint32_t* flag_of(std::uint64_t batch) const {
    return reinterpret_cast<std::uint32_t*>(pinned_ + slot_of(batch) * kFlagStride);
  }
  Result<> poll_flags();
  Result<> poll_events();
  bool time_to_ask_driver();

  const Driver& driver_;
  Context context_;
  std::array<CUstream, kMaxStreams> streams_{};
  std::size_t stream_count_ = 0;
  std::size_t turn_ = 0;
  std::array<CUstream, CopyQueue::kMaxInFlight> stream_of_{};
  std::array<CUevent, CopyQueue::kMaxInFlight> events_{};
  bool flags_ = false;
  std::byte* pinned_ = nullptr;  // the flags, then the scratch space
  std::size_t scratch_bytes_ = 0;
  std::uint64_t submitted_ = 0;
  std::uint64_t finished_ = 0;
  unsigned idle_polls_ = 0;
  std::chrono::steady_clock::time_point next_query_;
};

}  // namespace skua::md::cuda
