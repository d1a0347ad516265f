#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "base/result.h"

namespace skua::host {

// Fills the start of a buffer and says how much; 0 at the end.
using Input = std::function<Result<std::size_t>(std::span<char>)>;

// `bytes` must outlive the input.
Input input_of(std::string_view bytes);

struct Line {
  std::string_view text;  // trimmed, and cut to kLongestLine
  bool terminated = true;
};
inline constexpr std::size_t kLongestLine = 4096;

// Streams the lines of a text, which may be gzip or have any system's line ends, until `take`
// returns false. Empty lines are left out. It is an error if there is no line, if the data is binary,
// or if it exceeds `limit` bytes, inflated or not.
Result<> for_each_line(const Input& input, std::size_t limit, const std::function<bool(Line)>& take);

std::string_view trim(std::string_view text);

// Removes the first blank-separated word from `text`.
std::string_view take_word(std::string_view& text);

// The whole of `text` as a number. In base 16 it may start with "0x".
std::optional<std::uint64_t> to_number(std::string_view text, int base = 10);

// "256 MiB"
std::string format_bytes(std::uint64_t bytes);

}  // namespace skua::host
