#pragma once

#include <chrono>
#include <mutex>
#include <vector>

#include "base/host/gid.h"

namespace skua::rc {

// Where the kernel's routing tables lead from each network interface. The rails of a cluster are often
// subnets with no router between them, and UCP pairs any two NICs that are said to reach each other.
class IpRoutes {
 public:
  struct Route {
    host::GidAddress prefix{};  // IPv4 is mapped, as in a GID
    unsigned bits = 0;
    unsigned interface = 0;  // 0 for a route with several next hops
  };

  // False where the tables cannot be read, or know nothing of the interface. Any thread may call.
  bool rule_out(unsigned interface, const host::GidAddress& peer);

 private:
  bool lead_to(unsigned interface, const host::GidAddress& peer) const;

  std::mutex mutex_;
  std::vector<Route> routes_;
  std::chrono::steady_clock::time_point fresh_until_;
};

}  // namespace skua::rc
