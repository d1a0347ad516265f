// Start-up, agents, pools and signals.
#include <cstdio>
#include <cstring>

#include "sim/rocm/hsa.h"

namespace skua::sim::rocm {
namespace {

constexpr unsigned kFirstPciBus = 0xc1;
constexpr std::uint64_t kTicksPerSecond = 1'000'000'000;

struct Runtime {
  std::optional<int> started_at_depth;
  std::map<std::uint64_t, std::shared_ptr<hsa_signal_value_t>> signals;
  std::uint64_t last_signal = 0;
};

Runtime& runtime() { return immortal<Runtime>(); }

hsa_status_t store_name(void* data, const char* name) {
  std::strncpy(static_cast<char*>(data), name, 64);
  return HSA_STATUS_SUCCESS;
}

std::shared_ptr<hsa_signal_value_t> value_of(hsa_signal_t signal) {
  auto value = find_signal(signal);
  if (!value) crash("a signal was used after its destruction");
  return value;
}

bool holds(hsa_signal_condition_t condition, hsa_signal_value_t value, hsa_signal_value_t other) {
  if (condition == HSA_SIGNAL_CONDITION_EQ) return value == other;
  if (condition == HSA_SIGNAL_CONDITION_NE) return value != other;
  return condition == HSA_SIGNAL_CONDITION_LT ? value < other : value >= other;
}

// The opening of a call whose callbacks run without the lock.
hsa_status_t enter(const char* function) {
  const Call<hsa_status_t> call(function, HSA_STATUS_ERROR_OUT_OF_RESOURCES);
  REQUIRE(is_started(), NOT_INITIALIZED);
  return call.injected;
}

}  // namespace

bool is_started() { return runtime().started_at_depth == fork_depth(); }

bool is_agent(hsa_agent_t agent) {
  return agent.handle >= kFirstAgent && agent.handle < agent_of(settings().rocm_gpus).handle &&
         agent.handle % 0x10 == 0;
}

bool is_pool(hsa_amd_memory_pool_t pool) {
  return is_agent({pool.handle - 1}) || is_agent({pool.handle - 2});
}

std::shared_ptr<hsa_signal_value_t> find_signal(hsa_signal_t signal) {
  const auto found = runtime().signals.find(signal.handle);
  return found == runtime().signals.end() ? nullptr : found->second;
}

}  // namespace skua::sim::rocm

using namespace skua::sim;
using namespace skua::sim::rocm;

hsa_status_t hsa_status_string(hsa_status_t status, const char** status_string) {
#define NAME(name) \
  case name:       \
    return store<const char*>(status_string, #name)
  switch (status) {
    NAME(HSA_STATUS_SUCCESS);
    NAME(HSA_STATUS_ERROR);
    NAME(HSA_STATUS_ERROR_INVALID_ARGUMENT);
    NAME(HSA_STATUS_ERROR_INVALID_ALLOCATION);
    NAME(HSA_STATUS_ERROR_INVALID_AGENT);
    NAME(HSA_STATUS_ERROR_INVALID_REGION);
    NAME(HSA_STATUS_ERROR_INVALID_SIGNAL);
    NAME(HSA_STATUS_ERROR_OUT_OF_RESOURCES);
    NAME(HSA_STATUS_ERROR_NOT_INITIALIZED);
    NAME(HSA_STATUS_ERROR_RESOURCE_FREE);
    default:
      return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
#undef NAME
}

hsa_status_t hsa_init() {
  const Call<hsa_status_t> call(__func__, HSA_STATUS_ERROR_OUT_OF_RESOURCES);
  if (call.injected != HSA_STATUS_SUCCESS) return call.injected;
  REQUIRE(settings().rocm_gpus > 0, OUT_OF_RESOURCES);
  REQUIRE(runtime().started_at_depth.value_or(fork_depth()) == fork_depth(), OUT_OF_RESOURCES);
  REQUIRE(open_device_memory(), OUT_OF_RESOURCES);
  runtime().started_at_depth = fork_depth();
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void* value) {
  ENTER();
  switch (attribute) {
    case HSA_SYSTEM_INFO_VERSION_MAJOR:
      return store<std::uint16_t>(value, 1);
    case HSA_AMD_SYSTEM_INFO_BUILD_VERSION:
      return store<const char*>(value, "simulated");
    case HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED:  // says nothing of any one GPU
      return store(value, (settings().no_dmabuf | settings().no_gdr) != ~0U);
    default:
      return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*callback)(hsa_agent_t, void*), void* data) {
  hsa_status_t status = enter(__func__);
  for (int gpu = kCpu; gpu < settings().rocm_gpus && status == HSA_STATUS_SUCCESS; ++gpu) {
    status = callback(agent_of(gpu), data);
  }
  return status;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void* value) {
  ENTER();
  REQUIRE(is_agent(agent), INVALID_AGENT);
  const int gpu = gpu_of(agent.handle);
  switch (static_cast<int>(attribute)) {
    case HSA_AGENT_INFO_DEVICE:
      return store(value, gpu == kCpu ? HSA_DEVICE_TYPE_CPU : HSA_DEVICE_TYPE_GPU);
    case HSA_AGENT_INFO_NAME:
      return store_name(value, gpu == kCpu ? "cpu" : "gfx90a");
    case HSA_AMD_AGENT_INFO_PRODUCT_NAME:
      return store_name(value, gpu == kCpu ? "cpu" : "Simulated AMD GPU");
    case HSA_AMD_AGENT_INFO_BDFID:
      return store<std::uint32_t>(value, gpu == kCpu ? 0 : (kFirstPciBus + gpu) << 8);
    case HSA_AMD_AGENT_INFO_DRIVER_UID:
      return store<std::uint32_t>(value, gpu + 1);
    case HSA_AMD_AGENT_INFO_DOMAIN:
      return store<std::uint32_t>(value, 0);
    default:
      return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
}

hsa_status_t hsa_amd_agent_iterate_memory_pools(hsa_agent_t agent,
                                                hsa_status_t (*callback)(hsa_amd_memory_pool_t, void*),
                                                void* data) {
  hsa_status_t status = enter(__func__);
  REQUIRE(status != HSA_STATUS_SUCCESS || is_agent(agent), INVALID_AGENT);
  for (const bool coarse : {false, true}) {
    if (status == HSA_STATUS_SUCCESS) status = callback(pool_of(gpu_of(agent.handle), coarse), data);
  }
  return status;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t memory_pool,
                                          hsa_amd_memory_pool_info_t attribute, void* value) {
  ENTER();
  REQUIRE(is_pool(memory_pool), INVALID_REGION);
  switch (attribute) {
    case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
      return store(value, HSA_AMD_SEGMENT_GLOBAL);
    case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS:
      return store(value, is_coarse(memory_pool) ? HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED
                                                 : HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED);
    default:
      return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
}

hsa_status_t hsa_amd_agent_memory_pool_get_info(hsa_agent_t agent, hsa_amd_memory_pool_t memory_pool,
                                                hsa_amd_agent_memory_pool_info_t attribute, void* value) {
  ENTER();
  REQUIRE(is_agent(agent), INVALID_AGENT);
  REQUIRE(is_pool(memory_pool) && attribute == HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS, INVALID_ARGUMENT);
  const int gpu = gpu_of(agent.handle);
  if (gpu == gpu_of(memory_pool.handle)) return store(value, HSA_AMD_MEMORY_POOL_ACCESS_ALLOWED_BY_DEFAULT);
  return store(value, gpu == kCpu ? HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED
                                  : HSA_AMD_MEMORY_POOL_ACCESS_DISALLOWED_BY_DEFAULT);
}

hsa_status_t hsa_signal_create(hsa_signal_value_t initial_value, uint32_t num_consumers,
                               const hsa_agent_t* consumers, hsa_signal_t* signal) {
  ENTER();
  REQUIRE(signal != nullptr && (num_consumers == 0 || consumers != nullptr), INVALID_ARGUMENT);
  signal->handle = ++runtime().last_signal;
  runtime().signals[signal->handle] = std::make_shared<hsa_signal_value_t>(initial_value);
  count_live("signal", 1);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_signal_destroy(hsa_signal_t signal) {
  ENTER_RELEASE();
  REQUIRE(runtime().signals.erase(signal.handle), INVALID_SIGNAL);
  count_live("signal", -1);
  return call.injected;
}

hsa_signal_value_t hsa_signal_load_scacquire(hsa_signal_t signal) {
  const Lock lock;
  run_due_work();
  return *value_of(signal);
}

void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value) {
  const Lock lock;
  *value_of(signal) = value;
  wake_waiters();
}

hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition,
                                             hsa_signal_value_t compare_value, uint64_t timeout_hint,
                                             hsa_wait_state_t) {
  const Lock lock;
  const auto value = value_of(signal);
  const auto patience = std::chrono::nanoseconds(std::min(timeout_hint, 3600 * kTicksPerSecond));
  run_due_work();
  wait_until([&] { return holds(condition, *value, compare_value); }, Clock::now() + patience);
  return *value;
}
