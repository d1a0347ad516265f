#include <cstring>

#include "api/skua.h"
#include "base/route.h"
#include "config.h"
#include "loader/preload.h"

// libskua needs neither UCX nor libstdc++, so it can join any process. The calls that need skua's plugins
// go on to skua.cc, which is loaded with them.
namespace {

[[gnu::constructor]] void load_with_library() { skua_preload_start(); }

template <auto Function, class... Args>
skua_status_t pass_on(const char* name, Args... args) {
  static void* known = nullptr;
  void* function = __atomic_load_n(&known, __ATOMIC_ACQUIRE);
  if (function == nullptr) function = skua_preload_find_api(name);
  if (function == nullptr) return SKUA_ERROR_NOT_LOADED;
  __atomic_store_n(&known, function, __ATOMIC_RELEASE);
  return reinterpret_cast<decltype(Function)>(function)(args...);
}

}  // namespace

const char* skua_version() { return PACKAGE_VERSION; }

const char* skua_status_string(skua_status_t status) {
  switch (status) {
    case SKUA_OK:
      return "success";
    case SKUA_ERROR_ARGUMENT:
      return "invalid argument";
    case SKUA_ERROR_NOT_LOADED:
      return "skua's plugins are not loaded; UCX's log says why";
    case SKUA_ERROR_NO_NIC:
      return "no UCP context has that NIC open for skua_rc";
    case SKUA_ERROR_NO_ROUTE:
      return "UCX_SKUA_ROUTES allows no route that works";
    case SKUA_ERROR_OTHER:
      return "failure; UCX's log says why";
  }
  return "unknown status";
}

const char* skua_route_name(skua_route_t route) {
  const bool known = static_cast<unsigned>(route) <= SKUA_ROUTE_RELAY;
  return known ? name_of(static_cast<skua::Route>(route)) : "unknown route";
}

skua_status_t skua_query_memory(const void* address, skua_memory_type_t* type, int* device) {
  return pass_on<skua_query_memory>(__func__, address, type, device);
}

skua_status_t skua_query_route(const void* address, size_t length, const char* nic, skua_route_t* route,
                               char* why, size_t why_size) {
  if (why != nullptr && why_size != 0) *why = '\0';
  return pass_on<skua_query_route>(__func__, address, length, nic, route, why, why_size);
}

skua_status_t skua_read_counters(uint64_t* values, size_t count) {
  if (values == nullptr && count != 0) return SKUA_ERROR_ARGUMENT;
  // Without the plugins, nothing has been counted.
  if (pass_on<skua_read_counters>(__func__, values, count) == SKUA_ERROR_NOT_LOADED && count != 0)
    std::memset(values, 0, count * sizeof *values);
  return SKUA_OK;
}

skua_status_t skua_drop_registrations(const void* address, size_t length) {
  return pass_on<skua_drop_registrations>(__func__, address, length);
}
