#include "md/cuda/resources.h"

#include <algorithm>

#include "base/background.h"
#include "base/log.h"

namespace skua::md::cuda {
namespace {

constexpr std::size_t kPreparedStreams = 4;  // they share 2 MiB of GPU memory

}  // namespace

Resources::~Resources() {
  if (!context.alive(driver)) return;
  const ContextScope scope(driver, context.handle);
  for (const PooledStream& stream : streams_) driver.cuStreamDestroy(stream.handle);
  for (const std::span<std::byte> pinned : idle_pinned_) driver.cuMemFreeHost(pinned.data());
}

void Resources::prepare() {
  gate.prepare();
  const std::lock_guard lock(mutex_);
  while (streams_.size() < kPreparedStreams) {
    const auto stream = create_stream();
    if (!stream) return;
    streams_.push_back({*stream});
  }
}

Result<CUstream> Resources::create_stream() const {
  int lowest = 0;
  int highest = 0;
  CUstream stream = nullptr;
  SKUA_TRY(SKUA_DRIVER_CALL(driver, cuCtxGetStreamPriorityRange, &lowest, &highest));
  SKUA_TRY(SKUA_DRIVER_CALL(driver, cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, highest));
  return stream;
}

std::pair<CUstream, bool> Resources::take_stream() {
  std::unique_lock lock(mutex_);
  const auto least_used = [this] {
    return std::ranges::min_element(
        streams_, {}, [](const PooledStream& stream) { return std::pair(stream.failed, stream.users); });
  };
  auto stream = least_used();
  if (stream == streams_.end() || stream->users != 0) {
    lock.unlock();
    const auto made = create_stream();
    if (!made && log::first_time("share a CUDA stream")) {
      log::diag("{}; copies share a stream, and may wait for its work. Fix: leave 8 MiB of GPU memory free",
                made.error().message);
    }
    lock.lock();
    if (made) streams_.push_back({*made});
    stream = made ? streams_.end() - 1 : least_used();
    if (stream == streams_.end() || stream->failed) return {CU_STREAM_LEGACY, false};
  }
  return {stream->handle, ++stream->users == 1};
}

void Resources::put_back(CUstream stream, bool failed) {
  const std::lock_guard lock(mutex_);
  const auto pooled = std::ranges::find(streams_, stream, &PooledStream::handle);
  if (pooled == streams_.end()) return;
  pooled->failed |= failed;
  if (--pooled->users != 0 || !pooled->failed) return;
  driver.cuStreamDestroy(stream);
  streams_.erase(pooled);
}

Result<std::span<std::byte>> Resources::take_pinned(std::size_t size) {
  {
    const std::lock_guard lock(mutex_);
    const auto idle = std::ranges::find(idle_pinned_, size, &std::span<std::byte>::size);
    if (idle != idle_pinned_.end()) {
      const std::span<std::byte> pinned = *idle;
      idle_pinned_.erase(idle);
      return pinned;
    }
  }
  void* pinned = nullptr;
  SKUA_TRY(SKUA_DRIVER_CALL(driver, cuMemHostAlloc, &pinned, size, CU_MEMHOSTALLOC_DEVICEMAP));
  return std::span(static_cast<std::byte*>(pinned), size);
}

void Resources::put_back(std::span<std::byte> pinned) {
  const std::lock_guard lock(mutex_);
  idle_pinned_.push_back(pinned);
}

void Resources::request_kernel() {
  if (!load_pending_.load(std::memory_order_relaxed) || !load_pending_.exchange(false)) return;
  background::run([self = shared_from_this()] {
    if (!self->context.alive(self->driver)) return;
    const ContextScope scope(self->driver, self->context.handle);
    const Result<> loaded = scope ? self->kernel.load(self->gate) : scope.error();
    if (!loaded && log::first_time("load the copy kernel")) {
      log::diag(
          "the copy kernel did not load, so batches take a driver call for each copy: {}. Fix: it needs a "
          "Turing or later GPU, the driver's PTX compiler and 4 MiB of GPU memory",
          loaded.error().message);
    }
  });
}

}  // namespace skua::md::cuda
