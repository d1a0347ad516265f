#include "tl/copy/cost_asker.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <array>
#include <span>
#include <string_view>

namespace skua::tl::copy {

bool is_pricing_rendezvous_copy() {
  std::array<void*, 48> addresses{};
  const int depth = backtrace(addresses.data(), addresses.size());
  bool copy = false;  // and not the lane from a worker to itself
  for (void* address : std::span(addresses).first(depth)) {
    Dl_info found{};
    if (dladdr(address, &found) == 0 || found.dli_sname == nullptr) continue;
    const std::string_view function = found.dli_sname;
    if (function == "ucp_proto_rndv_ctrl_probe") return copy;
    copy = copy || function == "ucp_proto_init_add_buffer_copy_time";
  }
  return false;
}

}  // namespace skua::tl::copy
