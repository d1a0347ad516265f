// KFD's topology in sysfs: node 0 is the CPU, and the GPUs follow.
#include <linux/kfd_sysfs.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "sim/core/memory.h"
#include "sim/kfd/driver.h"

namespace skua::sim::kfd {
namespace {

constexpr Model kModels[] = {
    {"small-bar", "AMD Radeon PRO W7900", 110000, 0x7448, false, false, false, false},
    {"w7900", "AMD Radeon PRO W7900", 110000, 0x7448, true, false, false, false},
    {"mi300x", "AMD Instinct MI300X", 90402, 0x74a1, true, true, false, false},
    {"mi300x-cpx", "AMD Instinct MI300X", 90402, 0x74a1, true, true, false, true},
    {"mi300a", "AMD Instinct MI300A", 90402, 0x74a0, true, true, true, false},
};
constexpr int kPcie = 2;
constexpr int kXgmi = 11;

std::string lines(std::initializer_list<std::pair<const char*, std::uint64_t>> properties) {
  std::string text;
  for (const auto& [name, value] : properties) text += name + (" " + std::to_string(value)) + "\n";
  return text;
}

std::vector<int> nodes_linked_to(int node) {
  std::vector<int> nodes;
  if (node == 0 && !model().large_bar) return nodes;
  for (int other = 0; other <= gpu_count(); ++other) {
    if (other != node && (node == 0 || other == 0 || are_peers(node - 1, other - 1))) nodes.push_back(other);
  }
  return nodes;
}

// ROCr finds the CPU's name by it.
int first_apic_id() {
  std::ifstream cpus("/proc/cpuinfo");
  for (std::string line; std::getline(cpus, line);) {
    if (line.starts_with("apicid")) return std::stoi(line.substr(line.find(':') + 1));
  }
  return 0;
}

std::string cpu_properties() {
  return lines({{"cpu_cores_count", 1},
                {"mem_banks_count", 1},
                {"io_links_count", nodes_linked_to(0).size()},
                {"cpu_core_id_base", first_apic_id()}});
}

std::string gpu_properties(int gpu) {
  const Model& card = model();
  const int simds_per_unit = card.instinct ? 4 : 2;
  return lines({{"simd_count", kComputeUnits * simds_per_unit},
                {"mem_banks_count", 1},
                {"caches_count", 1},
                {"io_links_count", nodes_linked_to(gpu + 1).size()},
                {"max_waves_per_simd", card.instinct ? 8 : 16},
                {"lds_size_in_kb", 64},
                {"wave_front_size", card.instinct ? 64 : 32},
                {"array_count", 1},
                {"simd_arrays_per_engine", 1},
                {"cu_per_simd_array", kComputeUnits},
                {"simd_per_cu", simds_per_unit},
                {"max_slots_scratch_cu", 32},
                {"gfx_target_version", card.gfx_version},
                {"vendor_id", 0x1002},
                {"device_id", card.device_id},
                // Partitions are numbered in the function bits.
                {"location_id", card.partitioned ? 0xc100 + gpu : 0xc100 + (gpu << 8)},
                {"drm_render_minor", kFirstRenderMinor + gpu},
                {"hive_id", card.instinct ? 1 : 0},
                {"unique_id", 0xa0d0 + (card.partitioned ? 0 : gpu)},
                {"num_sdma_engines", 2},
                {"num_sdma_queues_per_engine", 6},
                {"num_cp_queues", 8},
                {"num_xcc", 1},
                {"max_engine_clk_fcompute", 2000},
                {"fw_version", 150},
                {"capability", 2 << HSA_CAP_DOORBELL_TYPE_TOTALBITS_SHIFT |
                                   (card.instinct ? HSA_CAP_SVMAPI_SUPPORTED : 0)}});
}

std::string bank_properties(int node) {
  const int vram = model().large_bar ? HSA_MEM_HEAP_TYPE_FB_PUBLIC : HSA_MEM_HEAP_TYPE_FB_PRIVATE;
  return lines({{"heap_type", node == 0 ? HSA_MEM_HEAP_TYPE_SYSTEM : vram},
                {"size_in_bytes", kMemorySize},
                {"width", 384},
                {"mem_clk_max", 1000}});
}

std::string link_properties(int from, int to) {
  const bool xgmi = from == 0 || to == 0 ? model().apu : model().instinct;
  return lines({{"type", xgmi ? kXgmi : kPcie},
                {"node_from", from},
                {"node_to", to},
                {"weight", xgmi ? 15 : 20},
                {"flags", HSA_IOLINK_FLAGS_ENABLED}});
}

}  // namespace

const Model& model() {
  static const Model& chosen = []() -> const Model& {
    const char* key = std::getenv("SKUA_SIM_AMD_GPU");
    for (const Model& known : kModels) {
      if (key == nullptr || *key == 0 || std::string_view(key) == known.key) return known;
    }
    std::fprintf(stderr, "skua-sim: SKUA_SIM_AMD_GPU cannot be '%s'; see docs/testing.md\n", key);
    std::_Exit(125);
  }();
  return chosen;
}

int gpu_count() { return settings().rocm_gpus; }

// Over PCIe one GPU reaches another through its BAR.
bool are_peers(int gpu, int other) { return gpu == other || model().large_bar; }

std::optional<std::string> topology_file(std::string_view path) {
  if (path == "generation_id") return "1\n";
  if (path == "system_properties") return lines({{"platform_oem", 0}, {"platform_id", 0}});
  int node = 0;
  int start = 0;
  const std::string whole(path);
  // NOLINTNEXTLINE(cert-err34-c): ROCr wrote it
  if (std::sscanf(whole.c_str(), "nodes/%d/%n", &node, &start) != 1 || node > gpu_count())
    return std::nullopt;
  path.remove_prefix(start);
  if (path == "gpu_id") return std::to_string(node == 0 ? 0 : id_of(node - 1)) + "\n";
  if (path == "properties") return node == 0 ? cpu_properties() : gpu_properties(node - 1);
  if (path == "mem_banks/0/properties") return bank_properties(node);
  if (path == "caches/0/properties")
    return lines({{"level", 1},
                  {"size", 32},
                  {"cache_line_size", 64},
                  {"type", HSA_CACHE_TYPE_DATA | HSA_CACHE_TYPE_HSACU}});
  const std::vector<int> linked = nodes_linked_to(node);
  for (std::size_t link = 0; link < linked.size(); ++link) {
    if (path == "io_links/" + std::to_string(link) + "/properties")
      return link_properties(node, linked[link]);
  }
  return std::nullopt;
}

}  // namespace skua::sim::kfd
