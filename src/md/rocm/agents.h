#pragma once

#include <optional>
#include <vector>

#include "md/gpu/runtime.h"
#include "md/rocm/driver.h"

namespace skua::md::rocm {

// The processors that HSA shows. GPUs are numbered as HIP numbers them, and those that it hides follow.
class Agents {
 public:
  struct Gpu {
    hsa_agent_t agent;
    volatile std::uint32_t* hdp_flush;  // null unless a NIC's writes need it
  };

  explicit Agents(const Driver& driver) : driver_(driver) {}

  Result<> discover();

  bool is_cpu(hsa_agent_t agent) const;
  std::optional<int> index_of(hsa_agent_t gpu) const;
  Result<hsa_amd_memory_pool_t> vram_pool(int gpu) const;
  Result<> check_peer_access(int gpu, const DeviceId& peer) const;

  hsa_agent_t cpu{};
  std::vector<Gpu> gpus;
  std::vector<Device> devices;
  std::size_t visible = 0;  // to HIP

 private:
  Result<> ask(hsa_agent_t agent, int attribute, void* answer) const;
  void order_as_hip(std::vector<hsa_agent_t>& agents);
  Result<> add_gpu(hsa_agent_t agent);
  std::optional<bool> exports_dmabuf() const;

  const Driver& driver_;
  std::vector<hsa_agent_t> cpus_;
};

}  // namespace skua::md::rocm
