#include <algorithm>
#include <cctype>

#include "base/host/kernel.h"

namespace skua::host {
namespace {

constexpr std::string_view kP2pdmaOption = "CONFIG_PCI_P2PDMA";
constexpr std::string_view kMoveNotifyOption = "CONFIG_DMABUF_MOVE_NOTIFY";
// dma_pci_p2pdma_supported and dma_buf_move_notify exist with the options off, and prove nothing.
constexpr std::string_view kP2pdmaSymbol = "pci_p2pdma_distance_many";
constexpr std::string_view kMoveNotifySymbol = "dma_buf_invalidate_mappings";
// Linked after the PCI code, so a list that has it was not cut before the answer.
constexpr std::string_view kLaterSymbol = "dma_buf_export";

struct Option {
  std::string_view name;
  bool on = false;
};

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// "CONFIG_X=value" or "# CONFIG_X is not set".
std::optional<Option> parse_option(std::string_view line) {
  Option option;
  if (line.starts_with('#')) {
    line.remove_prefix(1);
    option.name = take_word(line);
    if (take_word(line) != "is" || take_word(line) != "not" || take_word(line) != "set") return std::nullopt;
  } else {
    const std::size_t equals = line.find('=');
    if (equals == std::string_view::npos || equals + 1 == line.size()) return std::nullopt;
    option.name = trim(line.substr(0, equals));
    line.remove_prefix(equals + 1);
    option.on = take_word(line) == "y";
  }
  return option.name.starts_with("CONFIG_") ? std::optional(option) : std::nullopt;
}

// "# Linux/x86 6.8.4 Kernel Configuration"
std::string_view version_in_header(std::string_view line) {
  if (take_word(line) != "#" || !take_word(line).starts_with("Linux/")) return {};
  const std::string_view version = take_word(line);
  return parse_version(version) && line.ends_with("Kernel Configuration") ? version : "";
}

// Every kernel's config comes to one of these no earlier than to the PCI options. A file without any is
// another program's config, or ends before the place where the answer would be.
bool reaches_pci(std::string_view option) {
  constexpr std::string_view later[] = {kP2pdmaOption, "CONFIG_DMA_SHARED_BUFFER", "CONFIG_DMABUF_",
                                        "CONFIG_INFINIBAND"};
  return option == "CONFIG_PCI" ||
         std::ranges::any_of(later, [&](std::string_view start) { return option.starts_with(start); });
}

bool is_partial_option(std::string_view line) {
  constexpr std::string_view start = "CONFIG_";
  if (line.starts_with('#')) line = trim(line.substr(1));
  return !line.empty() && (line.starts_with(start) || start.starts_with(line));
}

// "ADDRESS TYPE NAME [MODULE]". Some kernels print a hidden address as "(null)".
std::string_view symbol_in(std::string_view line) {
  const std::string_view address = take_word(line);
  if (address != "(null)" && !to_number(address, 16)) return {};
  return take_word(line).size() == 1 ? take_word(line) : "";
}

}  // namespace

std::optional<Version> parse_version(std::string_view text) {
  Version version{};
  std::size_t count = 0;
  while (count < version.size()) {
    const std::string_view digits(text.begin(), std::ranges::find_if_not(text, is_digit));
    const auto number = to_number(digits);
    if (!number) break;
    version[count++] = *number;
    text.remove_prefix(digits.size());
    if (!text.starts_with('.')) break;
    text.remove_prefix(1);
  }
  return count >= 2 ? std::optional(version) : std::nullopt;
}

bool names_release(std::string_view version, std::string_view release) {
  if (version.empty() || !release.starts_with(version)) return false;
  const bool splits_number = release.size() > version.size() && is_digit(release[version.size()]);
  return !splits_number && parse_version(version) == parse_version(release);
}

Result<KernelConfig> parse_kernel_config(const Input& input) {
  KernelConfig config;
  bool whole = false;
  bool cut = false;
  SKUA_TRY(for_each_line(input, kMostConfigBytes, [&](Line line) {
    if (const auto option = parse_option(line.text)) {
      whole = whole || reaches_pci(option->name);
      if (option->name == kP2pdmaOption) config.p2pdma = option->on;
      if (option->name == kMoveNotifyOption) config.move_notify = option->on ? State::yes : State::no;
    } else {
      cut = !line.terminated && is_partial_option(line.text);
      if (config.version.empty()) config.version = version_in_header(line.text);
    }
    return true;
  }));
  if (cut || (!whole && !config.version.empty())) return fail(UCS_ERR_INVALID_PARAM, "cut short");
  if (!whole) return fail(UCS_ERR_INVALID_PARAM, "not a kernel config");
  return config;
}

std::string to_text(const KernelConfig& config) {
  const auto option = [](std::string_view name, bool on) {
    return on ? fmt::format("{}=y\n", name) : fmt::format("# {} is not set\n", name);
  };
  std::string text;
  if (!config.version.empty()) text = fmt::format("# Linux/any {} Kernel Configuration\n", config.version);
  text += option(kP2pdmaOption, config.p2pdma);
  if (config.move_notify != State::unknown)
    text += option(kMoveNotifyOption, config.move_notify == State::yes);
  return text;
}

Result<KernelSymbols> parse_kernel_symbols(const Input& input) {
  KernelSymbols symbols;
  bool intact = true;
  bool past_pci = false;
  const auto read = for_each_line(input, kMostSymbolBytes, [&](Line line) {
    const std::string_view name = symbol_in(line.text);
    past_pci = past_pci || name == kLaterSymbol;
    const bool may_be_cut = !line.terminated && (!past_pci || kP2pdmaSymbol.starts_with(name));
    intact = intact && !may_be_cut && !name.empty();
    symbols.p2pdma = symbols.p2pdma || name == kP2pdmaSymbol;
    symbols.move_notify = symbols.move_notify || name == kMoveNotifySymbol;
    return !symbols.p2pdma || !symbols.move_notify;
  });
  if (symbols.p2pdma) return symbols;
  SKUA_TRY(read);
  if (!intact) return fail(UCS_ERR_INVALID_PARAM, "not a whole list of symbols");
  return symbols;
}

std::string to_text(const KernelSymbols& symbols) {
  const auto line = [](std::string_view name) { return fmt::format("{:016x} T {}\n", 0, name); };
  return line("_stext") + (symbols.p2pdma ? line(kP2pdmaSymbol) : "") +
         (symbols.move_notify ? line(kMoveNotifySymbol) : "");
}

}  // namespace skua::host
