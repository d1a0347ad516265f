#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/result.h"

// skua_shm's addresses, and what its sockets carry. docs/architecture.md has the layouts.
namespace skua::shm {

// The device address: what decides whether two processes can reach each other.
struct Location {
  static constexpr std::size_t kSize = 25;

  std::uint64_t host = 0;     // changes with each boot
  std::uint32_t network = 0;  // the namespace
  std::uint32_t user = 0;
  std::uint64_t folder = 0;  // of UCX_SKUA_SHM_DIR; 0 for none

  bool operator==(const Location&) const = default;
};

std::array<std::byte, Location::kSize> encode(const Location& location);
Result<Location> decode_location(std::span<const std::byte> bytes);

// The interface address, which names one worker.
inline constexpr std::size_t kAddressSize = 9;
std::array<std::byte, kAddressSize> encode_address(std::uint64_t name);
Result<std::uint64_t> decode_address(std::span<const std::byte> bytes);

struct Notice {
  static constexpr std::size_t kSize = 16;

  enum class Kind : std::uint8_t {
    hello = 1,  // from the connecting side, with its pool, directory, doorbell and the rings
    welcome,    // the answer, with the first three of the other side
    refusal,    // the other answer
    wake,       // may carry a descriptor that belongs to a record in the ring
    goodbye,    // the hang-up that follows is no crash
  };

  Kind kind = Kind::wake;
  std::uint32_t number = 0;  // the bell to ring for this connection, or the errno of a refusal
  std::uint64_t worker = 0;

  bool operator==(const Notice&) const = default;
};

std::array<std::byte, Notice::kSize> encode(const Notice& notice);
Result<Notice> decode_notice(std::span<const std::byte> bytes);

}  // namespace skua::shm
