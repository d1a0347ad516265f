#pragma once

#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <string_view>

// What skua's wires have carried in this process, read without linking skua.
namespace skua::perftest {

inline constexpr std::array<std::string_view, 4> kRouteNames = {"dmabuf", "peermem", "staged", "host"};
using RouteBytes = std::array<std::uint64_t, kRouteNames.size()>;

// All zero in a process without skua.
inline RouteBytes bytes_so_far() {
  RouteBytes bytes{};
  if (void* core = dlopen("libskuacore.so.0", RTLD_LAZY | RTLD_NOLOAD)) {
    using Read = void (*)(std::uint64_t*, std::size_t);
    if (auto read = reinterpret_cast<Read>(dlsym(core, "skua_core_read_counters")))
      read(bytes.data(), bytes.size());
    dlclose(core);
  }
  return bytes;
}

inline RouteBytes bytes_since(const RouteBytes& before) {
  RouteBytes bytes = bytes_so_far();
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] -= before[i];
  return bytes;
}

}  // namespace skua::perftest
