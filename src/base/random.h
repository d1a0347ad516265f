#pragma once

#include <cstdint>

namespace skua {

// 64 bits that a peer cannot guess, for keys and identities.
std::uint64_t random_bits();

}  // namespace skua
