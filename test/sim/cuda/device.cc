// Start-up, devices and contexts.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <sstream>
#include <string>

#include "sim/cuda/driver.h"

namespace skua::sim::cuda {
namespace {

constexpr int kFirstPciBus = 0xa1;

struct Driver {
  std::optional<int> started_at_depth;
  std::optional<std::vector<int>> visible;  // empty without CUDA_VISIBLE_DEVICES
  std::map<CUdevice, CUctx_st> primary;
  std::deque<CUctx_st> created;
  unsigned long long last_context_id = 0;
};

Driver& driver() { return immortal<Driver>(); }

// The list ends at its first entry that is no GPU's index.
std::optional<std::vector<int>> read_visible_devices() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return std::nullopt;
  std::vector<int> gpus;
  std::istringstream text(list);
  for (int gpu = 0; text >> gpu && gpu >= 0 && gpu < settings().cuda_gpus; text.ignore()) gpus.push_back(gpu);
  return gpus;
}

int device_count() {
  return driver().visible ? static_cast<int>(driver().visible->size()) : settings().cuda_gpus;
}

// Without a destructor, since exit handlers call the driver after a thread's objects are gone.
struct ContextStack {
  CUcontext entries[64];
  std::size_t depth;
};
thread_local ContextStack stack;

bool is_context(CUcontext context) {
  const auto& all = driver();
  return std::any_of(all.primary.begin(), all.primary.end(), [&](auto& c) { return &c.second == context; }) ||
         std::any_of(all.created.begin(), all.created.end(), [&](auto& c) { return &c == context && c.id; });
}

CUresult push(CUcontext context) {
  REQUIRE(is_context(context), INVALID_CONTEXT);
  if (stack.depth == std::size(stack.entries)) crash("contexts are pushed and never popped");
  stack.entries[stack.depth++] = context;
  return CUDA_SUCCESS;
}

void activate(CUctx_st& context, CUdevice device) {
  if (context.id != 0) return;
  context.device = device;
  context.id = ++driver().last_context_id;
  create_default_stream(&context);
}

void deactivate(CUctx_st& context) {
  if (context.id == 0) return;
  synchronize(&context);
  destroy_streams_of(&context);
  unload_modules_of(&context);
  free_memory_of(&context);
  context.id = 0;
  context.flags = 0;
}

// `context`, or the current one in place of null.
CUresult choose(CUcontext& context) {
  if (context == nullptr) context = current_context();
  REQUIRE(is_context(context), INVALID_CONTEXT);
  REQUIRE(context->id != 0, CONTEXT_IS_DESTROYED);
  return CUDA_SUCCESS;
}

int attribute_of(CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
      return kFirstPciBus + physical_gpu_of(device);
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
      return has_gdr(device);
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      return device == 0 ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
      return has_dmabuf(device);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
      return 2;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return 8;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH:
      return INT32_MAX;
#if CUDA_VERSION >= 12030
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:  // processes run side by side
#endif
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return 1;
    default:
      return 0;
  }
}

const char* name_of(CUresult error) {
#define NAME(error) \
  case error:       \
    return #error
  switch (error) {
    NAME(CUDA_SUCCESS);
    NAME(CUDA_ERROR_INVALID_VALUE);
    NAME(CUDA_ERROR_OUT_OF_MEMORY);
    NAME(CUDA_ERROR_NOT_INITIALIZED);
    NAME(CUDA_ERROR_DEINITIALIZED);
    NAME(CUDA_ERROR_NO_DEVICE);
    NAME(CUDA_ERROR_INVALID_DEVICE);
    NAME(CUDA_ERROR_INVALID_CONTEXT);
    NAME(CUDA_ERROR_OPERATING_SYSTEM);
    NAME(CUDA_ERROR_INVALID_HANDLE);
    NAME(CUDA_ERROR_NOT_FOUND);
    NAME(CUDA_ERROR_NOT_READY);
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_CONTEXT_IS_DESTROYED);
    NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    NAME(CUDA_ERROR_ALREADY_MAPPED);
    NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    NAME(CUDA_ERROR_INVALID_PTX);
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    NAME(CUDA_ERROR_NOT_PERMITTED);
    NAME(CUDA_ERROR_NOT_SUPPORTED);
    NAME(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH);
    NAME(CUDA_ERROR_UNKNOWN);
    default:
      return nullptr;
  }
#undef NAME
}

// The driver version that brought a symbol, where that matters.
int version_of(const std::string& symbol) {
  if (symbol == "cuMemcpyBatchAsync_v2" || symbol == "cuCtxGetDevice_v2" || symbol == "cuCtxSynchronize_v2" ||
      symbol == "cuCtxCreate_v4") {
    return symbol == "cuCtxCreate_v4" ? 12050 : 13000;
  }
  if (symbol == "cuMemcpyBatchAsync") return 12080;
  if (symbol == "cuCtxSetFlags") return 12010;
  if (symbol == "cuCtxGetId") return 12000;
  return symbol == "cuMemGetHandleForAddressRange" ? 11070 : 0;
}

}  // namespace

CUresult check(Needs needs) {
  if (needs == Needs::nothing) return CUDA_SUCCESS;
  REQUIRE(driver().started_at_depth == fork_depth(), NOT_INITIALIZED);
  CUcontext context = nullptr;
  return needs == Needs::context ? choose(context) : CUDA_SUCCESS;
}

bool is_device(CUdevice device) { return device >= 0 && device < device_count(); }

int physical_gpu_of(CUdevice device) {
  return driver().visible && is_device(device) ? (*driver().visible)[device] : device;
}

std::optional<CUdevice> ordinal_of(int physical_gpu) {
  for (CUdevice device = 0; device < device_count(); ++device) {
    if (physical_gpu_of(device) == physical_gpu) return device;
  }
  return std::nullopt;
}

bool can_reach(CUdevice device, int physical_gpu) {
  const int own = physical_gpu_of(device);
  return own == physical_gpu || (settings().no_peer_access & (1U << own | 1U << physical_gpu)) == 0;
}

CUcontext current_context() { return stack.depth == 0 ? nullptr : stack.entries[stack.depth - 1]; }

}  // namespace skua::sim::cuda

using namespace skua::sim;
using namespace skua::sim::cuda;

CUresult cuGetErrorName(CUresult error, const char** pStr) {
  *pStr = name_of(error);
  return *pStr != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** pStr) { return cuGetErrorName(error, pStr); }

CUresult cuGetProcAddress(const char* symbol, void** pfn, int cudaVersion, cuuint64_t,
                          CUdriverProcAddressQueryResult* symbolStatus) {
  {
    ENTER(nothing);  // The loader's lock must not be taken under ours.
  }
  REQUIRE(symbol != nullptr && pfn != nullptr && cudaVersion <= settings().cuda_version, INVALID_VALUE);
  void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  auto outcome = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  *pfn = nullptr;
  for (const char* suffix : {"", "_v2", "_v4"}) {
    const std::string name = symbol + std::string(suffix);
    void* function = std::strchr(symbol, '_') == nullptr ? dlsym(self, name.c_str()) : nullptr;
    if (function == nullptr || version_of(name) > settings().cuda_version) continue;
    if (version_of(name) <= cudaVersion) *pfn = function;
    outcome = *pfn != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
  }
  if (symbolStatus != nullptr) *symbolStatus = outcome;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned Flags) {
  ENTER(nothing);
  REQUIRE(Flags == 0, INVALID_VALUE);
  if (!driver().started_at_depth) driver().visible = read_visible_devices();
  REQUIRE(device_count() > 0, NO_DEVICE);
  if (driver().started_at_depth) return check(Needs::driver);
  REQUIRE(open_device_memory(), OPERATING_SYSTEM);
  driver().started_at_depth = fork_depth();
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* driverVersion) {
  ENTER(nothing);
  *driverVersion = settings().cuda_version;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  ENTER(driver);
  *count = device_count();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER(driver);
  REQUIRE(is_device(ordinal), INVALID_DEVICE);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice dev) {
  ENTER(driver);
  REQUIRE(is_device(dev), INVALID_DEVICE);
  std::snprintf(name, len, "Simulated NVIDIA GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* pciBusId, int len, CUdevice dev) {
  ENTER(driver);
  REQUIRE(is_device(dev), INVALID_DEVICE);
  std::snprintf(pciBusId, len, "0000:%02X:00.0",
                kFirstPciBus + physical_gpu_of(dev));  // in upper case, unlike sysfs
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice dev) {
  ENTER(driver);
  REQUIRE(is_device(dev), INVALID_DEVICE);
  std::snprintf(uuid->bytes, sizeof uuid->bytes, "skua-sim-cuda-%c", '0' + physical_gpu_of(dev));
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice dev) {
  ENTER(driver);
  REQUIRE(is_device(dev), INVALID_DEVICE);
  *bytes = kMemorySize;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  ENTER(driver);
  REQUIRE(is_device(dev), INVALID_DEVICE);
  REQUIRE(attrib > 0 && attrib < CU_DEVICE_ATTRIBUTE_MAX, INVALID_VALUE);
  *pi = attribute_of(attrib, dev);
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* canAccessPeer, CUdevice dev, CUdevice peerDev) {
  ENTER(driver);
  REQUIRE(is_device(dev) && is_device(peerDev), INVALID_DEVICE);
  *canAccessPeer = dev != peerDev && can_reach(dev, physical_gpu_of(peerDev));
  return CUDA_SUCCESS;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget, CUflushGPUDirectRDMAWritesScope) {
  ENTER(context);
  return has_gdr(current_context()->device) ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  ENTER(driver);
  REQUIRE(is_device(dev), INVALID_DEVICE);
  *pctx = &driver().primary[dev];
  activate(**pctx, dev);
  ++(*pctx)->references;
  count_live("context", 1);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
  ENTER_RELEASE(driver);
  REQUIRE(is_device(dev), INVALID_DEVICE);
  CUctx_st& context = driver().primary[dev];
  REQUIRE(context.references > 0, INVALID_CONTEXT);
  count_live("context", -1);
  if (--context.references == 0) deactivate(context);
  return call.injected;
}

CUresult cuDevicePrimaryCtxReset(CUdevice dev) {
  ENTER_RELEASE(driver);
  REQUIRE(is_device(dev), INVALID_DEVICE);
  deactivate(driver().primary[dev]);
  return call.injected;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned* flags, int* active) {
  ENTER(driver);
  REQUIRE(is_device(dev), INVALID_DEVICE);
  *flags = driver().primary[dev].flags;
  *active = driver().primary[dev].id != 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice dev, unsigned flags) {
  ENTER(driver);
  REQUIRE(is_device(dev), INVALID_DEVICE);
  driver().primary[dev].flags = flags;
  return CUDA_SUCCESS;
}

CUresult cuCtxCreate(CUcontext* pctx, CUctxCreateParams*, unsigned flags, CUdevice dev) {
  ENTER(driver);
  REQUIRE(is_device(dev), INVALID_DEVICE);
  *pctx = &driver().created.emplace_back();
  activate(**pctx, dev);
  (*pctx)->flags = flags;
  count_live("context", 1);
  return push(*pctx);
}

// For programs built with CUDA 12 or older.
extern "C" CUresult cuCtxCreate_v2(CUcontext* pctx, unsigned flags, CUdevice dev) {
  return cuCtxCreate(pctx, nullptr, flags, dev);
}

CUresult cuCtxDestroy(CUcontext ctx) {
  ENTER_RELEASE(driver);
  REQUIRE(is_context(ctx) && ctx != &driver().primary[ctx->device], INVALID_CONTEXT);
  deactivate(*ctx);
  count_live("context", -1);
  if (current_context() == ctx) --stack.depth;
  return call.injected;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  ENTER(driver);
  return push(ctx);
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  ENTER_RELEASE(driver);
  REQUIRE(stack.depth > 0, INVALID_CONTEXT);
  if (pctx != nullptr) *pctx = current_context();
  --stack.depth;
  return call.injected;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
  ENTER(driver);
  REQUIRE(ctx == nullptr || is_context(ctx), INVALID_CONTEXT);
  if (stack.depth > 0) --stack.depth;
  return ctx == nullptr ? CUDA_SUCCESS : push(ctx);
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  ENTER(driver);
  *pctx = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext ctx) {
  ENTER(driver);
  TRY(choose(ctx));
  *device = ctx->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuCtxGetDevice_v2(device, nullptr); }

CUresult cuCtxGetId(CUcontext ctx, unsigned long long* ctxId) {
  ENTER(driver);
  REQUIRE(settings().cuda_version >= version_of("cuCtxGetId"), NOT_SUPPORTED);
  TRY(choose(ctx));
  *ctxId = ctx->id;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetApiVersion(CUcontext ctx, unsigned* version) {
  ENTER(driver);
  TRY(choose(ctx));
  *version = 3020;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned* flags) {
  ENTER(context);
  *flags = current_context()->flags;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned flags) {
  ENTER(context);
  REQUIRE((flags & ~CU_CTX_FLAGS_MASK) == 0, INVALID_VALUE);
  if (flags != current_context()->flags) wait_for_application_kernel(true);
  current_context()->flags = flags;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize_v2(CUcontext ctx) {
  ENTER_RELEASE(driver);
  TRY(choose(ctx));
  wait_for_application_kernel(false);
  TRY(synchronize(ctx));
  return call.injected;
}

CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }
