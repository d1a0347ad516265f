#pragma once

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#include "sim/core/engine.h"
#include "sim/core/memory.h"

namespace skua::sim::rocm {

// Agents are numbered: the CPU, then the GPUs. Each has a fine-grained and a coarse-grained pool.
constexpr int kCpu = -1;
constexpr std::uint64_t kFirstAgent = 0x1000;

inline hsa_agent_t agent_of(int gpu) { return {kFirstAgent + 0x10 * (gpu + 1)}; }
inline int gpu_of(std::uint64_t handle) { return static_cast<int>((handle - kFirstAgent) / 0x10) - 1; }
inline hsa_amd_memory_pool_t pool_of(int gpu, bool coarse) { return {agent_of(gpu).handle + 1 + coarse}; }
inline bool is_coarse(hsa_amd_memory_pool_t pool) { return pool.handle % 0x10 == 2; }

bool is_agent(hsa_agent_t agent);
bool is_pool(hsa_amd_memory_pool_t pool);
bool is_started();

template <class Value>
hsa_status_t store(void* data, Value value) {
  *static_cast<Value*>(data) = value;
  return HSA_STATUS_SUCCESS;
}

// Null for a bad handle.
std::shared_ptr<hsa_signal_value_t> find_signal(hsa_signal_t signal);

}  // namespace skua::sim::rocm

#define REQUIRE(condition, error) \
  if (!(condition)) return HSA_STATUS_ERROR_##error

// Opens a call that releases something. It ends with `return call.injected`.
#define ENTER_RELEASE()                                                                  \
  const skua::sim::Call<hsa_status_t> call(__func__, HSA_STATUS_ERROR_OUT_OF_RESOURCES); \
  REQUIRE(skua::sim::rocm::is_started(), NOT_INITIALIZED)
#define ENTER()    \
  ENTER_RELEASE(); \
  if (call.injected != HSA_STATUS_SUCCESS) return call.injected
