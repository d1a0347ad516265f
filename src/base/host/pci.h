#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/host/root.h"

namespace skua::host {

inline constexpr const char* kPciDevices = "/sys/bus/pci/devices";

struct Bridge {
  std::string address;
  State acs_redirects = State::unknown;  // only root may read it
};

// The device by which the kernel identifies a root complex: the first on its bus.
struct HostBridge {
  std::string address;
  std::uint64_t vendor = 0;
  std::uint64_t device = 0;
};

enum class Iommu : std::uint8_t { unknown, off, passthrough, translated };
const char* name_of(Iommu mode);

// Where a device sits. Empty for one that is not on PCI, or that sysfs does not show.
struct PciPlace {
  std::string address;
  std::string driver;
  std::string root_bus;         // "pci0000:00"
  std::vector<Bridge> bridges;  // from the root port down
  std::optional<HostBridge> host_bridge;
  std::optional<std::uint64_t> numa_node;
  Iommu iommu = Iommu::unknown;
};

bool is_pci_address(std::string_view text);

// `folder` is, or links to, a device's folder in sysfs.
PciPlace collect_pci_place(Root& root, const std::string& folder);

// The size of the largest of a device's BARs.
std::optional<std::uint64_t> collect_largest_bar(Root& root, const std::string& folder);

// Whether a configuration space has ACS send peer-to-peer traffic up to the root complex.
Result<State> parse_acs(const Input& input);

// A configuration space that holds nothing but this answer.
std::string to_config_space(State acs_redirects);

}  // namespace skua::host
