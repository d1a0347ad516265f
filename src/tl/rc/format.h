#pragma once

#include <ucs/type/status.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "base/bytes.h"
#include "base/host/gid.h"
#include "base/result.h"

// What skua_rc puts on the wire and into UCX's addresses. docs/rc.md has the layouts.
namespace skua::rc {

inline constexpr std::uint16_t kFullMember = 0x8000;

enum class Network : std::uint8_t { infiniband = 1, roce_v1 = 2, roce_v2 = 3 };

struct PortAddress {
  static constexpr std::size_t kSize = 23;

  Network network = Network::infiniband;
  std::uint16_t lid = 0;
  host::GidAddress gid{};
  std::uint16_t partition = 0xffff;  // its key, with kFullMember

  bool operator==(const PortAddress&) const = default;
  std::array<std::byte, kSize> encode() const;
  static Result<PortAddress> decode(std::span<const std::byte> bytes);

  // "GID ::ffff:192.0.2.1 (RoCE v2)"
  std::string describe() const;

  // Whether packets can pass between the two, as far as their addresses tell.
  Result<> reaches(const PortAddress& peer) const;
};

struct InterfaceAddress {
  static constexpr std::size_t kSize = 22;

  std::uint32_t datagram_qp = 0;  // 0 for an interface that cannot be called
  std::uint64_t id = 0;           // random, so a restarted process is another peer
  std::uint64_t worker = 0;       // the same on all of a worker's ports

  bool operator==(const InterfaceAddress&) const = default;
  std::array<std::byte, kSize> encode() const;
  static Result<InterfaceAddress> decode(std::span<const std::byte> bytes);
};

// One side's half of a connection.
struct Terms {
  std::uint32_t qp = 0;
  std::uint32_t first_packet = 0;
  std::uint8_t mtu = 0;  // an ibv_mtu
  std::uint8_t read_depth = 0;
  std::uint16_t credits = 0;  // messages that may be sent to this side ahead of its grants
  bool relaxed_ordering = false;

  // Two places that hold nothing. Reading or writing one pushes earlier writes through PCIe.
  std::uint64_t source_address = 0;
  std::uint32_t source_key = 0;
  std::uint64_t sink_address = 0;
  std::uint32_t sink_key = 0;

  bool operator==(const Terms&) const = default;
};

struct Handshake {
  static constexpr std::size_t kSize = 102;

  // The caller sends `call` and `hang_up`. A `refuse` may also end a connection that was accepted.
  enum class Kind : std::uint8_t { call = 1, accept = 2, refuse = 3, hang_up = 4 };

  Kind kind = Kind::call;
  ucs_status_t status = UCS_OK;  // of a refusal, or of a hang-up that the caller's own fault has caused
  std::uint64_t recipient = 0;   // an interface's id
  std::uint64_t connection = 0;  // chosen by the caller, at random
  PortAddress port = {};         // the sender's, as is the next
  InterfaceAddress interface = {};
  Terms terms = {};  // of a call or an acceptance

  bool operator==(const Handshake&) const = default;
  std::array<std::byte, kSize> encode() const;
  static Result<Handshake> decode(std::span<const std::byte> bytes);
};

// What a message on a connection is. It travels as immediate data, so that the payload needs no header.
// A value below UCT_AM_ID_MAX is an active message's id.
namespace label {

inline constexpr std::uint32_t kStaging = 0x80;
inline constexpr std::uint32_t kGrant = 0x81;  // of half the credits

inline std::uint32_t to_wire(std::uint32_t value) {
  std::uint32_t immediate = 0;
  store_le(reinterpret_cast<std::byte*>(&immediate), value);
  return immediate;
}

inline std::uint32_t from_wire(std::uint32_t immediate) {
  return load_le<std::uint32_t>(reinterpret_cast<const std::byte*>(&immediate));
}

}  // namespace label

}  // namespace skua::rc
