#include "md/rocm/watch.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>

#include "base/log.h"
#include "base/ucx/memory_events.h"
#include "md/gpu/vendors.h"
#include "md/rocm/driver.h"
#include "md/rocm/vendor.h"

namespace skua::md::rocm {
namespace {

constexpr unsigned kDrmMajor = 226;

std::atomic<bool> start_will_be_seen = false;
std::atomic<bool> start_was_seen = false;
bool ucx_has_hooks = false;

bool has_kfd() {
  static const bool usable = access("/dev/kfd", R_OK | W_OK) == 0;
  return usable;
}

// From now on a miss in UCX's memory-type cache may be GPU memory.
void note_start() {
  if (!start_was_seen.exchange(true) && !ucx_has_hooks) ucx::disable_memory_type_cache();
}

// Only a render node's mapping may lead to an allocation here, for the others may be malloc's.
void note_mapping(int protection, int flags, int descriptor) {
  if (protection == PROT_NONE && HostPages::generation() != 0) ++HostPages::reservations;
  if (descriptor < 0 || (flags & MAP_FIXED) == 0 || start_was_seen) return;
  struct stat file {};
  if (fstat(descriptor, &file) == 0 && S_ISCHR(file.st_mode) && major(file.st_rdev) == kDrmMajor)
    note_start();
}

const Driver& hooked_driver() {
  static const Driver& driver = *[] {
    auto* loaded = new Driver;
    static_cast<void>(loaded->load());  // the caller of a hook has linked it
    return loaded;
  }();
  return driver;
}

// UCX's own domain may be asked first, and would call the range host memory. So the cache gets the answer.
hsa_status_t set_access(void* start, std::size_t length, const hsa_amd_memory_access_desc_t* agents,
                        std::size_t count) noexcept {
  const hsa_status_t status = hooked_driver().hsa_amd_vmem_set_access(start, length, agents, count);
  const auto& runtime = runtime_of(kVendor);
  const bool is_open = runtime && (*runtime)->allocation_id(start) != 0;  // access may have been taken away
  if (const auto chunk = is_open ? (*runtime)->classify(start) : std::nullopt) {
    const auto gpu =
        ucx::add_gpu_to_topology((*runtime)->devices()[chunk->device].pci_address, chunk->device);
    ucx::report_allocation({chunk->base, length, UCS_MEMORY_TYPE_ROCM, gpu, false});
  }
  return status;
}

hsa_status_t unmap(void* start, std::size_t length) noexcept {
  const auto begin = reinterpret_cast<std::uintptr_t>(start);
  ucx::announce_gpu_free(begin, begin + length);
  std::unique_lock lock(vmm_handles_mutex);
  const hsa_status_t status = hooked_driver().hsa_amd_vmem_unmap(start, length);
  lock.unlock();
  if (status == HSA_STATUS_SUCCESS) ucx::report_free({begin, length, UCS_MEMORY_TYPE_ROCM});
  return status;
}

bool redirect_unmaps() {
  static const bool redirected = ucx::redirect_calls("hsa_amd_vmem_unmap", reinterpret_cast<void*>(unmap));
  return redirected;
}

// UCX's hooks see only what comes from a pool.
bool extend_hooks_to_vmm() {
  return ucx::hooks_are_live(kVendor.name) &&
         ucx::redirect_calls("hsa_amd_vmem_set_access", reinterpret_cast<void*>(set_access)) &&
         redirect_unmaps();
}

void start_watching() {
  ucx_has_hooks = extend_hooks_to_vmm();
  const bool sees_mappings = has_kfd() && ucx::watch_mappings(note_mapping);
  if (!ucx_has_hooks && !sees_mappings) {
    log::diag("UCX has no allocation hooks for rocm here (libucm_rocm), so each buffer costs a driver query");
    ucx::disable_memory_type_cache();
  }
  if (runtime_is_started()) note_start();
  start_will_be_seen = sees_mappings;
  // With this setting ROCr reserves all its addresses at the start.
  if (sees_mappings && std::getenv("HSA_RESERVE_SVM") == nullptr) HostPages::reservations = 1;
}

}  // namespace

bool awaits_start() {
  return has_kfd() && ((start_will_be_seen && !start_was_seen) || !runtime_is_started());
}

// Other memory has a callback of ROCr's.
void hook_frees() {
  if (ucx::may_hook()) redirect_unmaps();
}

void watch_allocations() {
  static std::once_flag once;
  std::call_once(once, start_watching);
}

}  // namespace skua::md::rocm
