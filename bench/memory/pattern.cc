#include "memory/pattern.h"

#include <endian.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

namespace skua::bench {
namespace {

constexpr std::size_t kWord = sizeof(std::uint64_t);

std::uint64_t scramble(std::uint64_t value) {
  value = (value ^ (value >> 32)) * 0xd6e8feb86659fd93;
  return value ^ (value >> 29);
}

}  // namespace

std::string Mismatch::describe() const {
  std::array<char, 80> text{};
  std::snprintf(text.data(), text.size(), "byte %zu is 0x%02x instead of 0x%02x", offset,
                std::to_integer<unsigned>(actual), std::to_integer<unsigned>(expected));
  return text.data();
}

void write_pattern(std::span<std::byte> bytes, std::uint64_t seed, std::size_t position) {
  const std::uint64_t key = scramble(scramble(seed + 1));
  std::byte* next = bytes.data();
  for (std::size_t left = bytes.size(); left != 0;) {
    const std::uint64_t word = htole64(scramble(key + position / kWord * 0x9e3779b97f4a7c15));
    const std::size_t skip = position % kWord;
    const std::size_t length = std::min(kWord - skip, left);
    if (length == kWord) {
      std::memcpy(next, &word, kWord);  // a constant size, for a single store
    } else {
      std::memcpy(next, reinterpret_cast<const std::byte*>(&word) + skip, length);
    }
    next += length;
    position += length;
    left -= length;
  }
}

std::optional<Mismatch> check_pattern(std::span<const std::byte> bytes, std::uint64_t seed,
                                      std::size_t position) {
  std::array<std::byte, 4096> expected;
  for (std::size_t done = 0; done < bytes.size(); done += expected.size()) {
    const auto piece = bytes.subspan(done, std::min(expected.size(), bytes.size() - done));
    write_pattern({expected.data(), piece.size()}, seed, position + done);
    if (std::memcmp(piece.data(), expected.data(), piece.size()) == 0) continue;
    const auto [actual, wanted] = std::mismatch(piece.begin(), piece.end(), expected.begin());
    return Mismatch{position + done + static_cast<std::size_t>(actual - piece.begin()), *wanted, *actual};
  }
  return std::nullopt;
}

}  // namespace skua::bench
