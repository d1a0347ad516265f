#pragma once

#include <ucs/type/status.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/result.h"

// What two staging engines say to each other. docs/architecture.md has the layout.
namespace skua::transfer {

inline constexpr std::size_t kMaxMessageSize = 384;
inline constexpr std::size_t kMaxFragment = std::size_t{4} << 20;

// The unanswered requests that one link may have.
inline constexpr std::size_t kMaxRequests = 256;

// Memory as a wire names it: an address and a NIC's key, or an offset into a shared pool.
struct WireAddress {
  std::uint64_t address = 0;
  std::uint32_t key = 0;

  bool operator==(const WireAddress&) const = default;
};

struct Message {
  // A write asks the target to bring the window's bytes to `address`, and a read to do the reverse.
  // A complaint says that a transfer has failed for good.
  enum class Kind : std::uint8_t { write = 1, read = 2, reply = 3, complaint = 4 };

  Kind kind = Kind::reply;
  std::uint32_t tag = 0;  // comes back in the reply

  std::uint32_t length = 0;
  std::uint64_t token = 0;
  std::uint64_t address = 0;
  WireAddress window = {};
  bool window_needs_flush = false;

  ucs_status_t status = UCS_OK;
  std::string_view cause = {};  // of an error; cut to fit

  bool operator==(const Message&) const = default;
};

// Returns the size.
std::size_t encode(const Message& message, std::span<std::byte, kMaxMessageSize> bytes);

// Of a reply or a complaint, fit to be logged.
Error error_in(const Message& message);

// The cause points into `bytes`.
Result<Message> decode(std::span<const std::byte> bytes);

}  // namespace skua::transfer
