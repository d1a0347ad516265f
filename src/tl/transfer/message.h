#pragma once

#include <ucs/type/status.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/result.h"
#include "tl/transfer/atomic.h"

// What two engines say to each other. docs/architecture.md has the layout.
namespace skua::transfer {

inline constexpr std::size_t kMaxMessageSize = 384;
inline constexpr std::size_t kMaxFragment = std::size_t{4} << 20;
inline constexpr std::size_t kMaxRelayFragment = std::size_t{32} << 20;

// The unanswered writes, reads and atomics that one link may have.
inline constexpr std::size_t kMaxRequests = 1024;

// Memory as a wire names it: an address and a NIC's key, or an offset into a shared pool.
struct WireAddress {
  std::uint64_t address = 0;
  std::uint32_t key = 0;

  bool operator==(const WireAddress&) const = default;
};

// A md::Export, whose descriptor travels beside the message.
struct SharedAllocation {
  std::uint64_t base = 0;
  std::uint64_t length = 0;
  std::uint32_t slot = 0;
  std::uint32_t generation = 0;
  bool has_descriptor = false;
  std::array<std::byte, 128> handle{};

  bool operator==(const SharedAllocation&) const = default;
};

struct Message {
  enum class Kind : std::uint8_t {
    write = 1,     // bring the window's bytes to `address`
    read,          // the reverse
    reply,         // to a write, a read or an atomic
    error_notice,  // a transfer has failed for good
    atomic,
    map,      // share the allocation at `address`
    mapping,  // the answer
  };

  Kind kind = Kind::reply;
  std::uint32_t tag = 0;  // comes back in the reply

  std::uint32_t length = 0;
  std::uint64_t token = 0;
  std::uint64_t address = 0;
  WireAddress window = {};
  bool window_needs_flush = false;
  std::uint64_t window_token = 0;  // where the window is in the sender's relay pool, that pool's key
  Atomic atomic = {};

  ucs_status_t status = UCS_OK;
  std::string_view cause = {};  // of an error; cut to fit
  // In a reply without an error: what an atomic found. For a relay, 0 or the responder's wait in ns plus 1.
  std::uint64_t value = 0;
  const SharedAllocation* shared = nullptr;  // in a mapping without an error

  bool operator==(const Message&) const = default;
};

// Returns the size.
std::size_t encode(const Message& message, std::span<std::byte, kMaxMessageSize> bytes);

// The message points into `bytes` and to `shared`.
Result<Message> decode(std::span<const std::byte> bytes, SharedAllocation& shared);

// Of a message with an error, fit to be logged.
Error error_in(const Message& message);

}  // namespace skua::transfer
