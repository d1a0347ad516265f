#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/host/gid.h"
#include "base/result.h"

namespace skua::verbs {

inline constexpr std::uint16_t kFullMember = 0x8000;

enum class Network : std::uint8_t { infiniband = 1, roce_v1 = 2, roce_v2 = 3 };

// One way from a port of ours to a peer's.
struct Path {
  host::GidAddress source{};
  host::GidAddress destination{};
  std::uint16_t lid = 0;  // the peer's

  auto operator<=>(const Path&) const = default;  // NOLINT(modernize-use-nullptr)
};

struct PortAddress {
  Network network = Network::infiniband;
  std::uint16_t lid = 0;
  std::vector<host::GidAddress> gids;  // at least one, the best first
  std::uint16_t partition = 0xffff;    // its key, with kFullMember

  bool operator==(const PortAddress&) const = default;

  // "GID ::ffff:192.0.2.1 (RoCE v2)"
  std::string describe(const host::GidAddress& gid) const;
  std::string describe() const { return describe(gids.front()); }

  // Every pair of GIDs between which packets can pass, as far as the addresses tell; the likeliest first.
  Result<std::vector<Path>> paths_to(const PortAddress& peer) const;
};

}  // namespace skua::verbs
