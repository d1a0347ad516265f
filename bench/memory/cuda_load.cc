#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <exception>
#include <mutex>
#include <thread>

#include "memory/compute_load.h"
#include "memory/cuda_driver.h"

namespace skua::bench {
namespace {

using Clock = std::chrono::steady_clock;

// The driver compiles this. The trap is never taken, and keeps the loop from being optimised away.
constexpr const char* kKernel = R"(
.version 6.3
.target sm_75
.address_size 64
.visible .entry churn(.param .u32 rounds) {
  .reg .pred p;
  .reg .u32 n;
  .reg .f32 x;
  ld.param.u32 n, [rounds];
  cvt.rn.f32.u32 x, n;
again:
  fma.rn.f32 x, x, x, x;
  sub.u32 n, n, 1;
  setp.ne.u32 p, n, 0;
  @p bra again;
  setp.eq.f32 p, x, 0f3F000000;
  @p trap;
  ret;
}
.visible .entry occupy(.param .u32 nanoseconds) {
  .reg .pred p;
  .reg .u32 n;
  .reg .u64 end, now;
  ld.param.u32 n, [nanoseconds];
  mov.u64 now, %globaltimer;
  mad.wide.u32 end, n, 1, now;
wait:
  mov.u64 now, %globaltimer;
  setp.lt.u64 p, now, end;
  @p bra wait;
  ret;
})";
constexpr unsigned kThreadsInBlock = 256;
constexpr double kKernelSeconds = 1e-3;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

class CudaLoad : public ComputeLoad {
 public:
  CudaLoad(int device, Kernels kernels) : device_(device) {
    select_device(Memory::cuda, device);
    CUdevice handle = 0;
    int processors = 0;
    int threads = 0;
    CALL(cuDeviceGet, &handle, device);
    CALL(cuModuleLoadData, &module_, kKernel);
    CALL(cuModuleGetFunction, &kernel_, module_, kernels == Kernels::arithmetic ? "churn" : "occupy");
    CALL(cuDeviceGetAttribute, &processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle);
    CALL(cuDeviceGetAttribute, &threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, handle);
    blocks_ = processors * (threads / kThreadsInBlock);
    CALL(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
    for (CUevent& event : events_)
      CALL(cuEventCreate, &event, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);

    time_kernels(1);
    const bool timed = kernels == Kernels::occupying;
    rounds_ = timed ? 1e9 * kKernelSeconds : 1 + rounds_ * kKernelSeconds / time_kernels(8);
    seconds_alone_ = time_kernels(timed ? 5 : 50);
    CudaLoad::resume();
  }

  ~CudaLoad() override {
    CudaLoad::pause();
    for (CUevent event : events_) DRIVER(cuEventDestroy)(event);
    DRIVER(cuStreamDestroy)(stream_);
    DRIVER(cuModuleUnload)(module_);
  }

  void pause() override {
    stop_ = true;
    if (thread_.joinable()) thread_.join();
    DRIVER(cuStreamSynchronize)(stream_);
  }

  void resume() override {
    if (thread_.joinable()) return;
    stop_ = false;
    last_end_ = Clock::now();
    for (CUevent event : events_) launch(event);
    thread_ = std::thread(&CudaLoad::keep_busy, this);
  }

  // The time runs from one kernel's end to another's, since a sample may hold only a few.
  void restart_clock() override {
    const std::lock_guard lock(mutex_);
    finished_ = 0;
    start_ = last_end_;
  }

  double relative_speed() const override {
    if (failed_) std::rethrow_exception(failure_);
    const std::lock_guard lock(mutex_);
    const double overdue = std::max(0.0, seconds_since(last_end_) - seconds_alone_);
    const double seconds = std::chrono::duration<double>(last_end_ - start_).count() + overdue;
    return finished_ == 0 ? 0 : finished_ * seconds_alone_ / seconds;
  }

 private:
  void launch(CUevent done) {
    void* argument = &rounds_;
    CALL(cuLaunchKernel, kernel_, blocks_, 1, 1, kThreadsInBlock, 1, 1, 0, stream_, &argument, nullptr);
    CALL(cuEventRecord, done, stream_);
  }

  double time_kernels(int count) {
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < count; ++i) launch(events_.front());
    CALL(cuStreamSynchronize, stream_);
    return seconds_since(start) / count;
  }

  void count_kernel() {
    const std::lock_guard lock(mutex_);
    ++finished_;
    last_end_ = Clock::now();
  }

  void keep_busy() {
    // Leave the CPU that the benchmark is pinned to.
    cpu_set_t every_cpu;
    std::memset(&every_cpu, 0xff, sizeof every_cpu);
    sched_setaffinity(0, sizeof every_cpu, &every_cpu);
    try {
      select_device(Memory::cuda, device_);
      for (std::size_t oldest = 0; !stop_; oldest = (oldest + 1) % events_.size()) {
        CALL(cuEventSynchronize, events_[oldest]);
        count_kernel();
        launch(events_[oldest]);
      }
    } catch (const std::exception&) {
      failure_ = std::current_exception();
      failed_ = true;
    }
  }

  int device_;
  CUmodule module_ = nullptr;
  CUfunction kernel_ = nullptr;
  CUstream stream_ = nullptr;
  std::array<CUevent, 4> events_{};
  unsigned blocks_ = 0;
  unsigned rounds_ = 50000;
  double seconds_alone_ = 0;
  mutable std::mutex mutex_;  // for the next three
  Clock::time_point start_;
  Clock::time_point last_end_;
  std::uint64_t finished_ = 0;
  std::atomic<bool> stop_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<ComputeLoad> start_compute_load(int device, Kernels kernels) {
  return std::make_unique<CudaLoad>(device, kernels);
}

}  // namespace skua::bench
