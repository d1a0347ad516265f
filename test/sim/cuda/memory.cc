// Allocations of every kind, and what can be asked about them.
#include <cstring>
#include <span>

#include "sim/core/dmabuf.h"
#include "sim/cuda/driver.h"

namespace skua::sim::cuda {
namespace {

constexpr std::size_t kSmallAlignment = 512;

struct Pools {
  std::map<CUdevice, CUmemPoolHandle_st> defaults;
  std::map<CUmemoryPool, std::unique_ptr<CUmemPoolHandle_st>> created;
};

CUmemoryPool default_pool(CUdevice device) {
  const CUmemPoolHandle_st pool{device, physical_gpu_of(device), 0, 1U << device};
  return &immortal<Pools>().defaults.try_emplace(device, pool).first->second;
}

CUresult allocate_on_device(CUdeviceptr* address, std::size_t length, CUmemoryPool pool) {
  REQUIRE(address != nullptr && length > 0, INVALID_VALUE);
  auto region = pool != nullptr ? std::make_shared<Allocation>(Kind::pool, pool->device)
                                : std::make_shared<Allocation>(Kind::device, current_context()->device);
  // The real driver packs small allocations, so that they seldom start on a page.
  const bool small = length < kLargePage / 2;
  region->offset = small && length % page_size() != 0 ? kSmallAlignment : 0;
  region->pages = allocate_device_pages(region->offset + length);
  REQUIRE(region->pages, OUT_OF_MEMORY);
  const std::uintptr_t start = reserve_addresses(region->pages->length, small ? page_size() : kLargePage);
  REQUIRE(start != 0, OUT_OF_MEMORY);
  *address = region->base = start + region->offset;
  region->length = length;
  region->pool = pool;
  if (pool != nullptr) {
    region->handle_types = pool->handle_types;
    region->grant(pool->access);
  }
  region->context = pool != nullptr ? nullptr : current_context();
  region->rdma_capable = pool == nullptr && has_gdr(region->gpu);
  add_region(region);
  return CUDA_SUCCESS;
}

CUresult add_host_region(Kind kind, const std::shared_ptr<Pages>& pages, void* address_out) {
  REQUIRE(pages, OUT_OF_MEMORY);
  auto region = std::make_shared<Allocation>(kind, current_context()->device);
  region->base = reinterpret_cast<std::uintptr_t>(pages->bytes);
  region->length = pages->length;
  region->pages = pages;
  region->context = current_context();
  if (address_out != nullptr) std::memcpy(address_out, &region->base, sizeof region->base);
  add_region(region);
  return CUDA_SUCCESS;
}

void release(Allocation& region) {
  if (region.released) return;
  if (region.kind == Kind::device || region.kind == Kind::pool)
    release_addresses(region.base - region.offset);
  if (region.imported) count_live("import", -1);
  remove_region(region);
}

template <class Value>
CUresult store(void* data, Value value) {
  std::memcpy(data, &value, sizeof value);
  return CUDA_SUCCESS;
}

// An unknown address gives zeros.
CUresult query(void* data, CUpointer_attribute attribute, CUdeviceptr address, const Allocation* known) {
  static const Allocation& nothing = *new Allocation(Kind::host, CU_DEVICE_INVALID);
  const Allocation& region = known != nullptr ? *known : nothing;
  const bool is_vmm = region.kind == Kind::vmm;
  const bool is_open =
      current_context() != nullptr ? region.is_open_to(current_context()->device) : region.accessible;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return store<void*>(data, region.context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return store<unsigned>(data, !known                                    ? 0
                                   : region.on_host() || region.host_located ? CU_MEMORYTYPE_HOST
                                                                             : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return store<CUdeviceptr>(data, known ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return store<CUdeviceptr>(data, region.on_host() || region.kind == Kind::managed ? address : 0);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      return store<unsigned>(data, region.sync_memops);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
      return store<unsigned long long>(data, known ? region.id : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return store<unsigned>(data, region.kind == Kind::managed);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return store<int>(data, region.gpu);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return store<unsigned>(data, region.kind == Kind::device && !region.imported);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return store<unsigned>(data, region.handle_types);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return store<CUdeviceptr>(data, is_vmm ? region.reservation : region.base);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return store<std::size_t>(data, is_vmm ? region.reservation_length : region.length);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
      return store<CUdeviceptr>(data, region.base - region.offset);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
      return store<std::size_t>(data, known ? region.pages->length : 0);
    case CU_POINTER_ATTRIBUTE_MAPPED:
      return store<unsigned>(data, known != nullptr);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      return store<unsigned>(data, region.rdma_capable);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      return store<unsigned>(data, known && is_open ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE : 0);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return store<void*>(data, region.pool);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

}  // namespace

std::shared_ptr<Allocation> find_allocation(CUdeviceptr address) {
  return std::static_pointer_cast<Allocation>(find_region(Vendor::cuda, address));
}

std::shared_ptr<Allocation> allocation_at(CUdeviceptr address) {
  auto region = find_allocation(address);
  return region && region->base == address ? region : nullptr;
}

void free_after_work(const std::shared_ptr<Allocation>& region) {
  wait_for_application_kernel(true);
  synchronize(region->on_host() ? nullptr : region->context);
  release(*region);
}

CUmemoryPool create_pool(const CUmemPoolHandle_st& pool) {
  for (const auto& [known, owner] : immortal<Pools>().created) {
    if (pool.imported && known->imported && known->name == pool.name) return known;
  }
  auto* made = new CUmemPoolHandle_st(pool);
  immortal<Pools>().created[made].reset(made);
  count_live("pool", 1);
  return made;
}

CUresult change_access(std::uint32_t& devices, int physical_gpu, const CUmemAccessDesc* list,
                       std::size_t count) {
  for (const auto& [location, flags] : std::span(list, count)) {
    REQUIRE(location.type == CU_MEM_LOCATION_TYPE_DEVICE && is_device(location.id), INVALID_VALUE);
    REQUIRE(can_reach(location.id, physical_gpu), INVALID_DEVICE);
    const std::uint32_t bit = 1U << location.id;
    devices = flags != CU_MEM_ACCESS_FLAGS_PROT_NONE ? devices | bit : devices & ~bit;
  }
  return CUDA_SUCCESS;
}

void free_memory_of(CUcontext context) {
  const auto regions = regions_of(Vendor::cuda);
  for (const auto& [base, region] : regions) {
    auto& allocation = static_cast<Allocation&>(*region);
    if (allocation.context == context) release(allocation);
  }
}

}  // namespace skua::sim::cuda

using namespace skua::sim;
using namespace skua::sim::cuda;

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  ENTER(context);
  *free = free_device_memory();
  *total = kMemorySize;
  return CUDA_SUCCESS;
}

HOOKABLE(cuMemAlloc)(CUdeviceptr* dptr, size_t bytesize) {
  ENTER(context);
  return allocate_on_device(dptr, bytesize, nullptr);
}

HOOKABLE(cuMemAllocManaged)(CUdeviceptr* dptr, size_t bytesize, unsigned flags) {
  ENTER(context);
  REQUIRE(bytesize > 0 && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST), INVALID_VALUE);
  return add_host_region(Kind::managed, allocate_host_pages(bytesize), dptr);
}

HOOKABLE(cuMemFree)(CUdeviceptr dptr) {
  ENTER_RELEASE(driver);
  if (dptr == 0) return call.injected;
  const auto region = allocation_at(dptr);
  REQUIRE(region && !region->on_host() && region->kind != Kind::vmm, INVALID_VALUE);
  region->imported ? release(*region) : free_after_work(region);
  return call.injected;
}

CUresult cuMemHostAlloc(void** pp, size_t bytesize, unsigned) {
  ENTER(context);
  REQUIRE(bytesize > 0, INVALID_VALUE);
  return add_host_region(Kind::host, allocate_host_pages(bytesize), pp);
}

CUresult cuMemAllocHost(void** pp, size_t bytesize) { return cuMemHostAlloc(pp, bytesize, 0); }

HOOKABLE(cuMemFreeHost)(void* p) {
  ENTER_RELEASE(driver);
  const auto region = allocation_at(reinterpret_cast<CUdeviceptr>(p));
  REQUIRE(region && region->kind == Kind::host, INVALID_VALUE);
  free_after_work(region);
  return call.injected;
}

CUresult cuMemHostRegister(void* p, size_t bytesize, unsigned) {
  ENTER(context);
  const auto address = reinterpret_cast<CUdeviceptr>(p);
  REQUIRE(p != nullptr && bytesize > 0 && !is_device_address(address), INVALID_VALUE);
  const auto known = find_allocation(address);
  REQUIRE(!known || known->kind == Kind::registered, INVALID_VALUE);
  REQUIRE(!overlaps_region(Vendor::cuda, address, bytesize), HOST_MEMORY_ALREADY_REGISTERED);
  return add_host_region(Kind::registered, borrow_host_pages(p, bytesize), nullptr);
}

CUresult cuMemHostUnregister(void* p) {
  ENTER_RELEASE(context);
  const auto region = allocation_at(reinterpret_cast<CUdeviceptr>(p));
  REQUIRE(region && region->kind == Kind::registered, HOST_MEMORY_NOT_REGISTERED);
  free_after_work(region);
  return call.injected;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* pdptr, void* p, unsigned Flags) {
  ENTER(context);
  const auto region = find_allocation(reinterpret_cast<CUdeviceptr>(p));
  REQUIRE(region && region->on_host() && Flags == 0, INVALID_VALUE);
  return store(pdptr, p);
}

CUresult cuMemGetAddressRange(CUdeviceptr* pbase, size_t* psize, CUdeviceptr dptr) {
  ENTER(context);
  const auto region = find_allocation(dptr);
  REQUIRE(region, NOT_FOUND);
  if (pbase != nullptr) *pbase = region->base;
  if (psize != nullptr) *psize = region->length;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr ptr) {
  ENTER(driver);
  const auto region = find_allocation(ptr);
  REQUIRE(region, INVALID_VALUE);
  return query(data, attribute, ptr, region.get());
}

CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute* attributes, void** data,
                                CUdeviceptr ptr) {
  ENTER(driver);
  const auto region = find_allocation(ptr);
  for (unsigned i = 0; i < numAttributes; ++i) TRY(query(data[i], attributes[i], ptr, region.get()));
  return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void* value, CUpointer_attribute attribute, CUdeviceptr ptr) {
  ENTER(driver);
  const auto region = find_allocation(ptr);
  REQUIRE(region && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, INVALID_VALUE);
  REQUIRE(region->kind != Kind::vmm, NOT_SUPPORTED);
  region->sync_memops = *static_cast<const unsigned*>(value) != 0;
  return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr dptr, size_t size,
                                       CUmemRangeHandleType handleType, unsigned long long flags) {
  ENTER(context);
  REQUIRE(handleType == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, INVALID_VALUE);
  REQUIRE(dptr % page_size() == 0 && size % page_size() == 0, INVALID_VALUE);
  const bool over_pcie = flags == CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE;
  REQUIRE(flags == 0 || (over_pcie && injected_error("pcie_export", 1) == 0), NOT_SUPPORTED);
  const Extents extents = resolve(Vendor::cuda, dptr, size, true);
  REQUIRE(!extents.empty(), INVALID_VALUE);
  for (const Extent& extent : extents) {
    if (extent.region->kind == Kind::pool) crash("exporting pool memory crashes the driver");
    REQUIRE(has_dmabuf(extent.region->gpu), NOT_SUPPORTED);
    REQUIRE(extent.region->rdma_capable && extent.region->gpu == extents[0].region->gpu, INVALID_VALUE);
  }
  const int fd = export_dmabuf(extents, over_pcie);
  REQUIRE(fd >= 0, OPERATING_SYSTEM);
  return store(handle, fd);
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool_out, CUdevice dev) {
  ENTER(driver);
  REQUIRE(is_device(dev), INVALID_DEVICE);
  *pool_out = default_pool(dev);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* poolProps) {
  ENTER(driver);
  REQUIRE(poolProps->allocType == CU_MEM_ALLOCATION_TYPE_PINNED && is_device(poolProps->location.id),
          INVALID_VALUE);
  const CUdevice device = poolProps->location.id;
  *pool = create_pool({device, physical_gpu_of(device), poolProps->handleTypes, 1U << device});
  return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags* flags, CUmemoryPool memPool, CUmemLocation* location) {
  ENTER(driver);
  REQUIRE(memPool != nullptr, INVALID_VALUE);
  const bool allowed = (memPool->access >> location->id & 1) != 0;
  *flags = allowed ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* map, size_t count) {
  ENTER(driver);
  REQUIRE(pool != nullptr, INVALID_VALUE);
  TRY(change_access(pool->access, pool->physical_gpu, map, count));
  for (const auto& [base, region] : regions_of(Vendor::cuda)) {
    auto& allocation = static_cast<Allocation&>(*region);
    if (allocation.pool == pool) allocation.grant(pool->access);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  ENTER_RELEASE(driver);
  for (const auto& [base, region] : regions_of(Vendor::cuda)) {
    const auto& allocation = static_cast<Allocation&>(*region);
    REQUIRE(!allocation.imported || allocation.pool != pool, INVALID_VALUE);
  }
  REQUIRE(immortal<Pools>().created.erase(pool), INVALID_VALUE);
  count_live("pool", -1);
  return call.injected;
}

HOOKABLE(cuMemAllocAsync)(CUdeviceptr* dptr, size_t bytesize, CUstream hStream) {
  ENTER(context);
  REQUIRE(hStream = find_stream(hStream), INVALID_HANDLE);
  return allocate_on_device(dptr, bytesize, default_pool(hStream->context->device));
}

HOOKABLE(cuMemAllocFromPoolAsync)(CUdeviceptr* dptr, size_t bytesize, CUmemoryPool pool, CUstream hStream) {
  ENTER(context);
  REQUIRE(find_stream(hStream), INVALID_HANDLE);
  REQUIRE(pool != nullptr && !pool->imported, INVALID_VALUE);
  return allocate_on_device(dptr, bytesize, pool);
}

HOOKABLE(cuMemFreeAsync)(CUdeviceptr dptr, CUstream hStream) {
  ENTER_RELEASE(context);
  REQUIRE(hStream = find_stream(hStream), INVALID_HANDLE);
  const auto region = allocation_at(dptr);
  REQUIRE(region && (region->kind == Kind::pool || region->kind == Kind::device), INVALID_VALUE);
  release(*region);  // as the real driver, it waits for no other stream
  return call.injected;
}
