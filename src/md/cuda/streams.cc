#include "md/cuda/streams.h"

#include <algorithm>
#include <atomic>

#include "base/log.h"

namespace skua::md::cuda {
namespace {

// A failed copy never writes its flag, so a flag that stands still makes us ask the driver.
constexpr unsigned kPollsPerClockRead = 16;
constexpr auto kQueryInterval = std::chrono::microseconds(200);

CUresult unless_busy(CUresult state) { return state == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : state; }

}  // namespace

CUstreamBatchMemOpParams stream_write(CUdeviceptr address, std::uint64_t value, std::size_t width) {
  CUstreamBatchMemOpParams write{};
  write.writeValue.operation = width == 8 ? CU_STREAM_MEM_OP_WRITE_VALUE_64 : CU_STREAM_MEM_OP_WRITE_VALUE_32;
  write.writeValue.address = address;
  write.writeValue.value64 = value;
  return write;
}

Streams::~Streams() {
  if (!context_.alive(driver_)) return;
  const ContextScope scope(driver_, context_.handle);
  wait_for_all();
  for (CUstream stream : std::span(streams_).first(stream_count_)) driver_.cuStreamDestroy(stream);
  for (CUevent event : events_) {
    if (event != nullptr) driver_.cuEventDestroy(event);
  }
  if (pinned_ != nullptr) driver_.cuMemFreeHost(pinned_);
}

Result<> Streams::open(std::size_t count, bool flags, std::size_t scratch_bytes) {
  int lowest = 0;
  int highest = 0;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuCtxGetStreamPriorityRange, &lowest, &highest));
  for (; stream_count_ < std::clamp<std::size_t>(count, 1, kMaxStreams); ++stream_count_) {
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuStreamCreateWithPriority, &streams_[stream_count_],
                              CU_STREAM_NON_BLOCKING, highest));
  }
  void* pinned = nullptr;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuMemHostAlloc, &pinned,
                            kFlagSpace + CopyQueue::kMaxInFlight * scratch_bytes, CU_MEMHOSTALLOC_DEVICEMAP));
  pinned_ = static_cast<std::byte*>(pinned);
  scratch_bytes_ = scratch_bytes;

  // Stream writes are missing from old drivers and some virtual GPUs, and only a trial tells.
  auto trial = stream_write(reinterpret_cast<CUdeviceptr>(flag_of(0) + 2), 0, 8);
  flags_ = flags && driver_.cuStreamBatchMemOp != nullptr &&
           driver_.cuStreamBatchMemOp(streams_[0], 1, &trial, 0) == CUDA_SUCCESS;
  if (flags_) return {};
  log::debug("cuda: copies complete by events, not by stream writes");
  for (CUevent& event : events_) {
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
  }
  return {};
}

CUstream Streams::begin_batch() {
  turn_ = in_flight() == 0 ? 0 : (turn_ + 1) % stream_count_;
  return stream_of_[slot_of(submitted_)] = streams_[turn_];
}

Result<> Streams::end_batch(std::span<CUstreamBatchMemOpParams> writes) {
  CUstream stream = streams_[turn_];
  if (flags_) {
    std::atomic_ref(*flag_of(submitted_)).store(0, std::memory_order_release);
    writes.back() = stream_write(reinterpret_cast<CUdeviceptr>(flag_of(submitted_)), 1, 4);
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuStreamBatchMemOp, stream, writes.size(), writes.data(), 0));
  } else {
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuEventRecord, events_[slot_of(submitted_)], stream));
  }
  ++submitted_;
  return {};
}

Result<> Streams::poll() {
  if (in_flight() == 0) return {};
  return flags_ ? poll_flags() : poll_events();
}

Result<> Streams::poll_flags() {
  while (std::atomic_ref(*flag_of(finished_)).load(std::memory_order_acquire) != 0) {
    idle_polls_ = 0;
    if (++finished_ == submitted_) return {};
  }
  if (!time_to_ask_driver()) return {};
  if (!context_.alive(driver_)) return fail(UCS_ERR_IO_ERROR, "the CUDA context went away during a copy");
  const ContextScope scope(driver_, context_.handle);
  SKUA_TRY(scope);
  return driver_.check("a copy (cuStreamQuery)",
                       unless_busy(driver_.cuStreamQuery(stream_of_[slot_of(finished_)])));
}

bool Streams::time_to_ask_driver() {
  if (++idle_polls_ % kPollsPerClockRead != 0) return false;
  const auto now = std::chrono::steady_clock::now();
  const bool first_look = idle_polls_ == kPollsPerClockRead;
  if (!first_look && now < next_query_) return false;
  next_query_ = now + kQueryInterval;
  return !first_look;
}

Result<> Streams::poll_events() {
  const ContextScope scope(driver_, context_.handle);
  SKUA_TRY(scope);
  for (; finished_ < submitted_; ++finished_) {
    const CUresult state = driver_.cuEventQuery(events_[slot_of(finished_)]);
    if (state != CUDA_SUCCESS) return driver_.check("a copy (cuEventQuery)", unless_busy(state));
  }
  return {};
}

void Streams::wait_for_all() const {
  for (CUstream stream : std::span(streams_).first(stream_count_)) driver_.cuStreamSynchronize(stream);
}

}  // namespace skua::md::cuda
