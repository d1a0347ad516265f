// Pool allocations, locked memory, copies and dma-bufs.
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "sim/core/dmabuf.h"
#include "sim/rocm/hsa.h"

using namespace skua::sim;
using namespace skua::sim::rocm;

namespace {

// The runtime carves allocations out of larger blocks, and exports the whole block.
constexpr std::size_t kPagesBeforeAllocation = 3;

struct Allocation : Region {
  Allocation(Kind kind, int gpu)
      : Region(Vendor::rocm, kind, gpu), reachable_from(gpu == kCpu ? ~0U : 1U << gpu) {}

  struct Callback {
    void* address;
    hsa_amd_deallocation_callback_t function;
    void* data;
  };
  std::vector<Callback> callbacks;
  std::uint32_t reachable_from;  // a set of GPUs
  int locks = 1;
  bool coarse = true;
  bool being_freed = false;
};

// Locked memory has an address of its own on the GPU, under which it is listed as a region.
auto& locks() { return immortal<std::vector<std::shared_ptr<Allocation>>>(); }

std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

std::shared_ptr<Allocation> find_allocation(const void* pointer) {
  return std::static_pointer_cast<Allocation>(find_region(Vendor::rocm, address_of(pointer)));
}

std::shared_ptr<Allocation> find_pool_allocation(const void* pointer) {
  auto region = find_allocation(pointer);
  return region && region->kind != Kind::registered && !region->being_freed ? region : nullptr;
}

std::shared_ptr<Allocation> find_lock(const void* host) {
  for (const auto& lock : locks()) {
    if (address_of(host) - address_of(lock->pages->bytes) < lock->length) return lock;
  }
  return nullptr;
}

Extents reach(int gpu, const void* pointer, std::size_t length) {
  Extents extents = resolve(Vendor::rocm, address_of(pointer), length);
  if (gpu == kCpu && !is_device_address(address_of(pointer))) {
    return extents.empty() ? pageable(Vendor::rocm, address_of(pointer), length) : extents;
  }
  if (gpu == kCpu || extents.empty() || (find_allocation(pointer)->reachable_from >> gpu & 1) == 0) {
    crash("memory access fault: a copy's range is not mapped for the agent that runs it");
  }
  return extents;
}

Extents anywhere(const void* pointer, std::size_t length) {
  const auto region = find_allocation(pointer);
  return reach(region && region->kind == Kind::device ? region->gpu : kCpu, pointer, length);
}

}  // namespace

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t memory_pool, size_t size, uint32_t,
                                          void** ptr) {
  ENTER();
  REQUIRE(is_pool(memory_pool), INVALID_REGION);
  REQUIRE(size > 0 && ptr != nullptr, INVALID_ARGUMENT);
  REQUIRE(size <= kMemorySize, INVALID_ALLOCATION);
  const int gpu = gpu_of(memory_pool.handle);
  auto region = std::make_shared<Allocation>(gpu == kCpu ? Kind::host : Kind::device, gpu);
  region->length = size;
  region->offset = gpu == kCpu ? 0 : kPagesBeforeAllocation * page_size();
  region->pages = (gpu == kCpu ? allocate_host_pages
                               : allocate_device_pages)(region->offset + round_up(size, page_size()));
  REQUIRE(region->pages, OUT_OF_RESOURCES);
  region->base = gpu == kCpu ? address_of(region->pages->bytes)
                             : reserve_addresses(size, size < kLargePage ? page_size() : kLargePage);
  REQUIRE(region->base != 0, OUT_OF_RESOURCES);
  region->coarse = is_coarse(memory_pool);
  region->rdma_capable = gpu != kCpu && has_gdr(gpu);
  add_region(region);
  return store(ptr, reinterpret_cast<void*>(region->base));
}

hsa_status_t hsa_amd_memory_pool_free(void* ptr) {
  std::shared_ptr<Allocation> region;
  hsa_status_t injected = HSA_STATUS_SUCCESS;
  {
    ENTER_RELEASE();
    if (ptr == nullptr) return call.injected;
    region = find_pool_allocation(ptr);
    REQUIRE(region && region->base == address_of(ptr), INVALID_ALLOCATION);
    region->being_freed = true;
    injected = call.injected;
  }
  for (const auto& callback : region->callbacks) callback.function(callback.address, callback.data);

  const Lock lock;
  count_live("callback", -static_cast<long>(region->callbacks.size()));
  if (region->kind == Kind::device) release_addresses(region->base);
  remove_region(*region);
  region.reset();
  return injected;
}

hsa_status_t hsa_amd_register_deallocation_callback(void* ptr, hsa_amd_deallocation_callback_t callback,
                                                    void* user_data) {
  ENTER();
  REQUIRE(ptr != nullptr && callback != nullptr, INVALID_ARGUMENT);
  const auto region = find_pool_allocation(ptr);
  REQUIRE(region, INVALID_ALLOCATION);
  region->callbacks.push_back({ptr, callback, user_data});
  count_live("callback", 1);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_lock(void* host_ptr, size_t size, hsa_agent_t* agents, int num_agent,
                                 void** agent_ptr) {
  ENTER();
  REQUIRE(host_ptr != nullptr && size > 0 && agent_ptr != nullptr, INVALID_ARGUMENT);
  if (agents != nullptr || num_agent != 0) crash("the imitation of HSA locks memory for all GPUs only");
  if (is_device_address(address_of(host_ptr)) || find_allocation(host_ptr)) return HSA_STATUS_ERROR;
  for (const auto& lock : locks()) {
    if (lock->pages->bytes != host_ptr || lock->length != size) continue;
    ++lock->locks;
    return store(agent_ptr, reinterpret_cast<void*>(lock->base));
  }
  auto region = std::make_shared<Allocation>(Kind::registered, kCpu);
  region->coarse = false;
  const std::size_t skew = address_of(host_ptr) % page_size();
  const std::uintptr_t start = reserve_addresses(skew + size, page_size());
  REQUIRE(start != 0, OUT_OF_RESOURCES);
  region->base = start + skew;
  region->length = size;
  region->pages = borrow_host_pages(host_ptr, size);
  add_region(region);
  locks().insert(locks().begin(), region);
  return store(agent_ptr, reinterpret_cast<void*>(region->base));
}

hsa_status_t hsa_amd_memory_unlock(void* host_ptr) {
  ENTER_RELEASE();
  const auto lock = std::find_if(locks().begin(), locks().end(),
                                 [&](const auto& region) { return region->pages->bytes == host_ptr; });
  if (lock == locks().end()) crash("memory that is not locked was unlocked");  // as in ROCm 7.2
  if (--(*lock)->locks != 0) return call.injected;
  release_addresses((*lock)->base / page_size() * page_size());
  remove_region(**lock);
  locks().erase(lock);
  return call.injected;
}

hsa_status_t hsa_amd_pointer_info(const void* ptr, hsa_amd_pointer_info_t* info, void* (*alloc)(size_t),
                                  uint32_t* num_agents_accessible, hsa_agent_t** accessible) {
  ENTER();
  REQUIRE(ptr != nullptr && info != nullptr && info->size > 0, INVALID_ARGUMENT);
  auto region = find_allocation(ptr);
  if (!region) region = find_lock(ptr);
  hsa_amd_pointer_info_t full{};
  full.size = std::min<std::uint32_t>(info->size, sizeof full);
  std::memcpy(info, &full, full.size);
  if (!region || region->being_freed) return HSA_STATUS_SUCCESS;

  full.type = region->kind == Kind::registered ? HSA_EXT_POINTER_TYPE_LOCKED : HSA_EXT_POINTER_TYPE_HSA;
  full.agentBaseAddress = reinterpret_cast<void*>(region->base);
  full.hostBaseAddress = region->on_host() ? region->pages->bytes : full.agentBaseAddress;
  full.sizeInBytes = region->length;
  full.agentOwner = agent_of(region->gpu);
  full.global_flags = region->coarse ? HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED
                                     : HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED;
  std::memcpy(info, &full, full.size);
  if (alloc == nullptr || num_agents_accessible == nullptr || accessible == nullptr)
    return HSA_STATUS_SUCCESS;
  *accessible = static_cast<hsa_agent_t*>(alloc(settings().rocm_gpus * sizeof(hsa_agent_t)));
  REQUIRE(*accessible != nullptr, OUT_OF_RESOURCES);
  *num_agents_accessible = 0;
  for (int gpu = 0; gpu < settings().rocm_gpus; ++gpu) {
    if ((region->reachable_from >> gpu & 1) != 0) (*accessible)[(*num_agents_accessible)++] = agent_of(gpu);
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_async_copy(void* dst, hsa_agent_t dst_agent, const void* src,
                                       hsa_agent_t src_agent, size_t size, uint32_t num_dep_signals,
                                       const hsa_signal_t*, hsa_signal_t completion_signal) {
  ENTER();
  REQUIRE(dst != nullptr && src != nullptr && completion_signal.handle != 0, INVALID_ARGUMENT);
  REQUIRE(is_agent(dst_agent) && is_agent(src_agent), INVALID_AGENT);
  REQUIRE(find_signal(completion_signal), INVALID_SIGNAL);
  if (num_dep_signals != 0) crash("in the imitation of HSA no copy waits for a signal");
  if (size == 0) return HSA_STATUS_SUCCESS;  // and the signal stays as it is

  const int gpu = gpu_of(gpu_of(src_agent.handle) != kCpu ? src_agent.handle : dst_agent.handle);
  auto work = std::make_shared<Work>();
  work->add_copy(reach(gpu, dst, size), reach(gpu, src, size));
  work->then = [completion_signal](bool succeeded) {
    const auto value = find_signal(completion_signal);
    if (!value) crash("a signal was destroyed under a copy in flight");
    *value = succeeded ? *value - 1 : -1;
  };
  submit(work);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_memory_copy(void* dst, const void* src, size_t size) {
  ENTER();
  REQUIRE(dst != nullptr && src != nullptr, INVALID_ARGUMENT);
  if (size > 0) std::memmove(anywhere(dst, size)[0].bytes(), anywhere(src, size)[0].bytes(), size);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_portable_export_dmabuf(const void* ptr, size_t size, int* dmabuf, uint64_t* offset) {
  ENTER();
  REQUIRE(ptr != nullptr && size > 0 && dmabuf != nullptr && offset != nullptr, INVALID_ARGUMENT);
  const auto region = find_pool_allocation(ptr);
  REQUIRE(region && size <= round_up(region->end(), page_size()) - address_of(ptr), INVALID_ALLOCATION);
  REQUIRE(region->kind == Kind::device && has_dmabuf(region->gpu), INVALID_AGENT);
  const int fd = export_dmabuf({{region, 0, region->pages->length}});
  REQUIRE(fd >= 0, OUT_OF_RESOURCES);
  *dmabuf = fd;
  *offset = region->offset + address_of(ptr) - region->base;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_portable_close_dmabuf(int dmabuf) {
  const Call<hsa_status_t> call(__func__, HSA_STATUS_ERROR_RESOURCE_FREE);
  REQUIRE(close(dmabuf) == 0, RESOURCE_FREE);
  return call.injected;
}
