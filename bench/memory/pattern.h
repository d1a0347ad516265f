#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

// Seeded data in which a byte that is stale, misplaced or from another message shows.
namespace skua::bench {

struct Mismatch {
  std::size_t offset;
  std::byte expected;
  std::byte actual;

  std::string describe() const;
};

// `position` is where `bytes` starts within the pattern, so that a long one can be handled in pieces.
void write_pattern(std::span<std::byte> bytes, std::uint64_t seed, std::size_t position = 0);

// The first wrong byte. Its offset includes `position`.
std::optional<Mismatch> check_pattern(std::span<const std::byte> bytes, std::uint64_t seed,
                                      std::size_t position = 0);

}  // namespace skua::bench
