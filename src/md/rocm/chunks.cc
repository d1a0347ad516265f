#include "md/rocm/chunks.h"

#include "md/rocm/sharing.h"

namespace skua::md::rocm {
namespace {

// Values of hsa_amd_pointer_type_t that ROCm 6.3's header lacks.
constexpr int kReservation = 5;
constexpr int kMappedChunk = 6;

constexpr std::size_t kGranule = 4096;

// A handle is the address of an object in ROCr's table of memory, which holds its owner and user data.
void* address_of(const ChunkHandle& chunk) { return reinterpret_cast<void*>(chunk.handle.handle); }

int type_of(const hsa_amd_pointer_info_t& info) { return static_cast<int>(info.type); }

}  // namespace

bool may_be_vmm(const hsa_amd_pointer_info_t& info) {
  return info.type == HSA_EXT_POINTER_TYPE_UNKNOWN || type_of(info) == kReservation ||
         type_of(info) == kMappedChunk;
}

ChunkHandle::ChunkHandle(const Driver& driver, std::uintptr_t base) : driver_(driver) {
  const std::lock_guard lock(vmm_handles_mutex);
  if (driver.hsa_amd_vmem_retain_alloc_handle(&handle, reinterpret_cast<void*>(base)) != HSA_STATUS_SUCCESS)
    handle = {};
}

ChunkHandle::~ChunkHandle() {
  if (!*this) return;
  const std::lock_guard lock(vmm_handles_mutex);
  driver_.hsa_amd_vmem_handle_release(handle);
}

std::optional<Allocation> Chunks::find(std::uintptr_t address) {
  std::shared_lock lock(mutex_);
  const auto below = chunks_.lower_bound(address);
  if (below == chunks_.end() || address - below->first >= below->second.allocation.length)
    return std::nullopt;
  const Chunk chunk = below->second;
  lock.unlock();
  if (is_current(chunk)) return chunk.allocation;
  const std::lock_guard writing(mutex_);
  const auto stale = chunks_.find(chunk.allocation.base);
  if (stale != chunks_.end() && stale->second.allocation.id == chunk.allocation.id) chunks_.erase(stale);
  return std::nullopt;
}

bool Chunks::is_current(const Chunk& chunk) const {
  const Allocation& allocation = chunk.allocation;
  const ChunkHandle handle(driver_, allocation.base);
  return handle && driver_.pointer_info(address_of(handle)).userData == chunk.tag &&
         reaches(allocation.device, allocation.base + allocation.length - 1);
}

// The query takes the address just past a chunk for part of it, so it is never given a chunk's first byte.
bool Chunks::reaches(int gpu, std::uintptr_t address) const {
  hsa_access_permission_t access = HSA_ACCESS_PERMISSION_NONE;
  return driver_.hsa_amd_vmem_get_access(reinterpret_cast<void*>(address | 1), &access,
                                         agents_.gpus[gpu].agent) == HSA_STATUS_SUCCESS &&
         access != HSA_ACCESS_PERMISSION_NONE;
}

std::optional<int> Chunks::user_of(std::uintptr_t address, std::optional<int> preferred) const {
  if (preferred && reaches(*preferred, address)) return preferred;
  for (int gpu = 0; gpu < static_cast<int>(agents_.gpus.size()); ++gpu) {
    if (reaches(gpu, address)) return gpu;
  }
  return std::nullopt;
}

// A chunk starts where a handle can be had. ROCm 6 describes only its reservation, and 7.2 only its length.
void Chunks::measure(Allocation& chunk, std::uintptr_t address, const hsa_amd_pointer_info_t& info) const {
  const bool knows_length = type_of(info) == kMappedChunk;
  const std::uintptr_t lowest =
      knows_length ? address - info.sizeInBytes : reinterpret_cast<std::uintptr_t>(info.agentBaseAddress);
  chunk.base = address / kGranule * kGranule;
  std::uintptr_t end = chunk.base + kGranule;
  while (chunk.base > lowest && !ChunkHandle(driver_, chunk.base)) chunk.base -= kGranule;
  while (!knows_length && end < lowest + info.sizeInBytes && !ChunkHandle(driver_, end) &&
         reaches(chunk.device, end))
    end += kGranule;
  chunk.length = knows_length ? info.sizeInBytes : end - chunk.base;
}

std::optional<Allocation> Chunks::discover(std::uintptr_t address, const hsa_amd_pointer_info_t& info) {
  if (driver_.hsa_amd_vmem_get_access == nullptr) return std::nullopt;
  const auto user = user_of(address, std::nullopt);
  if (!user) return std::nullopt;
  // Two threads that meet a new chunk must agree on its id and its tag.
  const std::lock_guard one_at_a_time(discovery_);
  if (auto known = find(address)) return known;
  Allocation allocation{.runtime = &runtime_, .id = ids_.new_id(), .device = *user, .kind = MemoryKind::vmm};
  measure(allocation, address, info);
  const ChunkHandle handle(driver_, allocation.base);
  if (!handle) {
    warn_of_unclassified(reinterpret_cast<void*>(address), "ROCr gives no handle for this VMM memory");
    return std::nullopt;
  }
  hsa_amd_pointer_info_t memory = driver_.pointer_info(address_of(handle));
  if (memory.userData == nullptr) {
    driver_.hsa_amd_pointer_info_set_userdata(address_of(handle), reinterpret_cast<void*>(allocation.id));
    memory = driver_.pointer_info(address_of(handle));
  }
  const auto owner = agents_.index_of(memory.agentOwner);
  allocation.device = user_of(address, owner).value_or(*user);
  allocation.context = agents_.gpus[allocation.device].agent.handle;
  // Without a tag a key could outlive its memory.
  allocation.rdma_capable = memory.userData != nullptr && owner == allocation.device;
  allocation.shareable = allocation.rdma_capable && can_share(driver_);

  const std::lock_guard lock(mutex_);
  auto stale = chunks_.lower_bound(allocation.base + allocation.length - 1);
  while (stale != chunks_.end() && stale->first + stale->second.allocation.length > allocation.base)
    stale = chunks_.erase(stale);
  chunks_.emplace(allocation.base, Chunk{allocation, memory.userData});
  return allocation;
}

bool Chunks::is_out_of_use(std::uintptr_t address, const hsa_amd_pointer_info_t& info) const {
  if (info.type == HSA_EXT_POINTER_TYPE_UNKNOWN) return true;
  hsa_access_permission_t access = HSA_ACCESS_PERMISSION_NONE;
  return driver_.hsa_amd_vmem_get_access != nullptr &&
         driver_.hsa_amd_vmem_get_access(reinterpret_cast<void*>(address | 1), &access,
                                         agents_.gpus.front().agent) == HSA_STATUS_SUCCESS;
}

}  // namespace skua::md::rocm
