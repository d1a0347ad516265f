// Memory of other processes, by legacy IPC handles and from exported pools. VMM's is in vmm.cc.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "sim/core/sharing.h"
#include "sim/cuda/driver.h"

using namespace skua::sim;
using namespace skua::sim::cuda;

namespace {

// What a handle holds.
struct Exported {
  PagesName pages;
  std::uint64_t address;  // in its owner
  std::uint64_t length;
  std::uint32_t offset;  // in its pages
  int physical_gpu;
};
static_assert(sizeof(Exported) <= sizeof(CUipcMemHandle) &&
              sizeof(Exported) <= sizeof(CUmemPoolPtrExportData));

struct Import : Allocation {
  using Allocation::Allocation;

  Exported origin{};
  int references = 1;
};

template <class Handle>
CUresult describe(const Allocation& region, Handle* handle) {
  const Exported exported{name_pages(*region.pages), region.base, region.length,
                          static_cast<std::uint32_t>(region.offset), region.physical_gpu};
  *handle = {};
  std::memcpy(handle, &exported, sizeof exported);
  return CUDA_SUCCESS;
}

template <class Handle>
Exported read_handle(const Handle& handle) {
  Exported exported{};
  std::memcpy(&exported, &handle, sizeof exported);
  return exported;
}

CUresult map(const Exported& origin, CUmemoryPool pool, CUdeviceptr* address) {
  auto region = std::make_shared<Import>(pool != nullptr ? Kind::pool : Kind::device,
                                         pool != nullptr ? pool->device : current_context()->device);
  region->pages = import_pages(origin.pages);
  REQUIRE(region->pages, INVALID_VALUE);
  const std::uintptr_t start = reserve_addresses(region->pages->length, page_size());
  REQUIRE(start != 0, OUT_OF_MEMORY);
  region->origin = origin;
  region->offset = origin.offset;
  *address = region->base = start + origin.offset;
  region->length = origin.length;
  region->physical_gpu = origin.physical_gpu;
  region->pool = pool;
  region->context = pool != nullptr ? nullptr : current_context();
  region->imported = true;
  count_live("import", 1);
  add_region(region);
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuIpcGetMemHandle(CUipcMemHandle* pHandle, CUdeviceptr dptr) {
  ENTER(context);
  const auto region = find_allocation(dptr);
  REQUIRE(region && region->kind == Kind::device && !region->imported, INVALID_VALUE);
  return describe(*region, pHandle);
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* pdptr, CUipcMemHandle handle, unsigned Flags) {
  ENTER(context);
  const Exported origin = read_handle(handle);
  REQUIRE(Flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && !settings().no_import, INVALID_VALUE);
  REQUIRE(origin.pages.process != getpid(), INVALID_CONTEXT);
  REQUIRE(can_reach(current_context()->device, origin.physical_gpu), PEER_ACCESS_UNSUPPORTED);
  for (const auto& [base, region] : regions_of(Vendor::cuda)) {
    auto* open = dynamic_cast<Import*>(region.get());
    if (open == nullptr || open->context != current_context()) continue;
    const Exported& old = open->origin;
    if (old.pages.process != origin.pages.process) continue;
    if (old.address >= origin.address + origin.length || origin.address >= old.address + old.length) continue;
    REQUIRE(old.pages.serial == origin.pages.serial, ALREADY_MAPPED);
    ++open->references;
    *pdptr = base;
    return CUDA_SUCCESS;
  }
  return map(origin, nullptr, pdptr);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr) {
  ENTER_RELEASE(context);
  const auto open = std::dynamic_pointer_cast<Import>(allocation_at(dptr));
  REQUIRE(open && open->kind == Kind::device, INVALID_VALUE);
  if (open->references > 1) {
    --open->references;
  } else {
    free_after_work(open);
  }
  return call.injected;
}

CUresult cuMemPoolExportToShareableHandle(void* handle_out, CUmemoryPool pool,
                                          CUmemAllocationHandleType handleType, unsigned long long flags) {
  ENTER(driver);
  REQUIRE(handleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0, INVALID_VALUE);
  REQUIRE(pool != nullptr && (pool->handle_types & handleType) != 0, INVALID_VALUE);
  const int fd = memfd_create("skua-sim-pool", 0);
  static std::uint32_t last_name = 0;
  if (pool->name == 0) pool->name = static_cast<std::uint64_t>(getpid()) << 32 | ++last_name;
  REQUIRE(fd >= 0 && write(fd, pool, sizeof *pool) == sizeof *pool, OPERATING_SYSTEM);
  *static_cast<int*>(handle_out) = fd;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolImportFromShareableHandle(CUmemoryPool* pool_out, void* handle,
                                            CUmemAllocationHandleType handleType, unsigned long long flags) {
  ENTER(driver);
  REQUIRE(handleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0, INVALID_VALUE);
  CUmemPoolHandle_st pool;
  const auto fd = static_cast<int>(reinterpret_cast<std::intptr_t>(handle));
  REQUIRE(pread(fd, &pool, sizeof pool, 0) == sizeof pool && !settings().no_import, INVALID_VALUE);
  *pool_out = create_pool({.device = ordinal_of(pool.physical_gpu).value_or(0),
                           .physical_gpu = pool.physical_gpu,
                           .imported = true,
                           .name = pool.name});
  return CUDA_SUCCESS;
}

CUresult cuMemPoolExportPointer(CUmemPoolPtrExportData* shareData_out, CUdeviceptr ptr) {
  ENTER(driver);
  const auto region = allocation_at(ptr);
  REQUIRE(region && region->kind == Kind::pool && region->handle_types != 0, INVALID_VALUE);
  return describe(*region, shareData_out);
}

CUresult cuMemPoolImportPointer(CUdeviceptr* ptr_out, CUmemoryPool pool, CUmemPoolPtrExportData* shareData) {
  ENTER(driver);
  REQUIRE(pool != nullptr && pool->imported, INVALID_VALUE);
  const Exported origin = read_handle(*shareData);
  for (const auto& [base, region] : regions_of(Vendor::cuda)) {
    const auto* open = dynamic_cast<Import*>(region.get());
    if (open == nullptr || open->pool != pool || open->origin.address != origin.address) continue;
    *ptr_out = base;  // and no count is kept
    return CUDA_SUCCESS;
  }
  TRY(map(origin, pool, ptr_out));
  allocation_at(*ptr_out)->grant(pool->access);
  return CUDA_SUCCESS;
}
