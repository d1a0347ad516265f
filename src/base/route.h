#pragma once

#include <cstdint>

namespace skua {

// How a buffer's bytes reach a wire. The values are part of the wire formats.
enum class Route : std::uint8_t { dmabuf = 0, peermem = 1, staged = 2, host = 3 };

constexpr const char* name_of(Route route) {
  constexpr const char* names[] = {"dmabuf", "peermem", "staged", "host"};
  return names[static_cast<int>(route)];
}

}  // namespace skua
