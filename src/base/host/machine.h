#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/host/gid.h"
#include "base/host/pci.h"
#include "base/host/root.h"

namespace skua::host {

// Where one vendor's GPUs and drivers show in /sys and /proc.
struct GpuFamily {
  const char* name;  // of its plugin: "cuda"
  std::uint64_t pci_vendor;
  const char* module;
  const char* banner_path;        // a description of the kernel driver; may be null
  const char* memory_attribute;   // a GPU's memory in bytes; may be null
  const char* visible_attribute;  // how much of that its BAR shows; may be null
  const char* spilled_attribute;  // how much host memory stands in for it; may be null
  std::span<const char* const> peer_clients;
  std::span<const char* const> peer_modules;
};

struct Gpu {
  PciPlace place;
  std::optional<std::uint64_t> bar_bytes;
  std::optional<std::uint64_t> memory_bytes;
  std::optional<std::uint64_t> visible_bytes;
  bool is_display_adapter = false;  // of a kind that may be there for a screen alone
};

// One family's part of a machine.
struct GpuStack {
  std::string family;
  Fact has_version;  // a module that is part of the kernel's own tree has none
  std::string version;
  std::string banner;
  Fact peer_memory;
  std::vector<Gpu> gpus;
};

// A driver's description of itself, without who built it where.
std::string banner_of(std::string_view line);

struct Nic {
  std::string name;  // "mlx5_0"
  PciPlace place;
};

struct Cpu {
  std::string vendor;  // "AuthenticAMD", "other" off x86, empty where unknown
  std::optional<std::uint64_t> family;
};

struct Machine {
  Cpu cpu;
  std::vector<GpuStack> stacks;  // one for each family
  std::vector<Nic> nics;
};

Machine collect_machine(Root& root, std::span<const GpuFamily* const> families);

struct Port {
  std::uint64_t number = 1;
  std::string state;  // "ACTIVE"; empty where unknown, as are the next two
  std::string link_layer;
  std::string rate;
  State has_gid = State::unknown;
  std::optional<Gid> gid;
};

std::vector<Port> collect_ports(Root& root, const Nic& nic);

// The limits on the reading process.
struct Limits {
  std::optional<std::uint64_t> memlock_bytes;  // kUnlimited for none
  std::uint64_t pinned_bytes = 0;
  bool may_exceed_memlock = false;  // CAP_IPC_LOCK
  bool seccomp = false;

  static constexpr std::uint64_t kUnlimited = UINT64_MAX;
};

Limits collect_limits(Root& root);

}  // namespace skua::host
