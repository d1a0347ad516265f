#include "base/host/gid.h"

#include <arpa/inet.h>

#include <algorithm>
#include <tuple>

namespace skua::host {

bool is_ipv4(const GidAddress& address) {
  constexpr std::array<std::uint8_t, 12> kMapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::equal(kMapped.begin(), kMapped.end(), address.begin());
}

GidKind kind_of(const GidAddress& address) {
  const auto zero = [&](std::size_t from, std::size_t to) {
    return std::all_of(address.begin() + from, address.begin() + to, [](auto byte) { return byte == 0; });
  };
  const bool link_local = address[0] == 0xfe && (address[1] & 0xc0) == 0x80;
  // InfiniBand shows an unused entry as the bare subnet prefix.
  if (zero(link_local ? 2 : 0, address.size())) return GidKind::hole;
  if (link_local) return GidKind::link_local;
  if (!is_ipv4(address)) return GidKind::ipv6;
  return address[12] == 169 && address[13] == 254 ? GidKind::link_local : GidKind::ipv4;
}

std::optional<Gid> choose_gid(std::span<const Gid> table) {
  const auto rank = [](const Gid& gid) {
    // v1 is not routed, so there the kind of address makes no difference.
    return std::tuple(!gid.roce_v2, gid.roce_v2 ? kind_of(gid.address) : GidKind::link_local, gid.index);
  };
  std::optional<Gid> best;
  for (const Gid& gid : table) {
    if (kind_of(gid.address) != GidKind::hole && (!best || rank(gid) < rank(*best))) best = gid;
  }
  return best;
}

std::string to_string(const GidAddress& address) {
  char text[INET6_ADDRSTRLEN];
  return inet_ntop(AF_INET6, address.data(), text, sizeof text);
}

std::optional<GidAddress> parse_gid(std::string_view text) {
  GidAddress address{};
  if (inet_pton(AF_INET6, std::string(text).c_str(), address.data()) != 1) return std::nullopt;
  return address;
}

}  // namespace skua::host
