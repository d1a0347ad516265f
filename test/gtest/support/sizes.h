#pragma once

#include <cstddef>

namespace skua::test {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = kKiB * kKiB;

}  // namespace skua::test
