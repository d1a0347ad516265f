// Virtual memory management: addresses and physical memory, allocated apart.
#include "sim/core/sharing.h"
#include "sim/cuda/driver.h"

using namespace skua::sim;
using namespace skua::sim::cuda;

namespace {

struct Vmm {
  struct Handle {
    CUmemAllocationProp properties;
    std::weak_ptr<Pages> pages;
    std::vector<std::shared_ptr<Pages>> references;  // one for each cuMemRelease to come
    std::optional<int> imported_from;                // a physical GPU
  };
  std::map<CUmemGenericAllocationHandle, Handle> handles;
  CUmemGenericAllocationHandle last_handle = 0;
  std::map<CUdeviceptr, std::size_t> reservations;
};

Vmm& vmm() { return immortal<Vmm>(); }

bool is_held(CUmemGenericAllocationHandle handle) {
  const auto found = vmm().handles.find(handle);
  return found != vmm().handles.end() && !found->second.references.empty();
}

CUmemGenericAllocationHandle add_handle(const CUmemAllocationProp& properties,
                                        const std::shared_ptr<Pages>& pages,
                                        std::optional<int> imported_from) {
  std::erase_if(vmm().handles, [](const auto& entry) { return entry.second.pages.expired(); });
  vmm().handles[++vmm().last_handle] = {properties, pages, {pages}, imported_from};
  count_live("handle", 1);
  return vmm().last_handle;
}

// The VMM chunks that make up exactly this range, or none.
std::vector<std::shared_ptr<Allocation>> chunks_of(CUdeviceptr address, std::size_t length) {
  std::vector<std::shared_ptr<Allocation>> chunks;
  for (CUdeviceptr at = address; at != address + length; at = chunks.back()->end()) {
    chunks.push_back(allocation_at(at));
    if (!chunks.back() || chunks.back()->kind != Kind::vmm) return {};
  }
  return chunks;
}

}  // namespace

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  ENTER(driver);
  *granularity = kLargePage;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long flags) {
  ENTER(driver);
  REQUIRE(size > 0 && size % kLargePage == 0 && (alignment & (alignment - 1)) == 0 && flags == 0,
          INVALID_VALUE);
  const std::uintptr_t start = reserve_addresses(size, std::max(alignment, kLargePage));
  REQUIRE(start != 0, OUT_OF_MEMORY);
  vmm().reservations[start] = size;
  count_live("reservation", 1);
  *ptr = start;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
  ENTER_RELEASE(driver);
  const auto found = vmm().reservations.find(ptr);
  REQUIRE(found != vmm().reservations.end() && found->second == size, INVALID_VALUE);
  REQUIRE(!overlaps_region(Vendor::cuda, ptr, size), INVALID_VALUE);
  vmm().reservations.erase(found);
  release_addresses(ptr);
  count_live("reservation", -1);
  return call.injected;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* prop,
                     unsigned long long flags) {
  ENTER(driver);
  REQUIRE(size > 0 && size % kLargePage == 0 && flags == 0, INVALID_VALUE);
  REQUIRE(prop->type == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE);
  REQUIRE(prop->location.type != CU_MEM_LOCATION_TYPE_INVALID, INVALID_VALUE);
  REQUIRE(is_device(prop->location.id), INVALID_DEVICE);
  REQUIRE(!prop->allocFlags.gpuDirectRDMACapable || has_gdr(prop->location.id), INVALID_DEVICE);
  const auto pages = allocate_device_pages(size);
  REQUIRE(pages, OUT_OF_MEMORY);
  *handle = add_handle(*prop, pages, std::nullopt);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType, unsigned long long flags) {
  ENTER(driver);
  REQUIRE(is_held(handle) && handleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0,
          INVALID_VALUE);
  const Vmm::Handle& physical = vmm().handles[handle];
  REQUIRE((physical.properties.requestedHandleTypes & handleType) != 0, INVALID_VALUE);
  const int fd = export_pages(*physical.references[0], physical_gpu_of(physical.properties.location.id));
  REQUIRE(fd >= 0, OPERATING_SYSTEM);
  *static_cast<int*>(shareableHandle) = fd;
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* osHandle,
                                        CUmemAllocationHandleType shHandleType) {
  ENTER(driver);
  REQUIRE(shHandleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !settings().no_import, INVALID_VALUE);
  int gpu = 0;
  const auto pages = import_pages(static_cast<int>(reinterpret_cast<std::intptr_t>(osHandle)), gpu);
  REQUIRE(pages, INVALID_VALUE);
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = ordinal_of(gpu).value_or(0);
  *handle = add_handle(properties, pages, gpu);
  return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* addr) {
  ENTER(driver);
  const auto region = find_allocation(reinterpret_cast<CUdeviceptr>(addr));
  REQUIRE(region && region->kind == Kind::vmm, INVALID_VALUE);
  *handle = region->handle;
  vmm().handles.at(*handle).references.push_back(region->pages);
  count_live("handle", 1);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* prop,
                                                CUmemGenericAllocationHandle handle) {
  ENTER(driver);
  REQUIRE(is_held(handle), INVALID_VALUE);
  *prop = vmm().handles[handle].properties;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  ENTER_RELEASE(driver);
  REQUIRE(is_held(handle), INVALID_VALUE);
  vmm().handles[handle].references.pop_back();
  count_live("handle", -1);
  return call.injected;
}

HOOKABLE(cuMemMap)
(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
  ENTER(driver);
  REQUIRE(is_held(handle) && ptr % kLargePage == 0 && flags == 0, INVALID_VALUE);
  const Vmm::Handle& physical = vmm().handles[handle];
  REQUIRE(offset == 0 && size == physical.references[0]->length, NOT_SUPPORTED);
  auto reservation = vmm().reservations.upper_bound(ptr);
  REQUIRE(reservation != vmm().reservations.begin(), INVALID_VALUE);
  const auto [start, length] = *--reservation;
  REQUIRE(ptr + size <= start + length && !overlaps_region(Vendor::cuda, ptr, size), INVALID_VALUE);

  auto region = std::make_shared<Allocation>(Kind::vmm, physical.properties.location.id);
  region->base = ptr;
  region->length = size;
  region->pages = physical.references[0];
  region->accessible = false;
  region->rdma_capable = physical.properties.allocFlags.gpuDirectRDMACapable != 0;
  region->handle = handle;
  region->host_located = physical.properties.location.type != CU_MEM_LOCATION_TYPE_DEVICE;
  region->handle_types = physical.properties.requestedHandleTypes;
  region->imported = physical.imported_from.has_value();
  region->physical_gpu = physical.imported_from.value_or(region->physical_gpu);
  if (region->imported) count_live("import", 1);
  region->reservation = start;
  region->reservation_length = length;
  add_region(region);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc* desc, size_t count) {
  ENTER(driver);
  const auto chunks = chunks_of(ptr, size);
  REQUIRE(!chunks.empty() && count > 0, INVALID_VALUE);
  for (const auto& chunk : chunks) {
    std::uint32_t devices = chunk->access;
    TRY(change_access(devices, chunk->physical_gpu, desc, count));
    chunk->grant(devices);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long* flags, const CUmemLocation* location, CUdeviceptr ptr) {
  ENTER(driver);
  const auto region = find_allocation(ptr);
  REQUIRE(region && region->kind == Kind::vmm, INVALID_VALUE);
  const bool allowed = (region->access >> location->id & 1) != 0;
  *flags = allowed ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
  return CUDA_SUCCESS;
}

HOOKABLE(cuMemUnmap)(CUdeviceptr ptr, size_t size) {
  ENTER_RELEASE(driver);
  const auto chunks = chunks_of(ptr, size);
  REQUIRE(!chunks.empty(), INVALID_VALUE);
  for (const auto& chunk : chunks) {
    if (chunk->imported) count_live("import", -1);
    remove_region(*chunk);
  }
  return call.injected;
}
