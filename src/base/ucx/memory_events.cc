#include "base/ucx/memory_events.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <ucm/api/ucm.h>
#include <ucs/config/global_opts.h>
#include <ucs/datastruct/list.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <thread>

#include "base/file_descriptor.h"
#include "base/ucx/older.h"
#include "base/ucx/version.h"

namespace skua::ucx {

// libucm's ucm_reloc_patch_t, whose header is not installed.
struct RelocationPatch {
  const char* symbol;
  void* replacement;
  void* previous = nullptr;
  ucs_list_link_t link{};
  char** spared_libraries = nullptr;
};
extern "C" ucs_status_t ucm_reloc_modify(RelocationPatch* patch);
extern "C" ucs_status_t ucm_bistro_patch(void* function, void* replacement, const char* name, void** original,
                                         void** restore_point);

namespace {

// A newer UCX writes more than an older header declares.
using CacheEntry = std::array<ucs_memory_info_t, 2>;

std::atomic<FreedRangeListener> free_listener;
thread_local bool is_reporting_free = false;

// Two UCXs that hook a driver at once crash: one makes a page read-only again while the other patches it.
// Each has its own copy of skua, so the lock is the kernel's.
class HookInstallationLock {
 public:
  HookInstallationLock() {
    // Bounded, since the holder may need the dynamic linker's lock, which our caller may hold.
    for (int tries = 2000;
         tries != 0 && flock(process_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; --tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  ~HookInstallationLock() { flock(process_.get(), LOCK_UN); }

 private:
  FileDescriptor process_{open("/proc/self", O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
};

std::uint8_t flags_of(const MemoryRange& range) { return range.registrable ? abi::kMemoryIsRegistrable : 0; }

void remember(const MemoryRange& range) {
  const auto* base = reinterpret_cast<const void*>(range.base);
  if (runs_since(22)) {
    update_memtype_cache(base, range.length, to_running(range.type), range.device, flags_of(range));
  } else {
    update_memtype_cache_until21(base, range.length, to_running(range.type), range.device);
  }
}

}  // namespace

void report_free(const MemoryRange& range) {
  ucm_event_t event{};
  event.mem_type.address = reinterpret_cast<void*>(range.base);
  event.mem_type.size = range.length;
  event.mem_type.mem_type = to_running(range.type);
  ucm_event_enter();
  is_reporting_free = true;
  ucm_event_dispatch(UCM_EVENT_MEM_TYPE_FREE, &event);
  is_reporting_free = false;
  ucm_event_leave();
}

void watch_gpu_frees(FreedRangeListener listener) {
  free_listener = listener;
  const ucm_event_callback_t tell = [](ucm_event_type_t, ucm_event_t* event, void*) {
    const auto begin = reinterpret_cast<std::uintptr_t>(event->mem_type.address);
    free_listener.load()(begin, begin + event->mem_type.size, is_reporting_free);
  };
  ucm_set_event_handler(UCM_EVENT_MEM_TYPE_FREE | UCM_EVENT_FLAG_NO_INSTALL, 0, tell, nullptr);
}

void announce_gpu_free(std::uintptr_t begin, std::uintptr_t end) {
  if (const FreedRangeListener listener = free_listener) listener(begin, end, false);
}

bool is_split_in_cache(std::uintptr_t base, std::size_t length) {
  CacheEntry found{};
  return ucs_memtype_cache_lookup(reinterpret_cast<const void*>(base), length, found.data()) == UCS_OK &&
         from_running(found[0].type) == UCS_MEMORY_TYPE_UNKNOWN;
}

void describe_memory(const MemoryRange& range, abi::MemoryAttributes& attributes) {
  const auto wanted = [&](std::uint64_t field) { return (attributes.field_mask & field) != 0; };
  if (wanted(UCT_MD_MEM_ATTR_FIELD_MEM_TYPE)) attributes.mem_type = to_running(range.type);
  if (wanted(UCT_MD_MEM_ATTR_FIELD_SYS_DEV)) attributes.sys_dev = range.device;
  if (wanted(UCT_MD_MEM_ATTR_FIELD_BASE_ADDRESS))
    attributes.base_address = reinterpret_cast<void*>(range.base);
  if (wanted(UCT_MD_MEM_ATTR_FIELD_ALLOC_LENGTH)) attributes.alloc_length = range.length;
  if (runs_since(22) && abi::has_field(attributes.field_mask, abi::FlaggedMemoryAttributes::kFlags))
    static_cast<abi::FlaggedMemoryAttributes&>(attributes).mem_flags = flags_of(range);
  remember(range);
}

// A wheel may have renamed the module, and another UCX in the process may have one of its own.
bool has_module(const std::string& name) {
  for (const std::string& file : loaded_libraries(name)) {
    if (file.find(name, file.rfind('/') + 1) == std::string::npos) break;
    void* module = dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (module == nullptr) continue;
    const bool ours = dlsym(module, "ucm_event_dispatch") == reinterpret_cast<void*>(&ucm_event_dispatch);
    dlclose(module);
    if (ours) return true;
  }
  return false;
}

bool hooks_are_live(const std::string& vendor) {
  // UCX loads and installs its hook modules when somebody first subscribes.
  constexpr int kEvents = UCM_EVENT_MEM_TYPE_ALLOC | UCM_EVENT_MEM_TYPE_FREE;
  const ucm_event_callback_t ignore = [](ucm_event_type_t, ucm_event_t*, void*) {};
  const HookInstallationLock lock;
  if (ucm_set_event_handler(kEvents, 0, ignore, nullptr) != UCS_OK) return false;
  ucm_unset_event_handler(kEvents, ignore, nullptr);
  // UCX reports success in any mode, but only patched code sees calls through dlsym or a static CUDA runtime.
  if (vendor == "cuda" && !may_patch_cuda()) return false;
  return has_module("ucm_" + vendor);
}

void disable_memory_type_cache() {
  ucs_global_opts_set_value("MEMTYPE_CACHE", "n");
  // If the cache exists already and is empty, UCP's short path takes all memory for the host's regardless.
  remember({.base = 0, .length = 1, .type = UCS_MEMORY_TYPE_UNKNOWN});
}

void report_allocation(const MemoryRange& range) { remember(range); }

bool watch_mappings(MappingListener listener) {
  const HookInstallationLock lock;
  CacheEntry ignored{};
  ucs_memtype_cache_lookup(nullptr, 1, ignored.data());
  const ucm_event_callback_t forward = [](ucm_event_type_t, ucm_event_t* event, void* to) {
    reinterpret_cast<MappingListener>(to)(event->mmap.prot, event->mmap.flags, event->mmap.fd);
  };
  constexpr int kAfterTheCall = 1000;
  return ucm_set_event_handler(UCM_EVENT_MMAP, kAfterTheCall, forward, reinterpret_cast<void*>(listener)) ==
         UCS_OK;
}

bool redirect_calls(const char* symbol, void* replacement) {
  // UCX keeps it, for the libraries that are loaded later.
  return ucm_reloc_modify(new RelocationPatch{symbol, replacement}) == UCS_OK;
}

bool may_hook() { return ucm_global_opts.enable_events != 0; }

bool may_patch_cuda() {
  return may_hook() && abi::has_field(ucm_global_opts.cuda_hook_modes, UCM_MMAP_HOOK_BISTRO);
}

bool patch_function(const char* name, void* function, void* replacement, void** original) {
  const HookInstallationLock lock;
  return ucm_bistro_patch(function, replacement, name, original, nullptr) == UCS_OK;
}

ucs_sys_device_t add_gpu_to_topology(const std::string& pci_address, int index) {
  constexpr unsigned kNamePriority = 10;
  ucs_sys_bus_id_t bus{};
  // NOLINTNEXTLINE(cert-err34-c): a driver wrote it
  if (std::sscanf(pci_address.c_str(), "%hx:%hhx:%hhx.%hhx", &bus.domain, &bus.bus, &bus.slot,
                  &bus.function) != 4) {
    return UCS_SYS_DEVICE_ID_UNKNOWN;
  }
  ucs_sys_device_t device = UCS_SYS_DEVICE_ID_UNKNOWN;
  const ucs_status_t status = runs_since(22)
                                  ? ucs_topo_find_device_by_bus_id_and_user_value(&bus, index, &device)
                                  : ucs_topo_find_device_by_bus_id(&bus, &device);
  if (status != UCS_OK) return UCS_SYS_DEVICE_ID_UNKNOWN;
  ucs_topo_sys_device_set_name(device, fmt::format("GPU{}", index).c_str(), kNamePriority);
  return device;
}

bool has_data_direct_nic(ucs_sys_device_t gpu) {
  return ucs_topo_device_has_sibling != nullptr && ucs_topo_device_has_sibling(gpu) != 0;
}

}  // namespace skua::ucx
