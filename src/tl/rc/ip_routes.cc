#include "tl/rc/ip_routes.h"

#include <linux/rtnetlink.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <optional>

#include "base/file_descriptor.h"

namespace skua::rc {
namespace {

using Route = IpRoutes::Route;

constexpr std::size_t kMaxRoutes = 65536;
constexpr std::size_t kReplyBytes = 32768;  // the most that the kernel sends at once
constexpr unsigned kMappedBits = 96;
constexpr unsigned kLoopback = 1;  // some VRF set-ups route through it

std::optional<Route> parse(nlmsghdr* message) {
  auto* header = static_cast<rtmsg*>(NLMSG_DATA(message));
  const bool ipv4 = header->rtm_family == AF_INET;
  if (header->rtm_type != RTN_UNICAST || (!ipv4 && header->rtm_family != AF_INET6)) return std::nullopt;
  const unsigned skipped = ipv4 ? kMappedBits : 0;
  Route route{.bits = skipped + header->rtm_dst_len};
  if (ipv4) route.prefix[10] = route.prefix[11] = 0xff;
  int left = static_cast<int>(RTM_PAYLOAD(message));
  for (rtattr* field = RTM_RTA(header); RTA_OK(field, left); field = RTA_NEXT(field, left)) {
    const std::size_t length = RTA_PAYLOAD(field);
    if (field->rta_type == RTA_DST && skipped / 8 + length == route.prefix.size()) {
      std::memcpy(&route.prefix[skipped / 8], RTA_DATA(field), length);
    } else if (field->rta_type == RTA_OIF && length == sizeof route.interface) {
      std::memcpy(&route.interface, RTA_DATA(field), length);
    }
  }
  return route;
}

// Of all tables, since each rail may have its own. Empty unless all were read.
std::vector<Route> read_routes() {
  const FileDescriptor kernel(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
  const struct {
    nlmsghdr header;
    rtmsg filter;
  } request{{sizeof request, RTM_GETROUTE, NLM_F_REQUEST | NLM_F_DUMP, 0, 0}, {}};
  if (!kernel || send(kernel.get(), &request, sizeof request, 0) < 0) return {};

  std::vector<Route> routes;
  std::vector<nlmsghdr> reply(kReplyBytes / sizeof(nlmsghdr));
  while (routes.size() < kMaxRoutes) {
    // The kernel writes each part of its answer as the one before is taken.
    ssize_t left = recv(kernel.get(), reply.data(), kReplyBytes, MSG_DONTWAIT);
    if (left <= 0) break;
    for (nlmsghdr* message = reply.data(); NLMSG_OK(message, left); message = NLMSG_NEXT(message, left)) {
      if (message->nlmsg_type == NLMSG_DONE) return routes;
      if (message->nlmsg_type != RTM_NEWROUTE) return {};
      if (const auto route = parse(message)) routes.push_back(*route);
    }
  }
  return {};
}

bool covers(const Route& route, const host::GidAddress& address) {
  for (unsigned byte = 0; byte < address.size() && 8 * byte < route.bits; ++byte) {
    const unsigned free_bits = 8 - std::min(8U, route.bits - 8 * byte);
    if ((route.prefix[byte] ^ address[byte]) >> free_bits != 0) return false;
  }
  return true;
}

}  // namespace

bool IpRoutes::lead_to(unsigned interface, const host::GidAddress& peer) const {
  const bool ipv4 = host::is_ipv4(peer);
  return std::ranges::any_of(routes_, [&](const Route& route) {
    return (route.interface == interface || route.interface <= kLoopback) && covers(route, peer) &&
           (!ipv4 || route.bits >= kMappedBits);
  });
}

bool IpRoutes::rule_out(unsigned interface, const host::GidAddress& peer) {
  const std::lock_guard lock(mutex_);
  if (interface == 0 || lead_to(interface, peer)) return false;
  if (const auto now = std::chrono::steady_clock::now(); now >= fresh_until_) {
    routes_ = read_routes();
    fresh_until_ = now + std::chrono::seconds(1);
  }
  return std::ranges::count(routes_, interface, &Route::interface) != 0 && !lead_to(interface, peer);
}

}  // namespace skua::rc
