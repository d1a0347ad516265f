#include "tl/rc/format.h"

#include <algorithm>
#include <utility>

namespace skua::rc {
namespace {

using verbs::Network;

constexpr std::uint8_t kVersion = 2;
constexpr int kWorkerBits = 44;
constexpr std::uint32_t kMax24Bits = 0xffffff;
constexpr std::uint8_t kLargestMtu = 5;

// A GID travels as a length and that many of its last bytes.
struct GidForm {
  std::uint8_t length;
  host::GidAddress prefix;
};
constexpr GidForm kGidForms[] = {
    {4, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}}, {8, {0xfe, 0x80}}, {16, {}}};

// Flags of a uct_ib_address_t. The connection manager always sets the first, and 'P' lacks it.
constexpr unsigned kIbHasMtu = 1U << 1;
constexpr unsigned kIbEthernet = 1U << 3;
constexpr unsigned kIbHasGuid = 1U << 6;

class Writer {
 public:
  explicit Writer(std::span<std::byte> bytes) : rest_(bytes) {}
  Writer(std::span<std::byte> bytes, char magic) : rest_(bytes) {
    put(static_cast<std::uint8_t>(magic), kVersion);
  }

  template <class... Integers>
  void put(Integers... values) {
    (store_le(take(sizeof values), values), ...);
  }
  void append(std::span<const std::byte> bytes) { std::ranges::copy(bytes, take(bytes.size())); }
  void append(const InterfaceId& id) {
    put(static_cast<std::uint32_t>(id.worker), static_cast<std::uint16_t>(id.worker >> 32), id.index);
  }
  std::size_t left() const { return rest_.size(); }

 private:
  std::byte* take(std::size_t count) { return std::exchange(rest_, rest_.subspan(count)).data(); }

  std::span<std::byte> rest_;
};

class Reader {
 public:
  explicit Reader(std::span<const std::byte> rest) : rest_(rest) {}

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

  template <class Integer>
  Integer next() {
    return load_le<Integer>(take(sizeof(Integer)).data());
  }
  template <class... Integers>
  void get(Integers&... values) {
    ((values = next<Integers>()), ...);
  }
  void fill(std::span<std::uint8_t> bytes) {
    std::memcpy(bytes.data(), take(bytes.size()).data(), bytes.size());
  }
  InterfaceId next_id() {
    const std::uint64_t low = next<std::uint32_t>();
    return {low | std::uint64_t{next<std::uint16_t>()} << 32, next<std::uint8_t>()};
  }
  std::span<const std::byte> take(std::size_t count) {
    return std::exchange(rest_, rest_.subspan(count)).first(count);
  }
  std::size_t left() const { return rest_.size(); }

 private:
  std::span<const std::byte> rest_;
};

Error damaged(const char* what) { return fail(UCS_ERR_INVALID_PARAM, "{} is damaged", what); }

// Queue pairs 0 and 1 belong to the subnet's management, and the highest number means multicast.
bool is_queue_pair(std::uint32_t number) { return number > 1 && number < kMax24Bits; }

bool fits_its_kind(const Handshake& handshake) {
  using enum Handshake::Kind;
  const ConnectionParams& params = handshake.params;
  if (handshake.kind < probe || handshake.kind > disconnect) return false;
  if (handshake.status != UCS_OK && (handshake.kind != disconnect || handshake.status == UCS_ERR_NO_RESOURCE))
    return false;
  if (handshake.kind < connect_request || handshake.kind > ready) return params == ConnectionParams{};
  return is_queue_pair(params.qp) && params.first_packet <= kMax24Bits && params.mtu >= 1 &&
         params.mtu <= kLargestMtu && params.credits >= 2;
}

}  // namespace

std::array<std::byte, DeviceAddress::kSize> DeviceAddress::encode() const {
  std::array<std::byte, kSize> bytes{};
  Writer writer(bytes, 'P');
  writer.put(static_cast<std::uint8_t>(network), partition);
  if (network == Network::infiniband) writer.put(lid);
  for (const host::GidAddress& gid : gids) {
    const auto* form = std::ranges::find_if(kGidForms, [&](const GidForm& it) {
      return std::equal(gid.begin(), gid.end() - it.length, it.prefix.begin());
    });
    if (form->length >= writer.left()) continue;
    writer.put(form->length);
    writer.append(std::as_bytes(std::span(gid).last(form->length)));
  }
  return bytes;
}

Result<DeviceAddress> DeviceAddress::decode(std::span<const std::byte> bytes) {
  constexpr const char* kWhat = "a device address";
  auto reader = Reader::open(bytes, 'P', kSize, kWhat);
  SKUA_TRY(reader);
  DeviceAddress address;
  address.network = static_cast<Network>(reader->next<std::uint8_t>());
  reader->get(address.partition);
  if (address.network == Network::infiniband) reader->get(address.lid);
  while (reader->left() != 0) {
    const auto* form = std::ranges::find(kGidForms, reader->next<std::uint8_t>(), &GidForm::length);
    if (form == std::end(kGidForms) || form->length > reader->left()) break;
    reader->fill(std::span(address.gids.emplace_back(form->prefix)).last(form->length));
  }
  if (address.network < Network::infiniband || address.network > Network::roce_v2 || address.gids.empty() ||
      !std::ranges::equal(address.encode(), bytes)) {
    return damaged(kWhat);
  }
  return address;
}

bool DeviceAddress::is_from_rdmacm(const std::byte* bytes) {
  return (std::to_integer<unsigned>(*bytes) & kIbHasMtu) != 0;
}

DeviceAddress DeviceAddress::from_rdmacm(const std::byte* bytes, const verbs::PortAddress& own) {
  DeviceAddress address{{own.network, 0, {own.gids.front()}, own.partition}};
  address.partition |= verbs::kFullMember;  // the connection manager has got through
  host::GidAddress& gid = address.gids.front();
  const auto flags = std::to_integer<unsigned>(*bytes++);
  if ((flags & kIbEthernet) != 0) {
    std::memcpy(gid.data(), bytes, gid.size());
    return address;
  }
  std::memcpy(&address.lid, bytes, sizeof address.lid);
  if ((flags & kIbHasGuid) != 0)
    std::memcpy(&gid[gid.size() / 2], bytes + sizeof address.lid, gid.size() / 2);
  return address;
}

std::uint64_t InterfaceId::worker_from(std::uint64_t random) {
  return random >> (64 - kWorkerBits) | std::uint64_t{kVersion} << kWorkerBits;
}

std::array<std::byte, InterfaceAddress::kSize> InterfaceAddress::encode() const {
  std::array<std::byte, kSize> bytes{};
  Writer writer(bytes);
  writer.put(static_cast<std::uint16_t>(datagram_qp), static_cast<std::uint8_t>(datagram_qp >> 16));
  writer.append(id);
  return bytes;
}

Result<InterfaceAddress> InterfaceAddress::decode(std::span<const std::byte> bytes) {
  if (bytes.size() != kSize) {
    return fail(UCS_ERR_INVALID_PARAM, "an interface address has {} bytes, and this skua's have {}",
                bytes.size(), kSize);
  }
  Reader reader(bytes);
  const std::uint32_t low = reader.next<std::uint16_t>();
  const InterfaceAddress address{low | std::uint32_t{reader.next<std::uint8_t>()} << 16, reader.next_id()};
  if (address.datagram_qp == 0) return fail(UCS_ERR_UNREACHABLE, "the peer could not start skua_rc");
  if (address.id.worker >> kWorkerBits != kVersion)
    return fail(UCS_ERR_INVALID_PARAM, "an interface address is not one of this release of skua_rc");
  if (!is_queue_pair(address.datagram_qp)) return damaged("an interface address");
  return address;
}

std::array<std::byte, Handshake::kSize> Handshake::encode() const {
  std::array<std::byte, kSize> bytes{};
  Writer writer(bytes, 'H');
  writer.put(static_cast<std::uint8_t>(kind), static_cast<std::uint8_t>(-status), std::uint8_t{from_home},
             std::uint8_t{resumes}, flow);
  writer.append(recipient);
  writer.append(sender);
  writer.put(session, attempt, serial);
  writer.append(std::as_bytes(std::span(way_back.source)));
  writer.append(std::as_bytes(std::span(way_back.destination)));
  writer.put(way_back.lid, datagram_qp, params.qp, params.first_packet, params.mtu, params.read_depth,
             params.credits, static_cast<std::uint8_t>(params.relaxed_ordering | params.counts_puts << 1),
             params.source.address, params.source.key, params.sink.address, params.sink.key,
             static_cast<std::uint8_t>(rails.size()));
  for (const RailAddress& rail : rails) {
    writer.append(rail.port.encode());
    writer.put(rail.datagram_qp);
  }
  return bytes;
}

Result<Handshake> Handshake::decode(std::span<const std::byte> bytes) {
  constexpr const char* kWhat = "a handshake";
  auto reader = Reader::open(bytes, 'H', kSize, kWhat);
  SKUA_TRY(reader);
  const auto byte = [&] { return reader->next<std::uint8_t>(); };
  Handshake handshake{.kind = static_cast<Kind>(byte())};
  const int error = byte();
  if (error >= -UCS_ERR_LAST) return damaged(kWhat);
  handshake.status = static_cast<ucs_status_t>(-error);
  handshake.from_home = byte() != 0;
  handshake.resumes = byte() != 0;
  handshake.flow = byte();
  handshake.recipient = reader->next_id();
  handshake.sender = reader->next_id();
  reader->get(handshake.session, handshake.attempt, handshake.serial);
  reader->fill(handshake.way_back.source);
  reader->fill(handshake.way_back.destination);
  ConnectionParams& params = handshake.params;
  reader->get(handshake.way_back.lid, handshake.datagram_qp, params.qp, params.first_packet, params.mtu,
              params.read_depth, params.credits);
  const unsigned wishes = byte();
  params.relaxed_ordering = (wishes & 1) != 0;
  params.counts_puts = (wishes & 2) != 0;
  reader->get(params.source.address, params.source.key, params.sink.address, params.sink.key);
  const std::size_t rails = byte();
  if (rails == 0 || rails > kMostRails) return damaged(kWhat);
  while (handshake.rails.size() < rails) {
    const auto port = DeviceAddress::decode(reader->take(DeviceAddress::kSize));
    SKUA_TRY(port);
    handshake.rails.push_back({*port, reader->next<std::uint32_t>()});
    if (!is_queue_pair(handshake.rails.back().datagram_qp)) return damaged(kWhat);
  }
  if (!is_queue_pair(handshake.datagram_qp) || !fits_its_kind(handshake) ||
      !std::ranges::equal(handshake.encode(), bytes)) {
    return damaged(kWhat);
  }
  return handshake;
}

}  // namespace skua::rc
