#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <cstdint>
#include <span>
#include <utility>

#include "base/fork.h"
#include "base/result.h"
#include "md/gpu/runtime.h"
#include "md/gpu/symbols.h"

static_assert(CUDA_VERSION >= 12010, "skua needs the headers of CUDA 12.1 or later; the driver may be older");

#define SKUA_CUDA_REQUIRED(X)           \
  X(cuInit)                             \
  X(cuDriverGetVersion)                 \
  X(cuGetErrorName)                     \
  X(cuDeviceGetCount)                   \
  X(cuDeviceGet)                        \
  X(cuDeviceGetName)                    \
  X(cuDeviceGetAttribute)               \
  X(cuDeviceGetUuid_v2)                 \
  X(cuDeviceCanAccessPeer)              \
  X(cuThreadExchangeStreamCaptureMode)  \
  X(cuPointerGetAttribute)              \
  X(cuIpcGetMemHandle)                  \
  X(cuIpcOpenMemHandle)                 \
  X(cuIpcCloseMemHandle)                \
  X(cuMemGetAllocationGranularity)      \
  X(cuMemCreate)                        \
  X(cuMemExportToShareableHandle)       \
  X(cuMemImportFromShareableHandle)     \
  X(cuMemAddressReserve)                \
  X(cuMemAddressFree)                   \
  X(cuMemMap)                           \
  X(cuMemUnmap)                         \
  X(cuMemSetAccess)                     \
  X(cuMemPoolExportToShareableHandle)   \
  X(cuMemPoolImportFromShareableHandle) \
  X(cuMemPoolExportPointer)             \
  X(cuMemPoolImportPointer)             \
  X(cuMemPoolSetAccess)                 \
  X(cuMemPoolDestroy)                   \
  X(cuDeviceGetPCIBusId)                \
  X(cuDevicePrimaryCtxGetState)         \
  X(cuDevicePrimaryCtxRetain)           \
  X(cuDevicePrimaryCtxRelease)          \
  X(cuCtxGetCurrent)                    \
  X(cuCtxPushCurrent)                   \
  X(cuCtxPopCurrent)                    \
  X(cuCtxGetDevice)                     \
  X(cuCtxGetFlags)                      \
  X(cuCtxGetStreamPriorityRange)        \
  X(cuPointerGetAttributes)             \
  X(cuPointerSetAttribute)              \
  X(cuMemGetAddressRange)               \
  X(cuMemRetainAllocationHandle)        \
  X(cuMemRelease)                       \
  X(cuMemAlloc)                         \
  X(cuMemAllocManaged)                  \
  X(cuMemFree)                          \
  X(cuMemFreeAsync)                     \
  X(cuMemHostAlloc)                     \
  X(cuMemFreeHost)                      \
  X(cuMemHostRegister)                  \
  X(cuMemHostUnregister)                \
  X(cuStreamCreateWithPriority)         \
  X(cuStreamIsCapturing)                \
  X(cuLinkCreate)                       \
  X(cuLinkAddData)                      \
  X(cuLinkComplete)                     \
  X(cuLinkDestroy)                      \
  X(cuModuleLoadData)                   \
  X(cuModuleGetFunction)                \
  X(cuModuleUnload)                     \
  X(cuLaunchKernel)                     \
  X(cuStreamDestroy)                    \
  X(cuStreamQuery)                      \
  X(cuStreamSynchronize)                \
  X(cuEventCreate)                      \
  X(cuEventDestroy)                     \
  X(cuEventRecord)                      \
  X(cuEventQuery)                       \
  X(cuMemcpyHtoD)                       \
  X(cuMemcpyDtoH)                       \
  X(cuMemcpyHtoDAsync)                  \
  X(cuMemcpyDtoHAsync)                  \
  X(cuMemcpyDtoDAsync)                  \
  X(cuMemcpy2DAsync)

// Null where the driver is older than the function.
#define SKUA_CUDA_OPTIONAL(X)      \
  X(cuCtxGetId)                    \
  X(cuCtxSetFlags)                 \
  X(cuMemGetHandleForAddressRange) \
  X(cuStreamBatchMemOp)

namespace skua::md::cuda {

class Driver {
 public:
  SKUA_CUDA_REQUIRED(SKUA_DECLARE_SYMBOL)
  SKUA_CUDA_OPTIONAL(SKUA_DECLARE_SYMBOL)

  Result<> load();

  Result<> check(const char* call, CUresult result) const {
    if (result == CUDA_SUCCESS) [[likely]]
      return {};
    return failure(call, result);
  }
  Error failure(const char* call, CUresult result) const;

  // By a call that names its direction, and so refuses freed memory. cuMemcpyAsync takes that for the host's,
  // and crashes. Without a `host`, the copy is between GPUs.
  Result<> start_copy(const Copy& copy, Direction direction, CUstream stream) const;

  // cuMemcpyBatchAsync, in whichever form the driver has it. CUDA_ERROR_NOT_SUPPORTED before 12.8.
  CUresult copy_batch(CUdeviceptr* destinations, CUdeviceptr* sources, std::size_t* lengths,
                      std::size_t count, CUstream stream) const;

  ProcessMark process;
  int version = 0;  // 12010 for CUDA 12.1

 private:
#if CUDA_VERSION >= 12080
  PFN_cuMemcpyBatchAsync_v12080 batch_v1_ = nullptr;
#endif
#if CUDA_VERSION >= 13000
  PFN_cuMemcpyBatchAsync_v13000 batch_v2_ = nullptr;
#endif
};

// A context's handle survives cudaDeviceReset, and may come back after cuCtxDestroy. Its id does neither.
struct Context {
  CUcontext handle = nullptr;
  std::uint64_t id = 0;

  static Result<Context> identify(const Driver& driver, CUcontext handle);

  // Whether what was made in the context still exists, and is this process's to release.
  bool alive(const Driver& driver) const;
};

// An answer of cuPointerGetAttributes. Those that do not apply to a pointer are left as they were.
struct Question {
  CUpointer_attribute attribute;
  void* answer;
};

bool ask(const Driver& driver, const void* address, std::span<CUpointer_attribute> attributes,
         void** answers);

template <std::same_as<Question>... Questions>
bool ask(const Driver& driver, const void* address, Questions... questions) {
  std::array attributes{questions.attribute...};
  std::array answers{questions.answer...};
  return ask(driver, address, attributes, answers.data());
}

// Whether the GPU of `context` has been granted the VMM or pool memory at `address`.
bool has_access(const Driver& driver, CUcontext context, std::uintptr_t address);

// Allocation::context is the context's id and two bits for memory that needs queues of its own: stream writes
// reach neither managed nor pool memory, and a kernel would make managed memory migrate.
constexpr std::uint64_t kNoStreamWrites = 1;
constexpr std::uint64_t kMigrates = 2;
constexpr unsigned kContextShift = 2;

// The handle is null for memory that none of the process's contexts can reach.
inline Context context_of(const Allocation& allocation) {
  return {static_cast<CUcontext>(allocation.context_handle), allocation.context >> kContextShift};
}

// The destination and the source.
inline std::pair<CUdeviceptr, CUdeviceptr> ends_of(const Copy& copy, Direction direction) {
  if (direction == Direction::to_device) return {copy.device, copy.host_on_gpu};
  return {copy.host_on_gpu, copy.device};
}

// While any thread captures a graph in global mode, calls that allocate, query or wait fail and break the
// capture, unless the calling thread has opted out. None of ours touches a capturing stream.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver) : driver_(driver) {
    driver.cuThreadExchangeStreamCaptureMode(&mode_);
  }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() {
    if (mode_ != CU_STREAM_CAPTURE_MODE_RELAXED) driver_.cuThreadExchangeStreamCaptureMode(&mode_);
  }

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Makes a context current for a scope, unless it is already, and relaxes the capture mode.
class ContextScope {
 public:
  ContextScope(const Driver& driver, CUcontext context) : driver_(driver), relaxed_(driver) {
    CUcontext current = nullptr;
    if (driver.cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == context) return;
    result_ = driver.cuCtxPushCurrent(context);
    pushed_ = result_ == CUDA_SUCCESS;
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    CUcontext popped = nullptr;
    if (pushed_) driver_.cuCtxPopCurrent(&popped);
  }

  explicit operator bool() const { return result_ == CUDA_SUCCESS; }
  Error error() const { return driver_.failure("cuCtxPushCurrent", result_); }

 private:
  const Driver& driver_;
  RelaxedCapture relaxed_;
  CUresult result_ = CUDA_SUCCESS;
  bool pushed_ = false;
};

}  // namespace skua::md::cuda
