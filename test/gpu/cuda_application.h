#pragma once

#include <atomic>
#include <future>
#include <stdexcept>

#include "md/cuda/driver.h"
#include "sim/control.h"

// What a CUDA application does around skua, for tests and experiments. Failures throw.
namespace skua::test {

#define SKUA_APPLICATION_CALLS(X) \
  X(cuCtxSetCurrent)              \
  X(cuDevicePrimaryCtxReset)      \
  X(cuCtxDestroy)                 \
  X(cuMemPoolCreate)              \
  X(cuMemAllocFromPoolAsync)      \
  X(cuCtxCreate)                  \
  X(cuCtxSynchronize)             \
  X(cuMemGetInfo)                 \
  X(cuStreamBeginCapture)         \
  X(cuStreamEndCapture)

class CudaApplication : public md::cuda::Driver {
 public:
  SKUA_APPLICATION_CALLS(SKUA_DECLARE_SYMBOL)

  CudaApplication() {
    if (const auto loaded = load(); !loaded) throw std::runtime_error(loaded.error().message);
    const Library library = *Library::open("libcuda.so.1");
    SKUA_APPLICATION_CALLS(SKUA_FIND_OPTIONAL_SYMBOL)
    require(cuInit(0));
  }

  void require(CUresult result) const {
    if (result != CUDA_SUCCESS) throw std::runtime_error(failure("a CUDA call", result).message);
  }

  CUcontext current() const {
    CUcontext context = nullptr;
    require(cuCtxGetCurrent(&context));
    return context;
  }

  CUresult create_context(CUcontext* context) const {
#if CUDA_VERSION >= 13000
    return cuCtxCreate(context, nullptr, 0, 0);
#else
    return cuCtxCreate(context, 0, 0);
#endif
  }

  bool runs_kernels() const { return sim::control() == nullptr; }
};

// Runs in the current context until the object goes or `seconds` have passed: by default on the whole GPU,
// from the default stream. The simulated driver only pretends.
class BusyKernel {
 public:
  BusyKernel(const CudaApplication& cuda, unsigned seconds, bool whole_gpu = true, CUstream stream = nullptr)
      : cuda_(cuda), stream_(stream) {
    if (!cuda.runs_kernels()) {
      sim::control()->run_kernel(true);
      timer_ = std::async(std::launch::async, [seconds, stopped = stopped_.get_future()] {
        stopped.wait_for(std::chrono::seconds(seconds));
        sim::control()->run_kernel(false);
      });
      return;
    }
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    cuda.require(cuda.cuModuleLoadData(&module, kSource));
    cuda.require(cuda.cuModuleGetFunction(&function, module, "spin"));
    cuda.require(cuda.cuMemHostAlloc(&stop_, sizeof(unsigned), CU_MEMHOSTALLOC_DEVICEMAP));
    stop().store(0);
    int processors = 0;
    cuda.require(cuda.cuDeviceGetAttribute(&processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
    std::uint64_t nanoseconds = seconds * std::uint64_t{1'000'000'000};
    void* arguments[] = {static_cast<void*>(&stop_), &nanoseconds};
    cuda.require(cuda.cuLaunchKernel(function, whole_gpu ? 2 * processors : 1, 1, 1, 1024, 1, 1, 0, stream,
                                     arguments, nullptr));
  }
  BusyKernel(const BusyKernel&) = delete;
  BusyKernel& operator=(const BusyKernel&) = delete;

  ~BusyKernel() {
    stopped_.set_value();
    if (timer_.valid()) return;
    stop().store(1);
    cuda_.cuStreamSynchronize(stream_);
    cuda_.cuMemFreeHost(stop_);
  }

  bool running() const {
    if (timer_.valid()) return timer_.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
    return cuda_.cuStreamQuery(stream_) == CUDA_ERROR_NOT_READY;
  }

 private:
  // One thread of each block looks at the flag once a millisecond, so as to leave PCIe to the copies.
  static constexpr const char* kSource = R"(
    .version 6.0
    .target sm_50
    .address_size 64
    .visible .entry spin(.param .u64 stop, .param .u64 nanoseconds) {
      .reg .u64 flag, end, now, look;
      .reg .u32 value;
      .reg .pred done;
      mov.u32 value, %tid.x;
      setp.ne.u32 done, value, 0;
      @done bra END;
      ld.param.u64 flag, [stop];
      ld.param.u64 end, [nanoseconds];
      mov.u64 now, %globaltimer;
      add.u64 end, end, now;
    LOOK:
      add.u64 look, now, 1000000;
    WAIT:
      mov.u64 now, %globaltimer;
      setp.lt.u64 done, now, look;
      @done bra WAIT;
      ld.volatile.u32 value, [flag];
      setp.ne.u32 done, value, 0;
      @done bra END;
      setp.lt.u64 done, now, end;
      @done bra LOOK;
    END:
      bar.sync 0;
      ret;
    })";

  std::atomic_ref<unsigned> stop() const { return std::atomic_ref(*static_cast<unsigned*>(stop_)); }

  const CudaApplication& cuda_;
  CUstream stream_;
  void* stop_ = nullptr;
  std::promise<void> stopped_;
  std::future<void> timer_;
};

}  // namespace skua::test
