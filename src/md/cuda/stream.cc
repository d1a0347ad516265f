#include "md/cuda/stream.h"

#include <algorithm>
#include <atomic>

#include "base/log.h"

namespace skua::md::cuda {
namespace {

// A failed copy never writes its flag, so a flag that stands still makes us ask the driver.
constexpr unsigned kPollsPerClockRead = 16;
constexpr auto kQueryInterval = std::chrono::microseconds(200);

// A watched copy lands within this. One that has not been seen by then probably holds the mark.
constexpr auto kWatchTime = std::chrono::microseconds(6);

CUresult unless_busy(CUresult state) { return state == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : state; }

}  // namespace

CUstreamBatchMemOpParams stream_write(CUdeviceptr address, std::uint64_t value, std::size_t width) {
  CUstreamBatchMemOpParams write{};
  write.writeValue.operation = width == 8 ? CU_STREAM_MEM_OP_WRITE_VALUE_64 : CU_STREAM_MEM_OP_WRITE_VALUE_32;
  write.writeValue.address = address;
  write.writeValue.value64 = value;
  return write;
}

Stream::~Stream() {
  if (stream_ == nullptr || !context_.alive(driver_)) return;
  const ContextScope scope(driver_, context_.handle);
  const bool failed = driver_.cuStreamSynchronize(stream_) != CUDA_SUCCESS;
  resources_->put_back(stream_, failed);
  for (const Slot& slot : slots_) {
    if (slot.event != nullptr) driver_.cuEventDestroy(slot.event);
  }
  if (!pinned_.empty()) resources_->put_back(pinned_);
  if (counter_ && !failed) resources_->kernel.put_back(*counter_);
}

Result<> Stream::open(std::size_t scratch_bytes) {
  const auto pinned = resources_->take_pinned(kFlagSpace + CopyQueue::kMaxInFlight * scratch_bytes);
  SKUA_TRY(pinned);
  pinned_ = *pinned;
  scratch_bytes_ = scratch_bytes;
  std::tie(stream_, exclusive_) = resources_->take_stream();
  return {};
}

void Stream::wait_if_alive() const {
  if (!context_.alive(driver_)) return;
  const ContextScope scope(driver_, context_.handle);
  wait();
}

bool Stream::try_stream_write() const {
  auto beside_flag = stream_write(reinterpret_cast<CUdeviceptr>(&pinned_[sizeof(kernel::Status) / 2]), 0, 8);
  return driver_.cuStreamBatchMemOp != nullptr &&
         driver_.cuStreamBatchMemOp(stream_, 1, &beside_flag, 0) == CUDA_SUCCESS;
}

bool Stream::start_kernel(std::span<const Copy> batch, Direction direction, bool cancellable) {
  CopyKernel& kernel = resources_->kernel;
  if (!counter_) counter_ = kernel.take_counter();
  if (!counter_) return false;
  status()->outcome = status()->started = status()->cancelled = 0;
  std::byte* table = scratch_bytes_ != 0 ? scratch() : nullptr;
  const Result<> launched =
      kernel.launch({stream_, *counter_, status(), table, cancellable}, batch, direction);
  if (launched) {
    slots_[slot_of(submitted_++)].ends_in_event = false;
  } else if (log::first_time("launch the copy kernel")) {
    log::diag("{}; the driver's copies take the copy kernel's place", launched.error().message);
  }
  return bool(launched);
}

Result<> Stream::start_copies(std::span<const Copy> copies, Direction direction, bool batch_call) const {
  while (batch_call && copies.size() > 1) {
    std::array<CUdeviceptr, CopyQueue::kMaxBatch> destinations;  // not cleared: that costs more than a copy
    std::array<CUdeviceptr, CopyQueue::kMaxBatch> sources;
    std::array<std::size_t, CopyQueue::kMaxBatch> lengths;
    const std::size_t count = std::min(copies.size(), lengths.size());
    for (std::size_t i = 0; i < count; ++i) {
      std::tie(destinations[i], sources[i]) = ends_of(copies[i], direction);
      lengths[i] = copies[i].length;
    }
    if (driver_.copy_batch(destinations.data(), sources.data(), lengths.data(), count, stream_) !=
        CUDA_SUCCESS)
      break;
    copies = copies.subspan(count);
  }
  for (const Copy& copy : copies) SKUA_TRY(driver_.start_copy(copy, direction, stream_));
  return {};
}

Result<> Stream::end_with_flag(std::span<CUstreamBatchMemOpParams> writes) {
  std::atomic_ref(status()->outcome).store(0, std::memory_order_release);
  writes.back() = stream_write(reinterpret_cast<CUdeviceptr>(&status()->outcome), kernel::kCopied, 4);
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuStreamBatchMemOp, stream_, writes.size(), writes.data(), 0));
  slots_[slot_of(submitted_++)].ends_in_event = false;
  return {};
}

Result<> Stream::end_with_event() {
  SKUA_TRY(record_event(slots_[slot_of(submitted_)]));
  ++submitted_;
  return {};
}

Result<> Stream::record_event(Slot& slot) {
  if (slot.event == nullptr)
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuEventCreate, &slot.event, CU_EVENT_DISABLE_TIMING));
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuEventRecord, slot.event, stream_));
  slot.ends_in_event = true;
  return {};
}

Result<> Stream::start_watched(const Copy& copy) {
  const ArrivalWatch watch({copy.host, copy.length});
  SKUA_TRY(driver_.start_copy(copy, Direction::to_host, stream_));
  watch_ = watch;
  next_query_ = std::chrono::steady_clock::now() + kWatchTime;
  ++submitted_;
  return {};
}

Result<> Stream::stop_watching() {
  if (!watch_) return {};
  SKUA_TRY(record_event(slots_[slot_of(finished_)]));
  watch_.reset();
  return {};
}

Result<> Stream::poll_watched() {
  if (!watch_->has_arrived()) {
    if (std::chrono::steady_clock::now() < next_query_) return {};
    const auto idle = is_idle();
    SKUA_TRY(idle);
    if (!*idle) return {};
  }
  watch_.reset();
  ++finished_;
  return {};
}

Result<> Stream::poll() {
  if (watch_) return poll_watched();
  for (; finished_ < submitted_; ++finished_, idle_polls_ = 0) {
    const Slot& slot = slots_[slot_of(finished_)];
    if (slot.ends_in_event) {
      const RelaxedCapture relaxed(driver_);
      const CUresult state = driver_.cuEventQuery(slot.event);
      if (state != CUDA_SUCCESS) return driver_.check("a copy (cuEventQuery)", unless_busy(state));
    } else if (std::atomic_ref(status_of(finished_)->outcome).load(std::memory_order_acquire) == 0) {
      return check_for_failure();
    }
  }
  return {};
}

Result<> Stream::check_for_failure() {
  if (++idle_polls_ % kPollsPerClockRead != 0) return {};
  const auto now = std::chrono::steady_clock::now();
  if (idle_polls_ == kPollsPerClockRead) next_query_ = now + kQueryInterval;
  if (now < next_query_) return {};
  next_query_ = now + kQueryInterval;
  SKUA_TRY(is_idle());
  return {};
}

Result<bool> Stream::is_idle() const {
  if (!context_.alive(driver_)) return fail(UCS_ERR_IO_ERROR, "the CUDA context went away during a copy");
  const ContextScope scope(driver_, context_.handle);
  SKUA_TRY(scope);
  const CUresult state = driver_.cuStreamQuery(stream_);
  SKUA_TRY(driver_.check("a copy (cuStreamQuery)", unless_busy(state)));
  return state == CUDA_SUCCESS;
}

}  // namespace skua::md::cuda
