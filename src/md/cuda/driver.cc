#include "md/cuda/driver.h"

#include <map>
#include <mutex>

#include "base/log.h"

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

// Before CUDA 12.0 a context has no id, and a call on a destroyed one may crash. So each gets a byte of
// pinned memory, which ends with it and whose buffer id serves instead.
class Markers {
 public:
  static Markers& all() {
    static auto& markers = *new Markers;  // outlives every exit handler
    return markers;
  }

  // 0 if the context has no live marker.
  std::uint64_t id_of(const Driver& driver, CUcontext context) {
    const std::lock_guard lock(mutex_);
    return find(driver, context);
  }

  Result<std::uint64_t> mark(const Driver& driver, CUcontext context) {
    const std::lock_guard lock(mutex_);
    if (const std::uint64_t id = find(driver, context)) return id;
    const ContextScope scope(driver, context);
    SKUA_TRY(scope);
    void* byte = nullptr;
    SKUA_TRY(SKUA_DRIVER_CALL(driver, cuMemHostAlloc, &byte, 1, 0));
    return (table_[context] = {byte, buffer_id(driver, byte)}).id;
  }

 private:
  struct Marker {
    void* byte;
    std::uint64_t id;
  };

  static std::uint64_t buffer_id(const Driver& driver, void* byte) {
    unsigned long long id = 0;
    const auto address = reinterpret_cast<CUdeviceptr>(byte);
    return driver.cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, address) == CUDA_SUCCESS ? id + 1
                                                                                                      : 0;
  }

  std::uint64_t find(const Driver& driver, CUcontext context) const {
    const auto found = table_.find(context);
    return found != table_.end() && buffer_id(driver, found->second.byte) == found->second.id
               ? found->second.id
               : 0;
  }

  std::mutex mutex_;
  std::map<CUcontext, Marker> table_;
};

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
  SKUA_TRY(SKUA_DRIVER_CALL(*this, cuDriverGetVersion, &version));
  if (version < 12000) cuCtxGetId = nullptr;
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

Result<> Driver::start_copy(const Copy& copy, Direction direction, CUstream stream) const {
  if (copy.host == nullptr)
    return SKUA_DRIVER_CALL(*this, cuMemcpyDtoDAsync, copy.device, copy.host_on_gpu, copy.length, stream);
  if (direction == Direction::to_device)
    return SKUA_DRIVER_CALL(*this, cuMemcpyHtoDAsync, copy.device, copy.host, copy.length, stream);
  return SKUA_DRIVER_CALL(*this, cuMemcpyDtoHAsync, copy.host, copy.device, copy.length, stream);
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

bool ask(const Driver& driver, const void* address, std::span<CUpointer_attribute> attributes,
         void** answers) {
  const auto query = [&] {
    return driver.cuPointerGetAttributes(attributes.size(), attributes.data(), answers,
                                         reinterpret_cast<CUdeviceptr>(address));
  };
  CUresult result = query();
  // A host pointer is no error. Without an answer UCP takes the memory for the host's, so insist.
  if (result != CUDA_SUCCESS) result = query();
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_DEINITIALIZED && log::first_time("ask CUDA")) {
    log::warn("cannot tell GPU from host memory: {}",
              driver.failure("cuPointerGetAttributes", result).message);
  }
  return result == CUDA_SUCCESS;
}

bool has_access(const Driver& driver, CUcontext context, std::uintptr_t address) {
  const ContextScope scope(driver, context);
  unsigned flags = 0;
  return scope &&
         driver.cuPointerGetAttribute(&flags, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, address) == CUDA_SUCCESS &&
         flags != CU_POINTER_ATTRIBUTE_ACCESS_FLAG_NONE;
}

Result<Context> Context::identify(const Driver& driver, CUcontext handle) {
  if (driver.cuCtxGetId == nullptr) {
    const auto marked = Markers::all().mark(driver, handle);
    SKUA_TRY(marked);
    return Context{handle, *marked};
  }
  unsigned long long id = 0;
  SKUA_TRY(SKUA_DRIVER_CALL(driver, cuCtxGetId, handle, &id));
  return Context{handle, id};
}

bool Context::alive(const Driver& driver) const {
  if (driver.process.inherited()) return false;
  if (driver.cuCtxGetId == nullptr) return Markers::all().id_of(driver, handle) == id;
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
