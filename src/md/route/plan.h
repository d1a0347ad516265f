#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "base/settings.h"
#include "md/gpu/runtime.h"
#include "md/route/reason.h"

// The route decision as the transports see it, on the host that they run on. Host facts are collected
// once a process, and only when an answer depends on them. Any thread may call.
namespace skua::md {

// What verbs says of a NIC.
struct NicAnswers {
  std::string name;  // "mlx5_0"; empty where the NIC is not known
  std::optional<bool> imports_dmabuf;
};

struct RoutePlan {
  std::vector<Route> routes;        // worth trying, in order; empty if the settings leave none
  bool zero_copy_expected = false;  // a zero-copy one is likely to work, and not just worth a try
  std::vector<Reason> reasons;      // why each allowed zero-copy route is not among them
};

RoutePlan plan_routes(const Settings& settings, const Allocation& allocation, const NicAnswers& nic);

// Why a zero-copy route that was worth trying failed in the export or the registration.
Reason explain_refusal(Route route, const Allocation& allocation, const NicAnswers& nic, const Error& error);

// A route that has worked is there, whatever /sys shows, and later refusals are explained so.
void note_registration(Route route, const Allocation& allocation);

// What to suspect when the first zero-copy transfer ends in a protection error: ACS, and which bridges.
Reason explain_path_fault(const Allocation& allocation, const NicAnswers& nic);

// The limit, the amount needed and the fixes, if RLIMIT_MEMLOCK can be why `bytes` could not be pinned.
std::optional<Reason> explain_memlock(std::size_t bytes);

}  // namespace skua::md
