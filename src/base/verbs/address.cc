#include "base/verbs/address.h"

#include <algorithm>

namespace skua::verbs {
namespace {

constexpr std::size_t kSubnetPrefixBytes = 8;

bool can_pair(Network network, const host::GidAddress& own, const host::GidAddress& peer) {
  if (network == Network::infiniband) return std::equal(&own[0], &own[kSubnetPrefixBytes], peer.begin());
  return network == Network::roce_v1 ||
         (host::is_ipv4(own) == host::is_ipv4(peer) && host::kind_of(own) == host::kind_of(peer));
}

}  // namespace

std::string PortAddress::describe(const host::GidAddress& gid) const {
  if (network == Network::infiniband) return fmt::format("LID {}, GID {}", lid, host::to_string(gid));
  return fmt::format("GID {} (RoCE v{})", host::to_string(gid), network == Network::roce_v1 ? 1 : 2);
}

Result<std::vector<Path>> PortAddress::paths_to(const PortAddress& peer) const {
  const auto apart = [&](const char* obstacle) {
    return fail(UCS_ERR_UNREACHABLE, "{} and {} are on different {}", describe(), peer.describe(), obstacle);
  };
  if (network != peer.network) return apart("kinds of network");
  if ((partition | kFullMember) != (peer.partition | kFullMember) ||
      ((partition | peer.partition) & kFullMember) == 0) {
    return fail(UCS_ERR_UNREACHABLE,
                "partition keys {:#x} and {:#x} do not admit each other; set UCX_SKUA_RC_PKEY", partition,
                peer.partition);
  }
  std::vector<Path> paths;
  // The hosts of a cluster are set up alike, so GIDs at the same place come first.
  for (const bool same_place : {true, false}) {
    for (std::size_t i = 0; i < gids.size(); ++i) {
      for (std::size_t j = 0; j < peer.gids.size(); ++j) {
        if ((i == j) != same_place || !can_pair(network, gids[i], peer.gids[j])) continue;
        paths.push_back({gids[i], peer.gids[j], peer.lid});
      }
    }
  }
  // Link-local packets bypass the site's VLANs and routes, so they come last.
  std::stable_partition(paths.begin(), paths.end(), [](const Path& path) {
    return host::kind_of(path.source) != host::GidKind::link_local;
  });
  if (paths.empty()) return apart(network == Network::infiniband ? "subnets" : "versions or scopes of IP");
  return paths;
}

}  // namespace skua::verbs
