#pragma once

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#include <mutex>

#include "base/fork.h"
#include "base/result.h"
#include "md/gpu/symbols.h"

#define SKUA_HSA_REQUIRED(X)                \
  X(hsa_init)                               \
  X(hsa_status_string)                      \
  X(hsa_system_get_info)                    \
  X(hsa_iterate_agents)                     \
  X(hsa_agent_get_info)                     \
  X(hsa_memory_copy)                        \
  X(hsa_signal_create)                      \
  X(hsa_signal_destroy)                     \
  X(hsa_signal_store_screlease)             \
  X(hsa_signal_load_scacquire)              \
  X(hsa_amd_agent_iterate_memory_pools)     \
  X(hsa_amd_memory_pool_get_info)           \
  X(hsa_amd_memory_pool_allocate)           \
  X(hsa_amd_memory_pool_free)               \
  X(hsa_amd_pointer_info)                   \
  X(hsa_amd_register_deallocation_callback) \
  X(hsa_amd_memory_lock)                    \
  X(hsa_amd_memory_unlock)                  \
  X(hsa_amd_memory_async_copy)

// Null in older releases. Exports came with ROCm 5.6; sharing between processes needs VMM as well.
#define SKUA_HSA_OPTIONAL(X)                       \
  X(hsa_amd_portable_export_dmabuf)                \
  X(hsa_amd_portable_close_dmabuf)                 \
  X(hsa_amd_vmem_get_access)                       \
  X(hsa_amd_vmem_set_access)                       \
  X(hsa_amd_vmem_unmap)                            \
  X(hsa_amd_vmem_retain_alloc_handle)              \
  X(hsa_amd_vmem_handle_release)                   \
  X(hsa_amd_vmem_export_shareable_handle)          \
  X(hsa_amd_pointer_info_set_userdata)             \
  X(hsa_amd_agent_memory_pool_get_info)            \
  X(hsa_amd_vmem_import_shareable_handle)          \
  X(hsa_amd_vmem_get_alloc_properties_from_handle) \
  X(hsa_amd_vmem_address_reserve)                  \
  X(hsa_amd_vmem_address_free)                     \
  X(hsa_amd_vmem_map)                              \
  X(hsa_amd_ipc_memory_create)                     \
  X(hsa_amd_ipc_memory_attach)                     \
  X(hsa_amd_ipc_memory_detach)

namespace skua::md::rocm {

struct Driver {
  SKUA_HSA_REQUIRED(SKUA_DECLARE_SYMBOL)
  SKUA_HSA_OPTIONAL(SKUA_DECLARE_SYMBOL)

  // Takes the runtime that the application has loaded, and else the system's.
  Result<> load();

  // "ROCm 6.3.3", as far as the installation tells.
  std::string release() const;

  Result<> check(const char* call, hsa_status_t status) const {
    if (status == HSA_STATUS_SUCCESS) [[likely]]
      return {};
    return failure(call, status);
  }
  Error failure(const char* call, hsa_status_t status) const;

  // HSA_EXT_POINTER_TYPE_UNKNOWN, with a warning, where the runtime does not answer.
  hsa_amd_pointer_info_t pointer_info(const void* address) const;

  ProcessMark process;
};

// ROCr imports, exports, retains and describes VMM handles without the lock under which it maps, unmaps and
// releases them. So all of those calls hold this one.
inline std::mutex vmm_handles_mutex;

void warn_of_unclassified(const void* address, std::string_view cause);

// Whether somebody in the process has called hsa_init. Loads nothing.
bool runtime_is_started();

}  // namespace skua::md::rocm
