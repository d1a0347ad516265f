#pragma once

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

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

// Null before ROCm 5.6.
#define SKUA_HSA_OPTIONAL(X)        \
  X(hsa_amd_portable_export_dmabuf) \
  X(hsa_amd_portable_close_dmabuf)

namespace skua::md::rocm {

struct Driver {
  SKUA_HSA_REQUIRED(SKUA_DECLARE_SYMBOL)
  SKUA_HSA_OPTIONAL(SKUA_DECLARE_SYMBOL)

  Result<> load();

  Result<> check(const char* call, hsa_status_t status) const {
    if (status == HSA_STATUS_SUCCESS) [[likely]]
      return {};
    return failure(call, status);
  }
  Error failure(const char* call, hsa_status_t status) const;

  // HSA_EXT_POINTER_TYPE_UNKNOWN where the runtime does not answer.
  hsa_amd_pointer_info_t pointer_info(const void* address) const;

  ProcessMark process;
};

}  // namespace skua::md::rocm
