// Enough of libcudart for UCX's allocation hooks and for ucx_perftest. It runs no kernels.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <mutex>

#define TRY(expression) \
  if (const auto status = (expression)) return static_cast<cudaError_t>(status)

namespace {

// The two APIs number their common errors alike.
cudaError_t converted(CUresult result) { return static_cast<cudaError_t>(result); }

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

cudaError_t ensure_context() {
  CUcontext context = nullptr;
  TRY(cuInit(0));
  TRY(cuCtxGetCurrent(&context));
  return context != nullptr ? cudaSuccess : cudaSetDevice(0);
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  const char* name = nullptr;
  return cuGetErrorName(static_cast<CUresult>(error), &name) == CUDA_SUCCESS ? name : "unknown error";
}

cudaError_t cudaGetDeviceCount(int* count) {
  TRY(cuInit(0));
  return converted(cuDeviceGetCount(count));
}

cudaError_t cudaSetDevice(int device) {
  static std::mutex mutex;
  static std::array<CUcontext, 8> retained;
  const std::lock_guard lock(mutex);
  TRY(cuInit(0));
  TRY(cuDeviceGet(&device, device));
  if (retained[device] == nullptr) TRY(cuDevicePrimaryCtxRetain(&retained[device], device));
  return converted(cuCtxSetCurrent(retained[device]));
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  TRY(ensure_context());
  return converted(cuMemAlloc(reinterpret_cast<CUdeviceptr*>(devPtr), size));
}

cudaError_t cudaMallocManaged(void** devPtr, size_t size, unsigned flags) {
  TRY(ensure_context());
  return converted(cuMemAllocManaged(reinterpret_cast<CUdeviceptr*>(devPtr), size, flags));
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned flags) {
  TRY(ensure_context());
  return converted(cuMemHostAlloc(pHost, size, flags));
}

cudaError_t cudaHostGetDevicePointer(void** pDevice, void* pHost, unsigned flags) {
  return converted(cuMemHostGetDevicePointer(reinterpret_cast<CUdeviceptr*>(pDevice), pHost, flags));
}

cudaError_t cudaFree(void* devPtr) {
  TRY(ensure_context());
  return converted(cuMemFree(address_of(devPtr)));
}

cudaError_t cudaFreeHost(void* ptr) { return converted(cuMemFreeHost(ptr)); }

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind) {
  TRY(ensure_context());
  return converted(cuMemcpy(address_of(dst), address_of(src), count));
}

cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
  TRY(ensure_context());
  return converted(cuMemsetD8(address_of(devPtr), value, count));
}

cudaError_t cudaDeviceSynchronize() {
  TRY(ensure_context());
  return converted(cuCtxSynchronize());
}

cudaError_t cudaGetSymbolSize(size_t*, const void*) { return cudaErrorInvalidSymbol; }

// Every call above returns its own error, and a launch is the only one that would need this.
cudaError_t cudaGetLastError() { return cudaSuccess; }

// What nvcc's generated code calls. No header of the toolkit declares them for a host compiler.
extern "C" {
void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction() {}
cudaError_t __cudaGetKernel() { return cudaErrorNotSupported; }
cudaError_t __cudaLaunchKernel() { return cudaErrorNotSupported; }
cudaError_t __cudaPushCallConfiguration() { return cudaErrorNotSupported; }
cudaError_t __cudaPopCallConfiguration() { return cudaErrorNotSupported; }
}
