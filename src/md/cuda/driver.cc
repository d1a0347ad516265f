#include "md/cuda/driver.h"

namespace skua::md::cuda {
namespace {

ucs_status_t status_of(CUresult result) {
  switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
      return UCS_ERR_NO_MEMORY;
    case CUDA_ERROR_NO_DEVICE:
    case CUDA_ERROR_STUB_LIBRARY:
      return UCS_ERR_NO_DEVICE;
    case CUDA_ERROR_NOT_SUPPORTED:
      return UCS_ERR_UNSUPPORTED;
    case CUDA_ERROR_INVALID_VALUE:
      return UCS_ERR_INVALID_PARAM;
    case CUDA_ERROR_ALREADY_MAPPED:
      return UCS_ERR_BUSY;
    default:
      return UCS_ERR_IO_ERROR;
  }
}

}  // namespace

Result<> Driver::load() {
  const auto opened = Library::open("libcuda.so.1");
  if (!opened) return fail(UCS_ERR_NO_DEVICE, "no NVIDIA driver: {}", opened.error().message);
  const Library& library = *opened;
  const char* missing = nullptr;
  SKUA_CUDA_REQUIRED(SKUA_FIND_REQUIRED_SYMBOL)
  if (missing != nullptr)
    return fail(UCS_ERR_UNSUPPORTED, "the NVIDIA driver is too old: it lacks {}", missing);
  SKUA_CUDA_OPTIONAL(SKUA_FIND_OPTIONAL_SYMBOL)
#if CUDA_VERSION >= 12080
  library.find("cuMemcpyBatchAsync", batch_v1_);
#endif
#if CUDA_VERSION >= 13000
  library.find("cuMemcpyBatchAsync_v2", batch_v2_);
#endif
  return {};
}

Error Driver::failure(const char* call, CUresult result) const {
  const char* name = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "error";
  return fail(status_of(result), "{} failed: {} ({})", call, name, static_cast<int>(result));
}

CUresult Driver::copy_batch([[maybe_unused]] CUdeviceptr* destinations, [[maybe_unused]] CUdeviceptr* sources,
                            [[maybe_unused]] std::size_t* lengths, [[maybe_unused]] std::size_t count,
                            [[maybe_unused]] CUstream stream) const {
#if CUDA_VERSION >= 12080
  CUmemcpyAttributes attributes{};
  attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  attributes.flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE;
  std::size_t first = 0;
#if CUDA_VERSION >= 13000
  if (batch_v2_ != nullptr)
    return batch_v2_(destinations, sources, lengths, count, &attributes, &first, 1, stream);
#endif
  std::size_t failed = 0;
  if (batch_v1_ != nullptr) {
    return batch_v1_(destinations, sources, lengths, count, &attributes, &first, 1, &failed, stream);
  }
#endif
  return CUDA_ERROR_NOT_SUPPORTED;
}

Result<Context> Context::identify(const Driver& driver, CUcontext handle) {
  if (driver.cuCtxGetId == nullptr) return Context{handle, reinterpret_cast<std::uintptr_t>(handle)};
  unsigned long long id = 0;
  SKUA_TRY(SKUA_DRIVER_CALL(driver, cuCtxGetId, handle, &id));
  return Context{handle, id};
}

bool Context::alive(const Driver& driver) const {
  if (driver.process.inherited()) return false;
  if (driver.cuCtxGetId == nullptr) return true;
  unsigned long long now = 0;
  switch (driver.cuCtxGetId(handle, &now)) {
    case CUDA_SUCCESS:
      return now == id;
    case CUDA_ERROR_CONTEXT_IS_DESTROYED:
    case CUDA_ERROR_INVALID_CONTEXT:
    case CUDA_ERROR_INVALID_VALUE:
    case CUDA_ERROR_DEINITIALIZED:
    case CUDA_ERROR_NOT_INITIALIZED:
      return false;
    default:  // a context that has failed is still there
      return true;
  }
}

}  // namespace skua::md::cuda
