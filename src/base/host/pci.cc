#include "base/host/pci.h"

#include <linux/pci_regs.h>

#include <algorithm>

namespace skua::host {
namespace {

constexpr int kBarCount = 6;
constexpr std::size_t kAcsBytes = 8;

std::uint32_t little_endian(std::string_view space, std::size_t offset, std::size_t size) {
  std::uint32_t value = 0;
  while (size-- > 0) value = value << 8 | static_cast<unsigned char>(space[offset + size]);
  return value;
}

State acs_in(std::string_view space) {
  std::size_t offset = PCI_CFG_SPACE_SIZE;
  // The list may loop.
  for (std::size_t left = PCI_CFG_SPACE_EXP_SIZE / kAcsBytes; left > 0; --left) {
    if (offset < PCI_CFG_SPACE_SIZE || offset + kAcsBytes > space.size()) break;
    const std::uint32_t header = little_endian(space, offset, 4);
    if (header == UINT32_MAX) break;
    if (PCI_EXT_CAP_ID(header) == PCI_EXT_CAP_ID_ACS) {
      const std::uint32_t control = little_endian(space, offset + PCI_ACS_CTRL, 2);
      return (control & (PCI_ACS_RR | PCI_ACS_CR | PCI_ACS_EC)) != 0 ? State::yes : State::no;
    }
    offset = PCI_EXT_CAP_NEXT(header);
    if (offset == 0) return State::no;
  }
  return State::unknown;
}

Bridge collect_bridge(Root& root, const std::string& folder) {
  Bridge bridge{base_name(folder)};
  root.read(folder + "/config", [&](const Input& input) -> Result<> {
    const auto redirects = parse_acs(input);
    SKUA_TRY(redirects);
    bridge.acs_redirects = *redirects;
    return {};
  });
  return bridge;
}

std::optional<HostBridge> collect_host_bridge(Root& root, const std::string& bus_folder) {
  const auto names = root.list(bus_folder);
  const auto first = std::ranges::find_if(names, is_pci_address);
  if (first == names.end()) return std::nullopt;
  const auto vendor = root.number(fmt::format("{}/{}/vendor", bus_folder, *first), 16);
  const auto device = root.number(fmt::format("{}/{}/device", bus_folder, *first), 16);
  if (!vendor || !device) return std::nullopt;
  return HostBridge{*first, *vendor, *device};
}

Iommu collect_iommu(Root& root, const std::string& folder) {
  if (!root.resolve(folder + "/iommu_group"))
    return root.last_outcome() == Source::Outcome::missing ? Iommu::off : Iommu::unknown;
  const std::string type = root.first_line(folder + "/iommu_group/type").value_or("");
  if (type == "identity") return Iommu::passthrough;
  return type.starts_with("DMA") ? Iommu::translated : Iommu::unknown;
}

}  // namespace

const char* name_of(Iommu mode) {
  constexpr const char* names[] = {"unknown", "off", "passthrough", "translated"};
  return names[static_cast<int>(mode)];
}

bool is_pci_address(std::string_view text) {
  constexpr std::string_view shape = "xxxx:xx:xx.x";
  if (text.size() < shape.size()) return false;
  const std::size_t extra = text.size() - shape.size();  // domains may have more digits
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char wanted = i < extra ? 'x' : shape[i - extra];
    if (wanted == 'x' ? !to_number(text.substr(i, 1), 16) : text[i] != wanted) return false;
  }
  return true;
}

PciPlace collect_pci_place(Root& root, const std::string& folder) {
  PciPlace place;
  const std::string location = root.resolve(folder).value_or("");
  std::string above = location;
  // An auxiliary device, such as a subfunction, hangs below the PCI function that does its DMA.
  while (!above.empty() && !is_pci_address(base_name(above))) above.erase(above.rfind('/'));
  if (above.empty()) return place;

  place.address = base_name(above);
  place.driver = root.link_name(above, "driver").value_or("");
  place.numa_node = to_number(root.first_line(above + "/numa_node").value_or(""));
  place.iommu = collect_iommu(root, above);
  for (above.erase(above.rfind('/')); is_pci_address(base_name(above)); above.erase(above.rfind('/')))
    place.bridges.insert(place.bridges.begin(), collect_bridge(root, above));
  if (const std::string bus = base_name(above); bus.starts_with("pci")) {
    place.root_bus = bus;
    place.host_bridge = collect_host_bridge(root, above);
  }
  return place;
}

std::optional<std::uint64_t> collect_largest_bar(Root& root, const std::string& folder) {
  std::uint64_t largest = 0;
  int count = 0;
  const bool read = root.read_lines(folder + "/resource", [&](Line line) {
    const auto start = to_number(take_word(line.text), 16);
    const auto end = to_number(take_word(line.text), 16);
    if (start && end && *end > *start) largest = std::max(largest, *end - *start + 1);
    return ++count < kBarCount;
  });
  return read && largest != 0 ? std::optional(largest) : std::nullopt;
}

Result<State> parse_acs(const Input& input) {
  std::string space(PCI_CFG_SPACE_EXP_SIZE, '\0');
  std::size_t size = 0;
  while (size < space.size()) {
    const auto count = input(std::span(space).subspan(size));
    SKUA_TRY(count);
    if (*count == 0) break;
    size += *count;
  }
  if (size < PCI_STD_HEADER_SIZEOF) return fail(UCS_ERR_INVALID_PARAM, "not a PCI configuration space");
  return acs_in(std::string_view(space).substr(0, size));
}

std::string to_config_space(State acs_redirects) {
  if (acs_redirects == State::unknown) return std::string(PCI_STD_HEADER_SIZEOF, '\0');
  std::string space(PCI_CFG_SPACE_SIZE + kAcsBytes, '\0');
  space[PCI_CFG_SPACE_SIZE] = PCI_EXT_CAP_ID_ACS;
  if (acs_redirects == State::yes) space[PCI_CFG_SPACE_SIZE + PCI_ACS_CTRL] = PCI_ACS_RR | PCI_ACS_CR;
  return space;
}

}  // namespace skua::host
