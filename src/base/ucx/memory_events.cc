#include "base/ucx/memory_events.h"

#include <dlfcn.h>
#include <ucm/api/ucm.h>
#include <ucs/config/global_opts.h>

#include <cstdio>

#include "base/result.h"

#if SKUA_UCX_SINCE(22)
// An older UCX must still load this library, to be told that it is the wrong one.
#pragma weak ucs_topo_find_device_by_bus_id_and_user_value
#endif

namespace skua::ucx {
namespace {

void remember(const MemoryRange& range) {
  const auto* base = reinterpret_cast<const void*>(range.base);
#if SKUA_UCX_SINCE(22)
  ucs_memtype_cache_update(base, range.length, range.type, range.device,
                           range.registrable ? UCS_MEM_FLAG_REGISTRABLE : 0);
#else
  ucs_memtype_cache_update(base, range.length, range.type, range.device);
#endif
}

}  // namespace

void report_free(const MemoryRange& range) {
  ucm_event_t event{};
  event.mem_type.address = reinterpret_cast<void*>(range.base);
  event.mem_type.size = range.length;
  event.mem_type.mem_type = range.type;
  ucm_event_enter();
  ucm_event_dispatch(UCM_EVENT_MEM_TYPE_FREE, &event);
  ucm_event_leave();
}

void describe_memory(const MemoryRange& range, abi::MemoryAttributes& attributes) {
  const auto wanted = [&](std::uint64_t field) { return (attributes.field_mask & field) != 0; };
  if (wanted(UCT_MD_MEM_ATTR_FIELD_MEM_TYPE)) attributes.mem_type = range.type;
  if (wanted(UCT_MD_MEM_ATTR_FIELD_SYS_DEV)) attributes.sys_dev = range.device;
  if (wanted(UCT_MD_MEM_ATTR_FIELD_BASE_ADDRESS))
    attributes.base_address = reinterpret_cast<void*>(range.base);
  if (wanted(UCT_MD_MEM_ATTR_FIELD_ALLOC_LENGTH)) attributes.alloc_length = range.length;
#if SKUA_UCX_SINCE(22)
  if (abi::has_field(attributes.field_mask, abi::FlaggedMemoryAttributes::kFlags)) {
    static_cast<abi::FlaggedMemoryAttributes&>(attributes).mem_flags =
        range.registrable ? UCS_MEM_FLAG_REGISTRABLE : 0;
  }
#endif
  remember(range);
}

bool hooks_are_live(const std::string& vendor) {
  // UCX loads and installs its hook modules when somebody first subscribes.
  constexpr int kEvents = UCM_EVENT_MEM_TYPE_ALLOC | UCM_EVENT_MEM_TYPE_FREE;
  const ucm_event_callback_t ignore = [](ucm_event_type_t, ucm_event_t*, void*) {};
  if (ucm_set_event_handler(kEvents, 0, ignore, nullptr) != UCS_OK) return false;
  ucm_unset_event_handler(kEvents, ignore, nullptr);
  // UCX reports success in any mode, but only patched code sees calls through dlsym or a static CUDA runtime.
  if (vendor == "cuda" && !abi::has_field(ucm_global_opts.cuda_hook_modes, UCM_MMAP_HOOK_BISTRO))
    return false;
  void* module = dlopen(fmt::format("libucm_{}.so.0", vendor).c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (module != nullptr) dlclose(module);
  return module != nullptr;
}

void disable_memory_type_cache() {
  ucs_global_opts_set_value("MEMTYPE_CACHE", "n");
  // If the cache exists already and is empty, UCP's short path takes all memory for the host's regardless.
  remember({.base = 0, .length = 1, .type = UCS_MEMORY_TYPE_UNKNOWN});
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
#if SKUA_UCX_SINCE(22)
  if (ucs_topo_find_device_by_bus_id_and_user_value(&bus, index, &device) != UCS_OK)
    return UCS_SYS_DEVICE_ID_UNKNOWN;
#else
  if (ucs_topo_find_device_by_bus_id(&bus, &device) != UCS_OK) return UCS_SYS_DEVICE_ID_UNKNOWN;
#endif
  ucs_topo_sys_device_set_name(device, fmt::format("GPU{}", index).c_str(), kNamePriority);
  return device;
}

}  // namespace skua::ucx
