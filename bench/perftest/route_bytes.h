#pragma once

#include <dlfcn.h>

#include <array>
#include <cstdint>

#include "base/counters.h"

// What skua's wires have carried in this process, read without linking skua.
namespace skua::perftest {

// By Route.
using RouteBytes = std::array<std::uint64_t, static_cast<std::size_t>(Route::relay) + 1>;

// All zero in a process without skua.
inline RouteBytes bytes_so_far() {
  std::array<std::uint64_t, kCounterCount> totals{};
  if (void* core = dlopen("libskuacore.so.0", RTLD_LAZY | RTLD_NOLOAD)) {
    using Read = void (*)(std::uint64_t*, std::size_t);
    if (auto read = reinterpret_cast<Read>(dlsym(core, "skua_core_read_counters")))
      read(totals.data(), totals.size());
    dlclose(core);
  }
  RouteBytes bytes{};
  for (std::size_t i = 0; i < bytes.size(); ++i)
    bytes[i] = totals[static_cast<std::size_t>(bytes_counter(static_cast<Route>(i)))];
  return bytes;
}

inline RouteBytes bytes_since(const RouteBytes& before) {
  RouteBytes bytes = bytes_so_far();
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] -= before[i];
  return bytes;
}

}  // namespace skua::perftest
