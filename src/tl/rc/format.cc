#include "tl/rc/format.h"

#include <algorithm>

namespace skua::rc {
namespace {

constexpr std::uint8_t kVersion = 1;
constexpr std::uint32_t kMax24Bits = 0xffffff;
constexpr std::uint8_t kLargestMtu = 5;
constexpr std::size_t kSubnetPrefixBytes = 8;

class Writer {
 public:
  Writer(std::byte* bytes, char magic) : next_(bytes) { put(static_cast<std::uint8_t>(magic), kVersion); }

  template <class... Integers>
  void put(Integers... values) {
    ((store_le(next_, values), next_ += sizeof values), ...);
  }
  void append(std::span<const std::byte> bytes) { next_ = std::ranges::copy(bytes, next_).out; }

 private:
  std::byte* next_;
};

class Reader {
 public:
  static Result<Reader> open(std::span<const std::byte> bytes, char magic, std::size_t size,
                             const char* what) {
    if (bytes.size() < 2 || bytes[0] != static_cast<std::byte>(magic)) {
      return fail(UCS_ERR_INVALID_PARAM, "{} is not one of skua_rc's", what);
    }
    if (const auto version = std::to_integer<unsigned>(bytes[1]); version != kVersion) {
      return fail(UCS_ERR_UNSUPPORTED, "{} has format {}, and this skua reads format {}", what, version,
                  kVersion);
    }
    if (bytes.size() != size) {
      return fail(UCS_ERR_INVALID_PARAM, "{} has {} bytes instead of {}", what, bytes.size(), size);
    }
    return Reader(bytes.subspan(2));
  }

  template <class... Integers>
  void get(Integers&... values) {
    ((values = load_le<Integers>(take(sizeof values).data())), ...);
  }
  std::span<const std::byte> take(std::size_t count) {
    return std::exchange(rest_, rest_.subspan(count)).first(count);
  }

 private:
  explicit Reader(std::span<const std::byte> rest) : rest_(rest) {}

  std::span<const std::byte> rest_;
};

Error damaged(const char* what) { return fail(UCS_ERR_INVALID_PARAM, "{} is damaged", what); }

bool is_usable(const Terms& terms) {
  // Queue pairs 0 and 1 belong to the subnet's management.
  return terms.qp > 1 && terms.qp <= kMax24Bits && terms.first_packet <= kMax24Bits && terms.mtu >= 1 &&
         terms.mtu <= kLargestMtu && terms.read_depth >= 1 && terms.credits >= 2;
}

bool fits_its_kind(const Handshake& handshake) {
  switch (handshake.kind) {
    case Handshake::Kind::call:
    case Handshake::Kind::accept:
      return handshake.status == UCS_OK && is_usable(handshake.terms);
    case Handshake::Kind::refuse:
      return handshake.status < UCS_ERR_NO_RESOURCE && handshake.terms == Terms{};
    case Handshake::Kind::hang_up:
      return handshake.status != UCS_ERR_NO_RESOURCE && handshake.terms == Terms{};
  }
  return false;
}

}  // namespace

std::array<std::byte, PortAddress::kSize> PortAddress::encode() const {
  std::array<std::byte, kSize> bytes{};
  Writer writer(bytes.data(), 'P');
  writer.put(static_cast<std::uint8_t>(network), lid);
  writer.append(std::as_bytes(std::span(gid)));
  writer.put(partition);
  return bytes;
}

Result<PortAddress> PortAddress::decode(std::span<const std::byte> bytes) {
  constexpr const char* kWhat = "a device address";
  auto reader = Reader::open(bytes, 'P', kSize, kWhat);
  SKUA_TRY(reader);
  PortAddress address;
  std::uint8_t network = 0;
  reader->get(network, address.lid);
  for (std::uint8_t& byte : address.gid) reader->get(byte);
  reader->get(address.partition);
  address.network = static_cast<Network>(network);
  if (address.network < Network::infiniband || address.network > Network::roce_v2) return damaged(kWhat);
  return address;
}

std::string PortAddress::describe() const {
  if (network == Network::infiniband) return fmt::format("LID {}, GID {}", lid, host::to_string(gid));
  return fmt::format("GID {} (RoCE v{})", host::to_string(gid), network == Network::roce_v1 ? 1 : 2);
}

Result<> PortAddress::reaches(const PortAddress& peer) const {
  const char* obstacle = nullptr;
  if (network != peer.network) {
    obstacle = "kinds of network";
  } else if (network == Network::roce_v2 && host::is_ipv4(gid) != host::is_ipv4(peer.gid)) {
    obstacle = "versions of IP";
  } else if (network == Network::infiniband &&
             !std::equal(gid.begin(), gid.begin() + kSubnetPrefixBytes, peer.gid.begin())) {
    obstacle = "subnets";
  } else if ((partition | kFullMember) != (peer.partition | kFullMember) ||
             ((partition | peer.partition) & kFullMember) == 0) {
    return fail(UCS_ERR_UNREACHABLE,
                "partition keys {:#x} and {:#x} do not admit each other; set UCX_SKUA_RC_PKEY", partition,
                peer.partition);
  }
  if (obstacle == nullptr) return {};
  return fail(UCS_ERR_UNREACHABLE, "{} and {} are on different {}", describe(), peer.describe(), obstacle);
}

std::array<std::byte, InterfaceAddress::kSize> InterfaceAddress::encode() const {
  std::array<std::byte, kSize> bytes{};
  Writer(bytes.data(), 'I').put(datagram_qp, id, worker);
  return bytes;
}

Result<InterfaceAddress> InterfaceAddress::decode(std::span<const std::byte> bytes) {
  constexpr const char* kWhat = "an interface address";
  auto reader = Reader::open(bytes, 'I', kSize, kWhat);
  SKUA_TRY(reader);
  InterfaceAddress address;
  reader->get(address.datagram_qp, address.id, address.worker);
  if (address.datagram_qp == 0) return fail(UCS_ERR_UNREACHABLE, "the peer could not start skua_rc");
  // The highest number means multicast.
  if (address.datagram_qp == 1 || address.datagram_qp >= kMax24Bits) return damaged(kWhat);
  return address;
}

std::array<std::byte, Handshake::kSize> Handshake::encode() const {
  std::array<std::byte, kSize> bytes{};
  Writer writer(bytes.data(), 'H');
  writer.put(static_cast<std::uint8_t>(kind), static_cast<std::uint8_t>(-status), recipient, connection);
  writer.append(port.encode());
  writer.append(interface.encode());
  writer.put(terms.qp, terms.first_packet, terms.mtu, terms.read_depth, terms.credits,
             static_cast<std::uint8_t>(terms.relaxed_ordering), terms.source_address, terms.source_key,
             terms.sink_address, terms.sink_key);
  return bytes;
}

Result<Handshake> Handshake::decode(std::span<const std::byte> bytes) {
  constexpr const char* kWhat = "a handshake";
  auto reader = Reader::open(bytes, 'H', kSize, kWhat);
  SKUA_TRY(reader);
  Handshake handshake;
  Terms& terms = handshake.terms;
  std::uint8_t kind = 0;
  std::uint8_t error = 0;
  std::uint8_t relaxed = 0;
  reader->get(kind, error, handshake.recipient, handshake.connection);
  const auto port = PortAddress::decode(reader->take(PortAddress::kSize));
  SKUA_TRY(port);
  const auto interface = InterfaceAddress::decode(reader->take(InterfaceAddress::kSize));
  SKUA_TRY(interface);
  reader->get(terms.qp, terms.first_packet, terms.mtu, terms.read_depth, terms.credits, relaxed,
              terms.source_address, terms.source_key, terms.sink_address, terms.sink_key);
  if (error >= -UCS_ERR_LAST || relaxed > 1) return damaged(kWhat);

  handshake.kind = static_cast<Kind>(kind);
  handshake.status = static_cast<ucs_status_t>(-error);
  handshake.port = *port;
  handshake.interface = *interface;
  terms.relaxed_ordering = relaxed != 0;
  if (!fits_its_kind(handshake)) return damaged(kWhat);
  return handshake;
}

}  // namespace skua::rc
