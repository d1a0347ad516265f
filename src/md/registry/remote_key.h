#pragma once

#include <cstddef>
#include <cstdint>

#include "base/result.h"
#include "base/route.h"

namespace skua::md {

// What a peer needs to reach a buffer. It fits a uct_rkey_t, so unpacking one allocates nothing.
class RemoteKey {
 public:
  static constexpr std::size_t kPackedSize = 12;
  static constexpr std::uint64_t kTokenMask = (std::uint64_t{1} << 56) - 1;

  explicit RemoteKey(std::uint64_t bits) : bits_(bits) {}
  RemoteKey(Route route, bool direct, bool needs_flush, std::uint64_t token)
      : bits_(token | (std::uint64_t{static_cast<std::uint8_t>(route)} << 56) | (direct ? kDirect : 0) |
              (needs_flush ? kNeedsFlush : 0)) {}

  std::uint64_t bits() const { return bits_; }
  Route route() const { return static_cast<Route>((bits_ >> 56) & 3U); }

  // The wire reaches the buffer by itself, and the token is the NIC's key. Otherwise its owner stages.
  bool direct() const { return (bits_ & kDirect) != 0; }

  // A direct write has landed only when a later read of the buffer has finished.
  bool needs_flush() const { return (bits_ & kNeedsFlush) != 0; }
  std::uint64_t token() const { return bits_ & kTokenMask; }

  // Names the buffer in a request to its owner.
  std::uint64_t name() const { return bits_ & (kTokenMask | kDirect); }

  void pack(std::byte* packed) const;
  static Result<RemoteKey> unpack(const std::byte* packed);

 private:
  static constexpr std::uint64_t kDirect = std::uint64_t{1} << 58;
  static constexpr std::uint64_t kNeedsFlush = std::uint64_t{1} << 59;

  std::uint64_t bits_;
};

}  // namespace skua::md
