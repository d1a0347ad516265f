#include "md/route/path.h"

#include <algorithm>

namespace skua::md {
namespace {

using host::State;

constexpr std::uint64_t kIntel = 0x8086;
constexpr std::uint64_t kZenFamily = 0x17;
constexpr const char* kIommuFix = "boot with iommu=pt";

// Linux's list. The older ones forward only among their own ports.
struct ListedBridge {
  std::uint64_t device;
  bool reaches_others;
};
constexpr ListedBridge kIntelBridges[] = {{0x3c00, false}, {0x3c01, false}, {0x2f00, false}, {0x2f01, false},
                                          {0x2020, true},  {0x2030, true},  {0x2031, true},  {0x2032, true},
                                          {0x2033, true},  {0x09a2, true}};

State either(State a, State b) {
  if (a == State::yes || b == State::yes) return State::yes;
  return a == State::no ? b : State::unknown;
}

State both(State a, State b) {
  if (a == State::no || b == State::no) return State::no;
  return a == State::yes ? b : State::unknown;
}

State is_zen(const host::Cpu& cpu) {
  if (cpu.vendor == "AuthenticAMD" && cpu.family) return *cpu.family >= kZenFamily ? State::yes : State::no;
  // Hygon's are Zen cores, which some kernels accept.
  const bool open = cpu.vendor.empty() || cpu.vendor == "AuthenticAMD" || cpu.vendor == "HygonGenuine";
  return open ? State::unknown : State::no;
}

State has_listed_bridge(const host::Cpu& cpu, const host::PciPlace& place, bool same_bridge) {
  if (!cpu.vendor.empty() && cpu.vendor != "GenuineIntel") return State::no;
  if (!place.host_bridge) return State::unknown;
  const host::HostBridge& bridge = *place.host_bridge;
  const auto* listed = std::ranges::find(kIntelBridges, bridge.device, &ListedBridge::device);
  if (bridge.vendor == kIntel && listed != std::end(kIntelBridges))
    return listed->reaches_others || same_bridge ? State::yes : State::no;
  // Linux judges by the first device. If that is not Intel's, a partial copy of sysfs may lack the real one.
  return bridge.vendor == kIntel || bridge.address.ends_with(":00.0") ? State::no : State::unknown;
}

State has_direct_path(const PciPath& path) {
  if (path.distance == Distance::unknown) return State::unknown;
  if (!path.below_root_complex() || path.acs_redirects() == State::yes) return State::no;
  return path.acs_redirects() == State::no ? State::yes : State::unknown;
}

template <class Predicate>
std::string addresses(const PciPath& path, const char* separator, Predicate wanted) {
  std::string text;
  for (const host::Bridge& bridge : path.bridges) {
    if (wanted(bridge.acs_redirects)) text += (text.empty() ? "" : separator) + bridge.address;
  }
  return text;
}

Distance distance_through_root(const host::PciPlace& a, const host::PciPlace& b) {
  if (a.root_bus == b.root_bus) return Distance::host_bridge;
  return a.numa_node == b.numa_node || !a.numa_node || !b.numa_node ? Distance::numa_node
                                                                    : Distance::across_numa;
}

}  // namespace

const char* name_of(Distance distance) {
  constexpr const char* names[] = {"switch",    "switches",    "host-bridge",
                                   "numa-node", "across-numa", "unknown"};
  return names[static_cast<int>(distance)];
}

State PciPath::acs_redirects() const {
  State state = State::no;
  for (const host::Bridge& bridge : bridges) state = either(state, bridge.acs_redirects);
  return state;
}

PciPath path_between(const host::PciPlace& a, const host::PciPlace& b) {
  PciPath path;
  if (a.root_bus.empty() || b.root_bus.empty()) return path;
  const auto [own_a, own_b] =
      std::ranges::mismatch(a.bridges, b.bridges, {}, &host::Bridge::address, &host::Bridge::address);
  const bool shared = own_a != a.bridges.begin();
  path.bridges.assign(a.bridges.rbegin(), std::reverse_iterator(shared ? own_a - 1 : own_a));
  path.bridges.insert(path.bridges.end(), own_b, b.bridges.end());
  // One switch is three bridges: a downstream port for each device, and the upstream port.
  const Distance below = path.bridges.size() <= 3 ? Distance::one_switch : Distance::switches;
  path.distance = shared ? below : distance_through_root(a, b);
  return path;
}

State kernel_accepts_path(const host::Cpu& cpu, const host::PciPlace& a, const host::PciPlace& b) {
  const bool same_bridge = a.root_bus == b.root_bus;
  const State listed = both(has_listed_bridge(cpu, a, same_bridge), has_listed_bridge(cpu, b, same_bridge));
  return either(has_direct_path(path_between(a, b)), either(is_zen(cpu), listed));
}

std::string acs_fix(const PciPath& path) {
  const std::string bridges = addresses(path, ";", [](State state) { return state != State::no; });
  return bridges.empty() ? "" : fmt::format("boot with 'pci=disable_acs_redir={}'", bridges);
}

std::vector<Reason> path_warnings(const host::PciPlace& gpu, const host::PciPlace& nic) {
  std::vector<Reason> reasons;
  const PciPath path = path_between(gpu, nic);
  if (path.below_root_complex() && path.acs_redirects() == State::yes) {
    reasons.push_back(
        warning("acs-redirect",
                fmt::format("ACS on {} sends the traffic up to the CPU, which is slow or fails",
                            addresses(path, ", ", [](State state) { return state == State::yes; })),
                acs_fix(path)));
  } else if (path.below_root_complex() && path.acs_redirects() == State::unknown) {
    reasons.push_back(unknown("acs-unknown", "only root can read whether the PCIe switch redirects (ACS)",
                              "skua_info --probe, or sudo skua_info"));
  }
  if (nic.iommu == host::Iommu::translated) {
    reasons.push_back(warning("iommu-translated",
                              "the IOMMU translates the NIC's addresses, which can slow or break zero-copy",
                              kIommuFix));
  }
  return reasons;
}

Reason path_fault(const host::PciPlace& gpu, const host::PciPlace& nic) {
  const PciPath path = path_between(gpu, nic);
  std::string bridges;
  for (const host::Bridge& bridge : path.bridges) {
    bridges += fmt::format("{}{} (ACS redirect: {})", bridges.empty() ? "" : ", ", bridge.address,
                           name_of(bridge.acs_redirects));
  }
  const std::string acs = acs_fix(path);
  return cannot("path-fault",
                fmt::format("the NIC did not reach the GPU's memory; suspect ACS or the IOMMU (mode: {}); "
                            "bridges on the path: {}",
                            name_of(nic.iommu), bridges.empty() ? "not known" : bridges),
                fmt::format("{}, or {}; until then, export UCX_SKUA_ROUTES=staged",
                            acs.empty() ? "turn ACS off in the firmware" : acs, kIommuFix));
}

}  // namespace skua::md
