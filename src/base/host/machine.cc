#include "base/host/machine.h"

#include <linux/capability.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/host/kernel.h"

namespace skua::host {
namespace {

constexpr const char* kNics = "/sys/class/infiniband";

// Splits "key : value".
std::pair<std::string_view, std::string_view> field_of(Line line) {
  const std::size_t colon = line.text.find(':');
  if (colon == std::string_view::npos) return {};
  return {trim(line.text.substr(0, colon)), trim(line.text.substr(colon + 1))};
}

Cpu collect_cpu(Root& root) {
  // Any other name may be a damaged "AuthenticAMD", and must not rule a route out.
  constexpr std::string_view makers[] = {"AuthenticAMD", "GenuineIntel", "HygonGenuine",
                                         "CentaurHauls", "Shanghai",     "IBM/S390"};
  Cpu cpu;
  const bool read = root.read_lines("/proc/cpuinfo", [&](Line line) {
    const auto [key, value] = field_of(line);
    if (key == "vendor_id" && std::ranges::count(makers, value) != 0) cpu.vendor = value;
    if (key == "cpu family") cpu.family = to_number(value);
    if (key == "CPU implementer" || key == "isa" || (key == "cpu" && value.starts_with("POWER")))
      cpu.vendor = "other";
    return cpu.vendor.empty() || (!cpu.family && cpu.vendor != "other");
  });
  if (read && cpu.vendor.empty()) root.reject("names no known CPU maker");
  return cpu;
}

Fact collect_peer_memory(Root& root, const GpuFamily& family) {
  std::vector<std::string> paths;
  for (const char* client : family.peer_clients) {
    for (const char* top : {"/sys/kernel/mm", "/sys/kernel", "/sys"})
      paths.push_back(fmt::format("{}/memory_peers/{}/version", top, client));
  }
  for (const char* module : family.peer_modules)
    paths.push_back(fmt::format("/sys/module/{}/version", module));

  Fact fact{State::no, ""};
  for (const std::string& path : paths) {
    if (root.first_line(path)) return {State::yes, path};
    if (root.last_outcome() == Source::Outcome::skipped) fact.state = State::unknown;
  }
  return fact;
}

GpuStack collect_stack(Root& root, const GpuFamily& family) {
  GpuStack stack;
  stack.family = family.name;
  const std::string path = fmt::format("/sys/module/{}/version", family.module);
  if (const auto version = root.first_line(path); version && parse_version(*version)) {
    stack.has_version = {State::yes, path};
    stack.version = *version;
  } else if (version) {
    root.reject("not a version");
  } else if (root.last_outcome() == Source::Outcome::missing) {
    stack.has_version = {State::no, path};
  }
  if (family.banner_path != nullptr)
    stack.banner = banner_of(root.first_line(family.banner_path).value_or(""));
  stack.peer_memory = collect_peer_memory(root, family);
  return stack;
}

// Display controllers and processing accelerators, but not a card's sound function or a fabric switch.
// Where the class or the vendor cannot be read, the driver tells.
std::optional<std::size_t> family_of(Root& root, const std::string& folder,
                                     std::span<const GpuFamily* const> families) {
  const auto kind = root.number(folder + "/class", 16);
  if (kind && *kind >> 16 != 0x03 && *kind >> 16 != 0x12) return std::nullopt;
  const auto vendor = kind ? root.number(folder + "/vendor", 16) : std::nullopt;
  const auto driver = vendor ? std::nullopt : root.link_name(folder, "driver");
  for (std::size_t i = 0; i < families.size(); ++i) {
    if (vendor == families[i]->pci_vendor || driver == families[i]->module) return i;
  }
  return std::nullopt;
}

Gpu collect_gpu(Root& root, const std::string& folder, const GpuFamily& family) {
  const auto attribute = [&](const char* name) {
    return name == nullptr ? std::nullopt : root.number(fmt::format("{}/{}", folder, name));
  };
  Gpu gpu{collect_pci_place(root, folder), collect_largest_bar(root, folder),
          attribute(family.memory_attribute), attribute(family.visible_attribute)};
  gpu.place.address = base_name(folder);
  // "Other display controller" is the class of some integrated GPUs, and of some accelerators.
  constexpr std::uint64_t kVga = 0x0300, kOtherDisplay = 0x0380,
                          kMostIntegratedBytes = std::uint64_t{16} << 30;
  const std::uint64_t kind = root.number(folder + "/class", 16).value_or(0) >> 8;
  gpu.is_display_adapter =
      kind == kVga || (kind == kOtherDisplay && gpu.memory_bytes <= kMostIntegratedBytes);
  return gpu;
}

void collect_gid(Root& root, const std::string& folder, Port& port) {
  std::vector<Gid> table;
  const auto entries = root.list(folder + "/gids");
  bool all_read = !entries.empty();
  for (const std::string& entry : entries) {
    const auto index = to_number(entry);
    if (!index || *index > UINT16_MAX) continue;
    const auto text = root.first_line(fmt::format("{}/gids/{}", folder, entry));
    const auto address = parse_gid(text.value_or(""));
    if (text && !address) root.reject("not a GID");
    all_read = all_read && address;
    if (!address || kind_of(*address) == GidKind::hole) continue;
    const auto type = root.first_line(fmt::format("{}/gid_attrs/types/{}", folder, entry));
    table.push_back({static_cast<int>(*index), *address, type == "RoCE v2"});
  }
  port.gid = choose_gid(table);
  if (port.gid || all_read) port.has_gid = port.gid ? State::yes : State::no;
}

// "4: ACTIVE"
std::string collect_port_state(Root& root, const std::string& folder) {
  const auto text = root.first_line(folder + "/state");
  if (!text) return "";
  constexpr const char* names[] = {"NOP", "DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER"};
  const auto number = to_number(field_of({*text}).first);
  if (number && *number < std::size(names)) return names[*number];
  root.reject("not a port state");
  return "";
}

}  // namespace

std::string banner_of(std::string_view line) { return std::string(trim(line.substr(0, line.find('(')))); }

Machine collect_machine(Root& root, std::span<const GpuFamily* const> families) {
  Machine machine{collect_cpu(root), {}, {}};
  for (const GpuFamily* family : families) machine.stacks.push_back(collect_stack(root, *family));
  for (const std::string& address : root.list(kPciDevices)) {
    const std::string folder = fmt::format("{}/{}", kPciDevices, address);
    if (!is_pci_address(address)) continue;
    if (const auto family = family_of(root, folder, families))
      machine.stacks[*family].gpus.push_back(collect_gpu(root, folder, *families[*family]));
  }
  for (const std::string& name : root.list(kNics)) {
    const std::string folder = fmt::format("{}/{}", kNics, name);
    if (root.resolve(folder)) machine.nics.push_back({name, collect_pci_place(root, folder + "/device")});
  }
  return machine;
}

std::vector<Port> collect_ports(Root& root, const Nic& nic) {
  std::vector<Port> ports;
  const std::string all = fmt::format("{}/{}/ports", kNics, nic.name);
  for (const std::string& entry : root.list(all)) {
    const auto number = to_number(entry);
    if (!number) continue;
    const std::string folder = fmt::format("{}/{}", all, entry);
    Port& port = ports.emplace_back();
    port.number = *number;
    port.state = collect_port_state(root, folder);
    port.link_layer = root.first_line(folder + "/link_layer").value_or("");
    port.rate = root.first_line(folder + "/rate").value_or("");
    collect_gid(root, folder, port);
  }
  if (ports.empty()) ports.emplace_back();  // every NIC has one, even if nothing is known of it
  return ports;
}

Limits collect_limits(Root& root) {
  Limits limits;
  root.read_lines("/proc/self/limits", [&](Line line) {
    constexpr std::string_view label = "Max locked memory";
    if (!line.text.starts_with(label)) return true;
    line.text.remove_prefix(label.size());
    const std::string_view soft = take_word(line.text);
    limits.memlock_bytes = soft == "unlimited" ? Limits::kUnlimited : to_number(soft);
    return false;
  });
  if (rlimit limit{}; !limits.memlock_bytes && root.is_live() && getrlimit(RLIMIT_MEMLOCK, &limit) == 0)
    limits.memlock_bytes = limit.rlim_cur;
  root.read_lines("/proc/self/status", [&](Line line) {
    auto [key, value] = field_of(line);
    if (key == "CapEff")
      limits.may_exceed_memlock = (to_number(value, 16).value_or(0) >> CAP_IPC_LOCK & 1) != 0;
    if (key == "Seccomp") limits.seccomp = value != "0";
    if (key == "VmPin") limits.pinned_bytes = to_number(take_word(value)).value_or(0) << 10;
    return true;
  });
  return limits;
}

}  // namespace skua::host
