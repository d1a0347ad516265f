#include "md/rocm/agents.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <sstream>

namespace skua::md::rocm {
namespace {

// For the runtime's iterators.
template <class Handle>
hsa_status_t collect(Handle handle, void* handles) noexcept {
  try {
    static_cast<std::vector<Handle>*>(handles)->push_back(handle);
  } catch (const std::bad_alloc&) {
    return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  }
  return HSA_STATUS_SUCCESS;
}

using Name = std::array<char, 65>;  // the runtime fills 64

const char* visible_devices() {
  for (const char* variable : {"HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"}) {
    if (const char* list = std::getenv(variable); list != nullptr && *list != '\0') return list;
  }
  return nullptr;
}

// On these a read behind a write takes it through the GPU's host data path (HDP). HIP relies on that too.
bool read_flushes_hdp(std::string_view architecture) {
  return architecture == "gfx90a" || architecture.starts_with("gfx94") || architecture.starts_with("gfx95");
}

}  // namespace

Result<> Agents::ask(hsa_agent_t agent, int attribute, void* answer) const {
  return SKUA_DRIVER_CALL(driver_, hsa_agent_get_info, agent, static_cast<hsa_agent_info_t>(attribute),
                          answer);
}

Result<> Agents::discover() {
  std::vector<hsa_agent_t> all;
  std::vector<hsa_agent_t> found;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_iterate_agents, collect<hsa_agent_t>, &all));
  for (const hsa_agent_t agent : all) {
    hsa_device_type_t type{};
    SKUA_TRY(ask(agent, HSA_AGENT_INFO_DEVICE, &type));
    if (type == HSA_DEVICE_TYPE_CPU) cpus_.push_back(agent);
    if (type == HSA_DEVICE_TYPE_GPU) found.push_back(agent);
  }
  if (!cpus_.empty()) cpu = cpus_.front();
  order_as_hip(found);
  for (const hsa_agent_t agent : found) SKUA_TRY(add_gpu(agent));
  return {};
}

// HIP's list holds numbers and UUIDs, and ends before the first that names no GPU.
void Agents::order_as_hip(std::vector<hsa_agent_t>& agents) {
  const char* list = visible_devices();
  visible = list == nullptr ? agents.size() : 0;
  const std::vector<hsa_agent_t> numbered = agents;
  const auto is_named = [&](std::size_t index, const std::string& name) {
    Name uuid{};
    return name == std::to_string(index) ||
           (name.starts_with("GPU-") && ask(numbered[index], HSA_AMD_AGENT_INFO_UUID, uuid.data()) &&
            std::string_view(uuid.data()).starts_with(name));
  };
  std::istringstream names(list != nullptr ? list : "");
  for (std::string name; std::getline(names, name, ',');) {
    std::size_t index = 0;
    while (index < numbered.size() && !is_named(index, name)) ++index;
    if (index == numbered.size()) return;
    const auto next = agents.begin() + static_cast<std::ptrdiff_t>(visible);
    const auto hidden = std::ranges::find(next, agents.end(), numbered[index].handle, &hsa_agent_t::handle);
    if (hidden == agents.end()) continue;
    std::rotate(next, hidden, hidden + 1);
    ++visible;
  }
}

Result<> Agents::add_gpu(hsa_agent_t agent) {
  Name architecture{};
  Name product{};
  SKUA_TRY(ask(agent, HSA_AGENT_INFO_NAME, architecture.data()));
  const bool has_product = ask(agent, HSA_AMD_AGENT_INFO_PRODUCT_NAME, product.data()) && product[0] != '\0';
  struct {
    std::uint32_t domain;
    std::uint32_t bdf;
    std::uint32_t kfd_id;  // the only number that is sure to differ between the partitions of one GPU
  } identity{};
  SKUA_TRY(ask(agent, HSA_AMD_AGENT_INFO_DOMAIN, &identity.domain));
  SKUA_TRY(ask(agent, HSA_AMD_AGENT_INFO_BDFID, &identity.bdf));
  // An older runtime leaves these as they are.
  std::array<std::uint8_t, 8> properties{};
  hsa_amd_hdp_flush_t hdp{};
  static_cast<void>(ask(agent, HSA_AMD_AGENT_INFO_DRIVER_UID, &identity.kfd_id));
  static_cast<void>(ask(agent, HSA_AMD_AGENT_INFO_MEMORY_PROPERTIES, properties.data()));
  static_cast<void>(ask(agent, HSA_AMD_AGENT_INFO_HDP_FLUSH, &hdp));

  Device device;
  device.name = has_product ? product.data() : architecture.data();
  // The function bits number the partitions of one GPU, which PCI knows as function 0.
  device.pci_address = fmt::format("{:04x}:{:02x}:{:02x}.0", identity.domain, identity.bdf >> 8 & 0xff,
                                   identity.bdf >> 3 & 0x1f);
  device.exports_dmabuf = exports_dmabuf();
  std::memcpy(device.id.data(), &identity, sizeof identity);
  const bool instinct = read_flushes_hdp(architecture.data());
  // A Ryzen's graphics are an APU too, but have VRAM that firmware sets aside, behind a BAR.
  device.unified_memory =
      instinct && hsa_flag_isset64(properties.data(), HSA_AMD_MEMORY_PROPERTY_AGENT_IS_APU);
  gpus.push_back({agent, instinct ? nullptr : hdp.HDP_MEM_FLUSH_CNTL});
  devices.push_back(std::move(device));
  return {};
}

std::optional<bool> Agents::exports_dmabuf() const {
  if (driver_.hsa_amd_portable_export_dmabuf == nullptr || driver_.hsa_amd_portable_close_dmabuf == nullptr) {
    return false;
  }
  bool supported = false;
  const hsa_status_t status = driver_.hsa_system_get_info(HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED, &supported);
  return status == HSA_STATUS_SUCCESS ? std::optional(supported) : std::nullopt;
}

bool Agents::is_cpu(hsa_agent_t agent) const {
  return std::ranges::find(cpus_, agent.handle, &hsa_agent_t::handle) != cpus_.end();
}

std::optional<int> Agents::index_of(hsa_agent_t gpu) const {
  const auto found = std::ranges::find(gpus, gpu.handle, [](const Gpu& known) { return known.agent.handle; });
  return found == gpus.end() ? std::nullopt : std::optional(static_cast<int>(found - gpus.begin()));
}

Result<hsa_amd_memory_pool_t> Agents::vram_pool(int gpu) const {
  std::vector<hsa_amd_memory_pool_t> pools;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_agent_iterate_memory_pools, gpus[gpu].agent,
                            collect<hsa_amd_memory_pool_t>, &pools));
  for (const hsa_amd_memory_pool_t pool : pools) {
    hsa_amd_segment_t segment{};
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_memory_pool_get_info, pool, HSA_AMD_MEMORY_POOL_INFO_SEGMENT,
                              &segment));
    if (segment != HSA_AMD_SEGMENT_GLOBAL) continue;
    std::uint32_t flags = 0;
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_memory_pool_get_info, pool,
                              HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, &flags));
    if ((flags & HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED) != 0) return pool;
  }
  return fail(UCS_ERR_NO_MEMORY, "the AMD GPU has no pool of device memory");
}

Result<> Agents::check_peer_access(int gpu, const DeviceId& peer) const {
  const auto other = std::ranges::find(devices, peer, &Device::id);
  if (other == devices.end() || driver_.hsa_amd_agent_memory_pool_get_info == nullptr) return {};
  const auto pool = vram_pool(static_cast<int>(other - devices.begin()));
  SKUA_TRY(pool);
  hsa_amd_memory_pool_access_t access{};
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_agent_memory_pool_get_info, gpus[gpu].agent, *pool,
                            HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS, &access));
  if (access != HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED) return {};
  return fail(UCS_ERR_UNSUPPORTED,
              "the AMD GPU {} has no peer access to {}; over PCIe that needs a large BAR and a kernel with "
              "CONFIG_HSA_AMD_P2P",
              devices[gpu].pci_address, other->pci_address);
}

}  // namespace skua::md::rocm
