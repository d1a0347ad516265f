#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/host/machine.h"
#include "md/route/reason.h"

// The way through PCIe between two devices.
namespace skua::md {

enum class Distance : std::uint8_t { one_switch, switches, host_bridge, numa_node, across_numa, unknown };
const char* name_of(Distance distance);

struct PciPath {
  Distance distance = Distance::unknown;
  std::vector<host::Bridge> bridges;  // from one device to the other

  bool below_root_complex() const { return distance <= Distance::switches; }
  host::State acs_redirects() const;
};

PciPath path_between(const host::PciPlace& a, const host::PciPlace& b);

// Whether Linux lets the two devices map each other's memory (pci_p2pdma_distance).
host::State kernel_accepts_path(const host::Cpu& cpu, const host::PciPlace& a, const host::PciPlace& b);

// How to stop the path's bridges from redirecting, leaving out those known not to.
std::string acs_fix(const PciPath& path);

// ACS and IOMMU settings that can slow or break zero-copy between the two.
std::vector<Reason> path_warnings(const host::PciPlace& gpu, const host::PciPlace& nic);

// What to suspect when a registration passed and the bytes did not arrive.
Reason path_fault(const host::PciPlace& gpu, const host::PciPlace& nic);

}  // namespace skua::md
