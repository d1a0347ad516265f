#pragma once

#include <ucs/type/status.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/bytes.h"
#include "base/result.h"
#include "base/verbs/address.h"

// What skua_rc puts on the wire and into UCX's addresses. docs/rc.md has the layouts.
namespace skua::rc {

// UCP has five bits for a device address's length. GIDs that do not fit are left out.
struct DeviceAddress : verbs::PortAddress {
  static constexpr std::size_t kSize = 31;

  std::array<std::byte, kSize> encode() const;
  static Result<DeviceAddress> decode(std::span<const std::byte> bytes);

  // UCX's RDMA connection manager hands every transport a uct_ib_address_t, of no stated length. What that
  // leaves out is as in `own`.
  static bool is_from_rdmacm(const std::byte* bytes);
  static DeviceAddress from_rdmacm(const std::byte* bytes, const verbs::PortAddress& own);
};

// The same on all rails: a worker, and one of its interfaces.
struct InterfaceId {
  // 44 of the bits, and the version of the formats above them.
  static std::uint64_t worker_from(std::uint64_t random);

  std::uint64_t worker = 0;  // random, so a restarted process is another peer
  std::uint8_t index = 0;

  auto operator<=>(const InterfaceId&) const = default;  // NOLINT(modernize-use-nullptr)
};

// It has no header: with UCP's own fields it must fit the 54 bytes of an RDMA connection request.
struct InterfaceAddress {
  static constexpr std::size_t kSize = 10;

  std::uint32_t datagram_qp = 0;  // 0 for an interface that could not start
  InterfaceId id = {};

  bool operator==(const InterfaceAddress&) const = default;
  std::array<std::byte, kSize> encode() const;
  static Result<InterfaceAddress> decode(std::span<const std::byte> bytes);
};

// Where a worker takes handshakes on one of its ports.
struct RailAddress {
  DeviceAddress port;
  std::uint32_t datagram_qp = 0;

  bool operator==(const RailAddress&) const = default;
};

// Memory as a NIC names it.
struct RemoteAddress {
  std::uint64_t address = 0;
  std::uint32_t key = 0;

  bool operator==(const RemoteAddress&) const = default;
};

// One side's half of a queue pair's connection.
struct ConnectionParams {
  std::uint32_t qp = 0;
  std::uint32_t first_packet = 0;
  std::uint8_t mtu = 0;         // an ibv_mtu
  std::uint8_t read_depth = 0;  // 0 where this side's NIC serves no reads
  std::uint16_t credits = 0;    // messages that may be sent to this side ahead of its grants
  bool relaxed_ordering = false;
  bool counts_puts = false;  // each put to this side has immediate data, and takes a credit

  // Two strictly ordered bytes that hold nothing. Writing and reading them pushes earlier writes through
  // PCIe.
  RemoteAddress source = {};
  RemoteAddress sink = {};

  bool operator==(const ConnectionParams&) const = default;
};

struct Handshake {
  static constexpr std::size_t kMostRails = 4;
  static constexpr std::size_t kSize = 261;

  enum class Kind : std::uint8_t {
    probe = 1,  // does this path work?
    probe_reply,
    connect_request,
    accept,
    ready,
    release,     // the sender has no endpoint left; answered by keep or disconnect
    keep,        // the sender still has one
    disconnect,  // the sender has no such session any more
  };

  Kind kind = Kind::probe;
  ucs_status_t status = UCS_OK;  // of a disconnect that a fault has caused
  bool from_home = true;         // it was sent on the rail of the sender's interface
  bool resumes = false;          // a request for another queue pair, in a session that has had one
  std::uint8_t flow = 0;         // which of the paths on one port
  InterfaceId recipient = {};
  InterfaceId sender = {};
  std::uint64_t session = 0;  // chosen at random by the side that connects first
  std::uint64_t attempt = 0;  // names a search or a queue pair, and comes back in the answer
  std::uint64_t serial = 0;   // grows with each new handshake of the sender

  verbs::Path way_back = {};  // as the recipient uses it
  std::uint32_t datagram_qp = 0;
  ConnectionParams params = {};         // of a request, an accept or a ready
  std::vector<RailAddress> rails = {};  // the sender's, its interface's own first

  bool operator==(const Handshake&) const = default;
  std::array<std::byte, kSize> encode() const;
  static Result<Handshake> decode(std::span<const std::byte> bytes);
};

// What a message on a connection is. It travels as immediate data, so that the payload needs no header. A
// value below UCT_AM_ID_MAX is an active message's id.
struct Label {
  enum class Kind : std::uint8_t {
    // Between two channels. These take credits, and arrive exactly once.
    engine = 0x80,
    read_request,  // to a NIC that serves no reads
    read_done,
    read_refused,
    close,
    put,                   // the immediate data of a write, for a side that counts them
    chunk_request = 0x90,  // see chunk_keys.h
    chunk_reply,
    // These belong to one queue pair.
    grant = 0xc0,  // of half the credits
    abort,         // of a channel that was closed with work under way
    resume,
    key_request,
    key_reply,
  };

  static constexpr std::uint32_t kChannelMask = (1U << 23) - 1;

  Kind kind;
  bool from_responder = false;  // and so for the channel's endpoint
  std::uint32_t channel = 0;

  std::uint32_t bits() const { return static_cast<std::uint32_t>(kind) | from_responder << 8 | channel << 9; }
  static Label of(std::uint32_t bits) { return {static_cast<Kind>(bits), (bits >> 8 & 1) != 0, bits >> 9}; }

  static std::uint32_t to_wire(std::uint32_t bits) {
    std::uint32_t immediate = 0;
    store_le(reinterpret_cast<std::byte*>(&immediate), bits);
    return immediate;
  }
  static std::uint32_t from_wire(std::uint32_t immediate) {
    return load_le<std::uint32_t>(reinterpret_cast<const std::byte*>(&immediate));
  }
};

// The payload of such a message is a row of 64-bit words.
inline std::uint64_t word_at(std::span<const std::byte> payload, std::size_t index) {
  const std::size_t offset = index * sizeof(std::uint64_t);
  return offset + sizeof(std::uint64_t) <= payload.size() ? load_le<std::uint64_t>(&payload[offset]) : 0;
}

}  // namespace skua::rc
