#include <algorithm>
#include <functional>
#include <map>
#include <mutex>

#include "memory/cuda_driver.h"

namespace skua::bench {
namespace {

constexpr std::size_t kMaxChunks = 16;
constexpr std::size_t kExportableChunk = std::size_t{20} << 20;

int count_devices() {
  int count = 0;
  CALL(cuInit, 0);
  CALL(cuDeviceGetCount, &count);
  return count;
}

CUdevice handle_of(int device) {
  CUdevice handle = 0;
  CALL(cuDeviceGet, &handle, device);
  return handle;
}

// Retained for good, as the CUDA runtime does.
CUcontext primary_context(int device) {
  static std::mutex mutex;
  static std::map<int, CUcontext> contexts;
  const std::lock_guard lock(mutex);
  CUcontext& context = contexts[device];
  if (context == nullptr) {
    CALL(cuInit, 0);
    CALL(cuDevicePrimaryCtxRetain, &context, handle_of(device));
  }
  return context;
}

void select(int device) { CALL(cuCtxSetCurrent, primary_context(device)); }

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

class CudaBlock : public Block {
 public:
  explicit CudaBlock(int device) : device_(device), context_(primary_context(device)) {}

  ~CudaBlock() override {
    DRIVER(cuCtxSetCurrent)(context_);
    std::for_each(undo_.rbegin(), undo_.rend(), [](const auto& step) { step(); });
  }

  void allocate(Memory memory, std::size_t size) {
    CALL(cuCtxSetCurrent, context_);
    if (memory == Memory::cuda_pinned) {
      void* host = nullptr;
      CALL(cuMemHostAlloc, &host, size, 0);
      undo_.emplace_back([host] { DRIVER(cuMemFreeHost)(host); });
      data = static_cast<std::byte*>(host);
      return;
    }
    if (name_of(memory).starts_with("cuda-vmm")) {
      map_chunks(memory, size);
    } else if (memory == Memory::cuda_pool) {
      allocate_from_pool(size);
    } else {
      if (memory == Memory::cuda_managed) {
        CALL(cuMemAllocManaged, &address_, size, CU_MEM_ATTACH_GLOBAL);
      } else {
        CALL(cuMemAlloc, &address_, size);
      }
      undo_.emplace_back([this] { DRIVER(cuMemFree)(address_); });
    }
    data = reinterpret_cast<std::byte*>(address_);
  }

  void upload(std::size_t offset, std::span<const std::byte> from) override {
    if (address_ == 0) return Block::upload(offset, from);
    CALL(cuCtxSetCurrent, context_);
    CALL(cuMemcpyHtoD, address_ + offset, from.data(), from.size());
    // A copy from pageable memory returns once the driver holds the bytes, before the GPU does.
    CALL(cuStreamSynchronize, nullptr);
  }

  void download(std::size_t offset, std::span<std::byte> to) const override {
    if (address_ == 0) return Block::download(offset, to);
    CALL(cuCtxSetCurrent, context_);
    CALL(cuMemcpyDtoH, to.data(), address_ + offset, to.size());
  }

 private:
  void allocate_from_pool(std::size_t size) {
    CALL(cuMemAllocAsync, &address_, size, nullptr);
    undo_.emplace_back([this] {
      DRIVER(cuMemFreeAsync)(address_, nullptr);
      DRIVER(cuStreamSynchronize)(nullptr);
    });
    CALL(cuStreamSynchronize, nullptr);
  }

  void map_chunks(Memory memory, std::size_t size) {
    int takes_rdma_flag = 0;
    if (memory != Memory::cuda_vmm_nordma) {
      CALL(cuDeviceGetAttribute, &takes_rdma_flag,
           CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, handle_of(device_));
    }
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = device_;
    properties.allocFlags.gpuDirectRDMACapable = takes_rdma_flag;
    if (memory == Memory::cuda_vmm_fd)
      properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    std::size_t granule = 0;
    CALL(cuMemGetAllocationGranularity, &granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    std::size_t chunk = round_up(size / kMaxChunks + 1, granule);
    std::size_t least = 2 * chunk;
    if (memory == Memory::cuda_vmm_fd) least = chunk = round_up(kExportableChunk, granule);
    if (memory == Memory::cuda_vmm_single) least = chunk = round_up(size, granule);
    const std::size_t total = std::max(round_up(size, chunk), least);

    CALL(cuMemAddressReserve, &address_, total, 0, 0, 0);
    undo_.emplace_back([this, total] { DRIVER(cuMemAddressFree)(address_, total); });
    for (CUdeviceptr at = address_; at < address_ + total; at += chunk) {
      CUmemGenericAllocationHandle handle = 0;
      CALL(cuMemCreate, &handle, chunk, &properties, 0);
      undo_.emplace_back([handle] { DRIVER(cuMemRelease)(handle); });
      CALL(cuMemMap, at, chunk, 0, handle, 0);
      undo_.emplace_back([at, chunk] { DRIVER(cuMemUnmap)(at, chunk); });
    }
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CALL(cuMemSetAccess, address_, total, &access, 1);
  }

  int device_;
  CUcontext context_;
  CUdeviceptr address_ = 0;  // 0 for pinned host memory
  std::vector<std::function<void()>> undo_;
};

std::unique_ptr<Block> allocate(Memory memory, std::size_t size, int device) {
  auto block = std::make_unique<CudaBlock>(device);
  block->allocate(memory, size);
  return block;
}

}  // namespace

const Allocator kCudaAllocator = {count_devices, select, allocate};

}  // namespace skua::bench
