#pragma once

#include <array>
#include <optional>
#include <string>

#include "base/host/root.h"

namespace skua::host {

inline constexpr std::size_t kMostConfigBytes = std::size_t{64} << 20;
inline constexpr std::size_t kMostSymbolBytes = std::size_t{512} << 20;
inline constexpr const char* kSymbolsPath = "/proc/kallsyms";

using Version = std::array<std::uint64_t, 3>;

// The leading numbers of "6.8.0-60-generic"; at least two of them.
std::optional<Version> parse_version(std::string_view text);

struct KernelConfig {
  std::string version;  // from the header; empty without one
  bool p2pdma = false;
  State move_notify = State::unknown;  // unknown where the option is not mentioned

  bool operator==(const KernelConfig&) const = default;
};

Result<KernelConfig> parse_kernel_config(const Input& input);

// The shortest text that parses to `config`.
std::string to_text(const KernelConfig& config);

// Whether a config with `version` in its header can be that of `release`.
bool names_release(std::string_view version, std::string_view release);

struct KernelSymbols {
  bool p2pdma = false;
  bool move_notify = false;

  bool operator==(const KernelSymbols&) const = default;
};

// A damaged list is an error, unless it shows p2pdma: damage must not pass for absence.
Result<KernelSymbols> parse_kernel_symbols(const Input& input);
std::string to_text(const KernelSymbols& symbols);

struct Kernel {
  std::string release;  // empty where unknown
  Fact p2pdma;
  Fact move_notify;
};

// `preferred_config` outranks the usual places; it may be empty.
Kernel collect_kernel(Root& root, const std::string& preferred_config);

}  // namespace skua::host
