#include "api/skua.h"

#include <algorithm>
#include <cstdio>
#include <optional>

#include "base/counters.h"
#include "base/ucx/boundary.h"
#include "base/ucx/memory_events.h"
#include "md/gpu/vendors.h"
#include "md/registry/registry.h"
#include "md/registry/route_choice.h"

// What the C interface does within one UCX. libskua passes the calls on: see loader.cc.
namespace skua::api {
namespace {

static_assert(SKUA_COUNTER_COUNT == kCounterCount);
static_assert(SKUA_COUNTER_SERVED_BYTES == static_cast<int>(Counter::served_bytes));
static_assert(SKUA_COUNTER_DOWNGRADES == static_cast<int>(Counter::downgrades));
static_assert(SKUA_COUNTER_RELAY_BYTES == static_cast<int>(Counter::relay_bytes));
static_assert(SKUA_ROUTE_STAGED == static_cast<int>(Route::staged));
static_assert(SKUA_ROUTE_RELAY == static_cast<int>(Route::relay));

template <class Body>
skua_status_t guarded_call(Body body) noexcept {
  try {
    return body();
  } catch (...) {
    ucx::status_of_exception();
    return SKUA_ERROR_OTHER;
  }
}

std::optional<md::Range> range_of(const void* address, std::size_t length) {
  const auto begin = reinterpret_cast<std::uintptr_t>(address);
  if (begin == 0 || begin + length <= begin) return std::nullopt;
  return md::Range{begin, begin + length};
}

// skua_memory_type_t has the values of ucs_memory_type_t.
skua_memory_type_t type_of(const md::Allocation& allocation) {
  const bool managed = allocation.kind == md::MemoryKind::managed;
  const md::Vendor& vendor = md::vendor_of(*allocation.runtime);
  return static_cast<skua_memory_type_t>(managed ? vendor.managed_type : vendor.device_type);
}

struct Trial {
  skua_status_t status = SKUA_OK;
  Route route = Route::staged;
  std::string why{};

  // Lower is better.
  auto rank() const { return std::tuple(status, route == Route::staged, !why.empty()); }
};

Trial try_route(md::Range range, const Settings& settings, md::Nic* nic) {
  md::Binding binding(range, range, UCT_MD_MEM_ACCESS_RMA);
  if (!binding.range.holds(range)) return {SKUA_ERROR_ARGUMENT};
  md::choose_route(binding, settings, nic, [] { return false; });
  Trial trial{binding.refusal ? SKUA_ERROR_NO_ROUTE : SKUA_OK, binding.access.route};
  if (nic == nullptr && binding.is_gpu()) {
    trial.why =
        "no-nic: no UCP context has a NIC open for skua_rc; fix: Ask after ucp_init, or run skua_info.\n";
  }
  for (const md::Reason& reason : binding.reasons) {
    trial.why += fmt::format("{}: {}; fix: {}\n", reason.code, reason.text, reason.fix);
  }
  if (trial.why.empty() && nic != nullptr && trial.route == Route::staged) {
    trial.why = "route-disabled: UCX_SKUA_ROUTES prefers staging; fix: Unset UCX_SKUA_ROUTES.\n";
  }
  return trial;
}

Trial best_route(md::Range range, const char* nic_name) {
  const std::string_view name = nic_name != nullptr ? nic_name : "";
  std::optional<Trial> best;
  md::Registry::for_each_nic([&](md::Nic& nic, const Settings& settings) {
    if (nic_name != nullptr && nic.answers().name != name.substr(0, name.find(':'))) return;
    if (best && best->rank() == Trial{SKUA_OK, Route::dmabuf}.rank()) return;
    const Trial trial = try_route(range, settings, &nic);
    if (!best || trial.rank() < best->rank()) best = trial;
  });
  if (best) return *best;
  if (nic_name != nullptr) return {SKUA_ERROR_NO_NIC};
  return try_route(range, Settings::read(), nullptr);
}

// The only way into UCP's caches is to report a free, after which its memory-type cache would take a
// live GPU buffer for host memory. Marked as unknown, the range is asked about again.
void drop_from_ucp(md::Range range) {
  const ucx::MemoryRange unknown{range.begin, range.length(), UCS_MEMORY_TYPE_UNKNOWN};
  ucx::report_free(unknown);
  ucx::abi::MemoryAttributes nothing{};
  if (md::any_gpu()) ucx::describe_memory(unknown, nothing);
}

}  // namespace
}  // namespace skua::api

skua_status_t skua_query_memory(const void* address, skua_memory_type_t* type, int* device) {
  if (type == nullptr) return SKUA_ERROR_ARGUMENT;
  return skua::api::guarded_call([&] {
    const auto allocation = skua::md::classify(address);
    *type = allocation ? skua::api::type_of(*allocation) : SKUA_MEMORY_HOST;
    if (device != nullptr) *device = allocation ? allocation->device : -1;
    return SKUA_OK;
  });
}

skua_status_t skua_query_route(const void* address, size_t length, const char* nic, skua_route_t* route,
                               char* why, size_t why_size) {
  if (why != nullptr && why_size != 0) *why = '\0';
  const auto range = skua::api::range_of(address, length);
  if (!range || route == nullptr || (why == nullptr && why_size != 0)) return SKUA_ERROR_ARGUMENT;
  return skua::api::guarded_call([&] {
    const auto trial = skua::api::best_route(*range, nic);
    if (why_size != 0) why[trial.why.copy(why, why_size - 1)] = '\0';
    if (trial.status == SKUA_OK) *route = static_cast<skua_route_t>(trial.route);
    return trial.status;
  });
}

skua_status_t skua_read_counters(uint64_t* values, size_t count) {
  if (values == nullptr && count != 0) return SKUA_ERROR_ARGUMENT;
  std::fill_n(values, count, 0);
  skua_core_read_counters(values, count);
  return SKUA_OK;
}

skua_status_t skua_drop_registrations(const void* address, size_t length) {
  const auto range = skua::api::range_of(address, length);
  if (!range && length != 0) return SKUA_ERROR_ARGUMENT;
  return skua::api::guarded_call([&] {
    if (range) skua::api::drop_from_ucp(*range);
    skua::md::Registry::drop_all_cached();
    return SKUA_OK;
  });
}
