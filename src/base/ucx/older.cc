#include "base/ucx/older.h"

#include "base/ucx/boundary.h"
#include "base/ucx/version.h"

namespace skua::ucx {
namespace {

decltype(abi::InternalOperations::iface_estimate_perf) estimate_newest;

ucs_status_t estimate_until18(uct_iface_h interface, abi::Performance* question) {
  auto& old = *reinterpret_cast<abi::PerformanceUntil18*>(question);
  // The fields from the latency on lie one bit lower.
  constexpr std::uint64_t kUnmoved = (std::uint64_t{1} << abi::PerformanceUntil18::kLatency) - 1;
  abi::Performance answer{};
  answer.field_mask = (old.field_mask & kUnmoved) | (old.field_mask & ~kUnmoved) << 1;
  const auto copy_common = [](auto& to, const auto& from) {
    to.operation = from.operation;
    to.local_memory_type = from.local_memory_type;
    to.remote_memory_type = from.remote_memory_type;
    to.local_sys_device = from.local_sys_device;
    to.remote_sys_device = from.remote_sys_device;
    to.send_pre_overhead = from.send_pre_overhead;
    to.send_post_overhead = from.send_post_overhead;
    to.recv_overhead = from.recv_overhead;
    to.bandwidth = from.bandwidth;
    to.latency = from.latency;
    to.max_inflight_eps = from.max_inflight_eps;
    to.flags = from.flags;
  };
  copy_common(answer, old);
  const ucs_status_t status = estimate_newest(interface, &answer);
  copy_common(old, answer);
  return status;
}

template <class Older>
const abi::InternalOperations* converted(const abi::InternalOperations& newest) {
  static Older older{};
  estimate_newest = newest.iface_estimate_perf;
  older.iface_estimate_perf = runs_since(19) ? estimate_newest : estimate_until18;
  older.iface_vfs_refresh = newest.iface_vfs_refresh;
  older.ep_query = newest.ep_query;
  older.ep_invalidate = Unsupported();
  older.ep_connect_to_ep_v2 = newest.ep_connect_to_ep_v2;
  older.iface_is_reachable_v2 = newest.iface_is_reachable_v2;
  older.ep_is_connected = newest.ep_is_connected;
  if constexpr (requires { older.ep_get_device_ep; }) older.ep_get_device_ep = newest.ep_get_device_ep;
  if constexpr (requires { older.iface_query_v2; }) {
    older.iface_query_v2 = uct_iface_base_query_v2;  // its attributes are not those of 1.22
    older.iface_mem_element_pack = Unsupported();
  }
  return reinterpret_cast<const abi::InternalOperations*>(&older);
}

ucs_memory_type_t unknown_type() {
  return static_cast<ucs_memory_type_t>(runs_since(21) ? abi::kUnknownMemory : abi::kUnknownMemoryUntil20);
}

}  // namespace

const abi::InternalOperations* in_running_layout(const abi::InternalOperations& newest) {
  static const auto* const table = runs_since(22)   ? &newest
                                   : runs_since(21) ? converted<abi::InternalOperationsUntil21>(newest)
                                   : runs_since(20) ? converted<abi::InternalOperationsUntil20>(newest)
                                                    : converted<abi::InternalOperationsUntil19>(newest);
  return table;
}

ucs_memory_type_t to_running(ucs_memory_type_t type) {
  return type == UCS_MEMORY_TYPE_UNKNOWN ? unknown_type() : type;
}

ucs_memory_type_t from_running(ucs_memory_type_t type) {
  return type >= unknown_type() || type > UCS_MEMORY_TYPE_UNKNOWN ? UCS_MEMORY_TYPE_UNKNOWN : type;
}

}  // namespace skua::ucx
