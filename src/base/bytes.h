#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstring>

// Integers in wire formats: little-endian, at any alignment.
namespace skua {

template <std::unsigned_integral Integer>
void store_le(std::byte* to, Integer value) {
  if constexpr (std::endian::native == std::endian::little) {
    std::memcpy(to, &value, sizeof value);
  } else {
    for (std::size_t i = 0; i < sizeof value; ++i) to[i] = static_cast<std::byte>(value >> (8 * i));
  }
}

template <std::unsigned_integral Integer>
Integer load_le(const std::byte* from) {
  Integer value = 0;
  if constexpr (std::endian::native == std::endian::little) {
    std::memcpy(&value, from, sizeof value);
  } else {
    for (std::size_t i = 0; i < sizeof value; ++i) value |= std::to_integer<Integer>(from[i]) << (8 * i);
  }
  return value;
}

}  // namespace skua
