#pragma once

#include <cstdint>

namespace skua {

// How a buffer's bytes reach a wire. The values are part of the wire formats.
enum class Route : std::uint8_t { dmabuf = 0, peermem = 1, staged = 2, host = 3, ipc = 4, relay = 5 };

constexpr const char* name_of(Route route) {
  constexpr const char* names[] = {"dmabuf", "peermem", "staged", "host", "ipc", "relay"};
  return names[static_cast<int>(route)];
}

// The routes between GPUs of one host. No NIC has a part in them.
constexpr bool is_intra_node(Route route) { return route == Route::ipc || route == Route::relay; }

}  // namespace skua
