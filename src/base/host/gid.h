#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace skua::host {

using GidAddress = std::array<std::uint8_t, 16>;

struct Gid {
  int index = 0;
  GidAddress address{};
  bool roce_v2 = false;
};

// RoCE v2 with a routable address (IPv4 before IPv6), then link-local v2, then v1. Holes are skipped.
std::optional<Gid> choose_gid(std::span<const Gid> table);

// RoCE v2 maps an IPv4 address to ::ffff:a.b.c.d.
bool is_ipv4(const GidAddress& address);

std::string to_string(const GidAddress& address);
std::optional<GidAddress> parse_gid(std::string_view text);

// Better kinds come first.
enum class GidKind : std::uint8_t { ipv4, ipv6, link_local, hole };
GidKind kind_of(const GidAddress& address);

}  // namespace skua::host
