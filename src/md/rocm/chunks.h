#pragma once

#include <map>
#include <mutex>
#include <shared_mutex>

#include "md/gpu/runtime.h"
#include "md/rocm/agents.h"
#include "md/rocm/allocation_ids.h"
#include "md/rocm/driver.h"

// Memory from hipMemMap, and in ROCm 7 from hipMallocAsync.
namespace skua::md::rocm {

// For an address that the runtime knows. ROCm 6.3 calls VMM memory unknown, 6.4 a reservation, and 7.2 has a
// type for it.
bool may_be_vmm(const hsa_amd_pointer_info_t& info);

// A reference to the physical memory of the chunk that is mapped at exactly `base`, if there is one.
class ChunkHandle {
 public:
  ChunkHandle(const Driver& driver, std::uintptr_t base);
  ChunkHandle(const ChunkHandle&) = delete;
  ChunkHandle& operator=(const ChunkHandle&) = delete;
  ~ChunkHandle();

  explicit operator bool() const { return handle.handle != 0; }

  hsa_amd_vmem_alloc_handle_t handle{};

 private:
  const Driver& driver_;
};

// The mapped chunks that skua has seen. ROCr reports no unmapping and reuses its handles, so each chunk's
// physical memory gets a tag, which goes with that memory and is checked at each use.
class Chunks {
 public:
  Chunks(Runtime& runtime, const Driver& driver, const Agents& agents, AllocationIds& ids)
      : runtime_(runtime), driver_(driver), agents_(agents), ids_(ids) {}

  // The known chunk that holds `address`, if it is still mapped there.
  std::optional<Allocation> find(std::uintptr_t address);

  // Empty where nothing is mapped that a GPU may use.
  std::optional<Allocation> discover(std::uintptr_t address, const hsa_amd_pointer_info_t& info);

  // For an address at which discover() found nothing: whether it is VMM memory all the same. In ROCm 7
  // managed memory is a reservation too.
  bool is_out_of_use(std::uintptr_t address, const hsa_amd_pointer_info_t& info) const;

 private:
  struct Chunk {
    Allocation allocation;
    void* tag;  // null where the runtime takes none
  };

  bool is_current(const Chunk& chunk) const;
  bool reaches(int gpu, std::uintptr_t address) const;
  std::optional<int> user_of(std::uintptr_t address, std::optional<int> preferred) const;
  void measure(Allocation& chunk, std::uintptr_t address, const hsa_amd_pointer_info_t& info) const;

  Runtime& runtime_;
  const Driver& driver_;
  const Agents& agents_;
  AllocationIds& ids_;
  std::mutex discovery_;
  std::shared_mutex mutex_;
  std::map<std::uintptr_t, Chunk, std::greater<>> chunks_;  // by base; they never overlap
};

}  // namespace skua::md::rocm
