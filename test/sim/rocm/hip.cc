// HIP, on the HSA runtime as the real one is. Its copies are synchronous, which a stream allows.
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

#include <utility>

#include "sim/rocm/hsa.h"

struct ihipStream_t {
  skua::sim::Counted counted{"stream"};
};

using namespace skua::sim;
using namespace skua::sim::rocm;

namespace {

thread_local int current_device = 0;
thread_local hipError_t last_error = hipSuccess;

hipError_t note(hipError_t error) {
  if (error != hipSuccess) last_error = error;
  return error;
}

hipError_t from_hsa(hsa_status_t status) {
  if (status == HSA_STATUS_SUCCESS) return hipSuccess;
  return note(status == HSA_STATUS_ERROR_OUT_OF_RESOURCES ? hipErrorOutOfMemory : hipErrorInvalidValue);
}

hipError_t enter(const char* function) {
  const Call<hipError_t> call(function, hipErrorOutOfMemory);
  static bool started = false;
  started = started || hsa_init() == HSA_STATUS_SUCCESS;
  return note(started ? call.injected : hipErrorNoDevice);
}

hipError_t allocate(void** ptr, std::size_t size, int gpu, bool coarse) {
  if (ptr == nullptr) return note(hipErrorInvalidValue);
  *ptr = nullptr;
  if (size == 0) return hipSuccess;
  const hsa_status_t status = hsa_amd_memory_pool_allocate(pool_of(gpu, coarse), size, 0, ptr);
  return status == HSA_STATUS_SUCCESS ? hipSuccess : note(hipErrorOutOfMemory);
}

hipError_t release(const char* function, void* ptr) {
  const hipError_t injected = enter(function);
  const hipError_t outcome = from_hsa(hsa_amd_memory_pool_free(ptr));
  return injected != hipSuccess ? injected : outcome;
}

bool overruns(const void* start, std::size_t length) {
  const Lock lock;
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  return length > 0 && is_device_address(address) && resolve(Vendor::rocm, address, length).empty();
}

hipError_t copy(const char* function, void* to, const void* from, std::size_t length) {
  if (const hipError_t error = enter(function)) return error;
  if (overruns(to, length) || overruns(from, length)) return note(hipErrorInvalidValue);
  return length == 0 ? hipSuccess : from_hsa(hsa_memory_copy(to, from, length));
}

}  // namespace

#define HIP_ENTER() \
  if (const hipError_t error = enter(__func__)) return error

const char* hipGetErrorName(hipError_t hip_error) {
#define NAME(name) \
  case name:       \
    return #name
  switch (hip_error) {
    NAME(hipSuccess);
    NAME(hipErrorInvalidValue);
    NAME(hipErrorOutOfMemory);
    NAME(hipErrorNoDevice);
    NAME(hipErrorInvalidDevice);
    default:
      return "hipErrorUnknown";
  }
#undef NAME
}

const char* hipGetErrorString(hipError_t hipError) { return hipGetErrorName(hipError); }

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipInit(unsigned) { return enter(__func__); }

hipError_t hipGetDeviceCount(int* count) {
  *count = 0;
  HIP_ENTER();
  *count = settings().rocm_gpus;
  return hipSuccess;
}

hipError_t hipSetDevice(int deviceId) {
  HIP_ENTER();
  if (deviceId < 0 || deviceId >= settings().rocm_gpus) return note(hipErrorInvalidDevice);
  current_device = deviceId;
  return hipSuccess;
}

hipError_t hipGetDevice(int* deviceId) {
  HIP_ENTER();
  *deviceId = current_device;
  return hipSuccess;
}

hipError_t hipMalloc(void** ptr, size_t size) {
  HIP_ENTER();
  return allocate(ptr, size, current_device, true);
}

hipError_t hipExtMallocWithFlags(void** ptr, size_t sizeBytes, unsigned flags) {
  HIP_ENTER();
  return allocate(ptr, sizeBytes, current_device, flags != hipDeviceMallocFinegrained);
}

hipError_t hipMallocAsync(void** dev_ptr, size_t size, hipStream_t) {
  HIP_ENTER();
  return allocate(dev_ptr, size, current_device, true);
}

// As on a system without HMM: fine-grained host memory.
hipError_t hipMallocManaged(void** dev_ptr, size_t size, unsigned) {
  HIP_ENTER();
  return allocate(dev_ptr, size, kCpu, false);
}

hipError_t hipHostMalloc(void** ptr, size_t size, unsigned) {
  HIP_ENTER();
  return allocate(ptr, size, kCpu, false);
}

hipError_t hipFree(void* ptr) { return release(__func__, ptr); }
hipError_t hipFreeAsync(void* dev_ptr, hipStream_t) { return release(__func__, dev_ptr); }
hipError_t hipHostFree(void* ptr) { return release(__func__, ptr); }

hipError_t hipHostRegister(void* hostPtr, size_t sizeBytes, unsigned) {
  HIP_ENTER();
  void* on_gpu = nullptr;
  return from_hsa(hsa_amd_memory_lock(hostPtr, sizeBytes, nullptr, 0, &on_gpu));
}

hipError_t hipHostUnregister(void* hostPtr) {
  HIP_ENTER();
  return from_hsa(hsa_amd_memory_unlock(hostPtr));
}

hipError_t hipMemcpy(void* dst, const void* src, size_t sizeBytes, hipMemcpyKind) {
  return copy(__func__, dst, src, sizeBytes);
}

hipError_t hipMemcpyAsync(void* dst, const void* src, size_t sizeBytes, hipMemcpyKind, hipStream_t) {
  return copy(__func__, dst, src, sizeBytes);
}

hipError_t hipMemcpyHtoD(hipDeviceptr_t dst, void* src, size_t sizeBytes) {
  return copy(__func__, dst, src, sizeBytes);
}

hipError_t hipMemcpyDtoH(void* dst, hipDeviceptr_t src, size_t sizeBytes) {
  return copy(__func__, dst, src, sizeBytes);
}

hipError_t hipMemset(void* dst, int value, size_t sizeBytes) {
  if (overruns(dst, sizeBytes)) return note(hipErrorInvalidValue);
  const std::vector<char> bytes(sizeBytes, static_cast<char>(value));
  return copy(__func__, dst, bytes.data(), sizeBytes);
}

hipError_t hipStreamCreate(hipStream_t* stream) {
  HIP_ENTER();
  *stream = new ihipStream_t;
  return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) { return hipStreamCreate(stream); }

hipError_t hipStreamDestroy(hipStream_t stream) {
  delete stream;
  return enter(__func__);
}

hipError_t hipStreamSynchronize(hipStream_t) { return enter(__func__); }
hipError_t hipDeviceSynchronize() { return enter(__func__); }
