#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>

#include "md/registry/remote_key.h"
#include "tl/rc/format.h"
#include "tl/shm/format.h"
#include "tl/shm/ring.h"
#include "tl/transfer/message.h"
#include "tl/transfer/pool_allocator.h"

// What peers exchange, byte for byte, and the two containers that it passes through.
namespace skua::test {
namespace {

std::string hex(std::span<const std::byte> bytes) {
  std::string text;
  for (const std::byte byte : bytes) text += fmt::format("{:02x}", std::to_integer<int>(byte));
  return text;
}

// No shorter or longer form, and no other value of the version byte, decodes.
template <class Decode>
void expect_only_whole(std::span<const std::byte> good, std::size_t version_at, Decode decode) {
  std::vector<std::byte> bytes(good.begin(), good.end());
  EXPECT_TRUE(decode(bytes));
  for (std::size_t length = 0; length < good.size(); ++length)
    EXPECT_FALSE(decode(good.first(length))) << length;
  bytes.emplace_back();
  EXPECT_FALSE(decode(bytes));
  bytes.pop_back();
  bytes[version_at] ^= std::byte{3};
  EXPECT_FALSE(decode(bytes));
}

TEST(Formats, RemoteKey) {
  std::array<std::byte, md::RemoteKey::kPackedSize> bytes{};
  const md::RemoteKey key(Route::peermem, true, true, 0x11223344);
  key.pack(bytes.data());
  EXPECT_EQ(hex(bytes), "4b0101034433221100000000");
  EXPECT_EQ(md::RemoteKey::unpack(bytes.data())->bits(), key.bits());
  for (const auto& [at, value] : {std::pair{0, 0}, {1, 2}, {2, 2}, {2, 4}, {3, 2}, {3, 7}, {8, 1}}) {
    auto damaged = bytes;
    damaged[at] = static_cast<std::byte>(value);
    EXPECT_FALSE(md::RemoteKey::unpack(damaged.data())) << at << " " << value;
  }
}

rc::DeviceAddress port_at(verbs::Network network, std::initializer_list<const char*> gids,
                          std::uint16_t partition = 0xffff) {
  rc::DeviceAddress address{{network,
                             network == verbs::Network::infiniband ? std::uint16_t{0x0102} : std::uint16_t{0},
                             {},
                             partition}};
  for (const char* gid : gids) address.gids.push_back(host::parse_gid(gid).value_or(host::GidAddress{}));
  return address;
}

TEST(Formats, RcAddressesAndHandshake) {
  using enum verbs::Network;
  const auto port = port_at(roce_v2, {"::ffff:192.0.2.1", "fe80::7"}, 0x8003);
  const std::string port_hex = "500203038004c0000201080000000000000007" + std::string(24, '0');
  EXPECT_EQ(hex(port.encode()), port_hex);
  expect_only_whole(port.encode(), 1, rc::DeviceAddress::decode);
  const auto crowded = port_at(roce_v2, {"2001:db8::1", "2001:db8::2", "fe80::7"});
  EXPECT_EQ(*rc::DeviceAddress::decode(crowded.encode()), port_at(roce_v2, {"2001:db8::1", "fe80::7"}));
  EXPECT_EQ(*rc::DeviceAddress::decode(port_at(infiniband, {"fec0::1"}).encode()),
            port_at(infiniband, {"fec0::1"}));

  const rc::InterfaceAddress interface {
    0x112233, { 0x210203040506, 7 }
  };
  EXPECT_EQ(hex(interface.encode()), "33221106050403022107");
  EXPECT_EQ(*rc::InterfaceAddress::decode(interface.encode()), interface);

  const rc::Handshake request{.kind = rc::Handshake::Kind::connect_request,
                              .resumes = true,
                              .flow = 2,
                              .recipient = {0xa1, 1},
                              .sender = {0xa2, 2},
                              .session = 0xb1,
                              .attempt = 0xb2,
                              .serial = 0xb3,
                              .way_back = {{0xe1}, {0xe2}, 0xe3},
                              .datagram_qp = 9,
                              .params = {0x10, 0x20, 5, 4, 128, true, true, {0xc3, 0xc4}, {0xd5, 0xd6}},
                              .rails = {{port, 8}}};
  EXPECT_EQ(hex(request.encode()),
            "48020300010102a1000000000001a2000000000002b100000000000000b200000000000000b300000000000000"
            "e1000000000000000000000000000000e2000000000000000000000000000000e30009000000"
            "10000000200000000504800003c300000000000000c4000000d500000000000000d600000001" +
                port_hex + "08000000" + std::string(210, '0'));
  EXPECT_EQ(*rc::Handshake::decode(request.encode()), request);
  expect_only_whole(request.encode(), 1, rc::Handshake::decode);
  // Kind, status, a truth value, queue pairs, first packet, MTU, credits, rails, network and padding.
  const std::pair<int, int> damages[] = {{2, 0},  {2, 1},   {2, 9},   {3, 3},   {4, 2},
                                         {79, 1}, {83, 1},  {90, 1},  {91, 0},  {91, 6},
                                         {93, 1}, {120, 0}, {120, 5}, {123, 4}, {260, 1}};
  for (const auto& [at, value] : damages) {
    auto damaged = request.encode();
    damaged[at] = static_cast<std::byte>(value);
    EXPECT_FALSE(rc::Handshake::decode(damaged)) << at << " " << value;
  }
  const std::uint32_t immediate = rc::Label::to_wire(rc::Label{rc::Label::Kind::engine, true, 3}.bits());
  EXPECT_EQ(hex(std::as_bytes(std::span(&immediate, 1))), "80070000");
}

TEST(Formats, RcTakesAnInfinibandAddressFromUcxsConnectionManager) {
  const auto own = port_at(verbs::Network::infiniband, {"fe80::1"});
  // The flags, the LID, the GUID and the MTU.
  const std::uint8_t packed[] = {0x43, 0x34, 0x12, 0, 0, 0, 0, 0, 0, 0, 9, 5};
  const auto* bytes = reinterpret_cast<const std::byte*>(packed);
  ASSERT_TRUE(rc::DeviceAddress::is_from_rdmacm(bytes));
  EXPECT_EQ(rc::DeviceAddress::from_rdmacm(bytes, own).describe(), "LID 4660, GID fe80::9");
  EXPECT_FALSE(rc::DeviceAddress::is_from_rdmacm(own.encode().data()));
}

TEST(Formats, RcPortsReachOnlyTheirOwnKindOfNetwork) {
  using enum verbs::Network;
  const auto fabric = [](std::uint16_t partition) { return port_at(infiniband, {"fe80::1"}, partition); };
  EXPECT_TRUE(fabric(0xffff).paths_to(port_at(infiniband, {"fe80::2"})));
  EXPECT_TRUE(fabric(0x8003).paths_to(fabric(0x0003)));
  EXPECT_FALSE(fabric(0x0003).paths_to(fabric(0x0003)));
  EXPECT_FALSE(fabric(0x8003).paths_to(fabric(0xffff)));
  EXPECT_FALSE(fabric(0xffff).paths_to(port_at(infiniband, {"fec0::2"})));
  EXPECT_FALSE(fabric(0xffff).paths_to(port_at(roce_v1, {"fe80::2"})));
  const auto roce = port_at(roce_v2, {"::ffff:192.0.2.1", "::ffff:192.0.2.9", "fe80::1"});
  EXPECT_FALSE(roce.paths_to(port_at(roce_v2, {"2001:db8::1"})));
  const auto paths =
      roce.paths_to(port_at(roce_v2, {"::ffff:198.51.100.1", "::ffff:198.51.100.9", "fe80::2"}));
  ASSERT_EQ(paths->size(), 5);
  EXPECT_EQ(host::to_string(paths->at(1).destination), "::ffff:198.51.100.9");
  EXPECT_EQ(host::to_string(paths->back().destination), "fe80::2");
}

TEST(Formats, EngineMessages) {
  using transfer::Message;
  std::array<std::byte, transfer::kMaxMessageSize> room{};
  transfer::SharedAllocation shared;
  const auto encoded = [&](const Message& message) { return std::span(room).first(encode(message, room)); };
  const auto decode = [&](std::span<const std::byte> bytes) { return transfer::decode(bytes, shared); };
  const auto expect_format = [&](const Message& message, const std::string& format) {
    EXPECT_EQ(hex(encoded(message)), format);
    EXPECT_EQ(*decode(encoded(message)), message);
    expect_only_whole(encoded(message), 0, decode);
  };

  Message request{Message::Kind::read, 0x01020304,       0x1000, 0x0a0b,
                  0x1122334455667788,  {0x2000, 0xccdd}, true,   9};
  expect_format(request,
                "02020100040302010b0a00000000000088776655443322110020000000000000ddcc000000100000"
                "0900000000000000");
  for (const std::size_t length : {std::size_t{0}, transfer::kMaxRelayFragment + 1}) {
    request.length = length;
    EXPECT_FALSE(decode(encoded(request)));
  }
  expect_format(
      {.kind = Message::Kind::atomic, .token = 1, .address = 2, .atomic = {UCT_ATOMIC_OP_CSWAP, 4, 3, 4}},
      "020500000000000001000000000000000200000000000000030000000000000004000000000000000504");
  EXPECT_FALSE(decode(encoded({.kind = Message::Kind::atomic, .atomic = {.size = 2}})));
  expect_format({.tag = 7, .value = 8}, "02030000070000000800000000000000");
  expect_format({.kind = Message::Kind::map, .token = 1, .address = 2},
                "020600000000000001000000000000000200000000000000");
  shared = {1, 2, 3, 4, true, {std::byte{5}}};
  expect_format({.kind = Message::Kind::mapping, .shared = &shared},
                "020701000000000001000000000000000200000000000000030000000400000005" + std::string(254, '0'));

  const Message refusal{.tag = 7, .status = UCS_ERR_IO_ERROR, .cause = "no\n"};
  EXPECT_EQ(hex(encoded(refusal)), "02030003070000006e6f0a");
  EXPECT_EQ(error_in(*decode(encoded(refusal))).message, "no?");
  EXPECT_FALSE(decode(encoded({.status = UCS_ERR_NO_RESOURCE})));
  EXPECT_FALSE(decode(encoded({.kind = Message::Kind::error_notice})));
  const std::string essay(1000, 'x');
  EXPECT_TRUE(
      decode(encoded({.kind = Message::Kind::error_notice, .status = UCS_ERR_IO_ERROR, .cause = essay})));
}

TEST(Formats, SharedMemoryAddressesAndNotices) {
  const auto address = shm::encode_address(0x1122334455667788);
  EXPECT_EQ(hex(address), "028877665544332211");
  expect_only_whole(address, 0, shm::decode_address);

  const shm::Location location{0x11, 0x22, 0x33, 0x44};
  EXPECT_EQ(hex(encode(location)), "02110000000000000022000000330000004400000000000000");
  EXPECT_EQ(*shm::decode_location(encode(location)), location);
  expect_only_whole(encode(location), 0, shm::decode_location);

  const shm::Notice notice{shm::Notice::Kind::welcome, 0x0102, 0xaabb};
  EXPECT_EQ(hex(encode(notice)), "5302020002010000bbaa000000000000");
  EXPECT_EQ(*shm::decode_notice(encode(notice)), notice);
  expect_only_whole(encode(notice), 1, shm::decode_notice);
}

struct Ring : testing::Test {
  shm::RingControl control{};
  alignas(64) std::array<std::byte, 4096> data{};
  shm::RingWriter writer{control, data};
  shm::RingReader reader{control, data};
  shm::RingReader::Record record{};
};

TEST_F(Ring, KeepsRandomRecordsInOrderThroughManyLaps) {
  std::mt19937 random(1);
  std::deque<std::vector<std::byte>> sent;
  for (int step = 0; step < 50'000; ++step) {
    if (random() % 2 == 0) {
      const std::size_t most = random() % 1000;
      std::byte* room = writer.reserve(most);
      ASSERT_TRUE(room != nullptr || !sent.empty());
      if (room == nullptr) continue;
      std::ranges::copy(sent.emplace_back(random() % (most + 1), static_cast<std::byte>(step)), room);
      writer.commit(shm::RecordKind::message, 3, sent.back().size());
    } else if (reader.peek(record) == shm::RingReader::Outcome::record) {
      ASSERT_TRUE(!sent.empty() && record.id == 3 && std::ranges::equal(record.bytes, sent.front()));
      reader.pop(record);
      sent.pop_front();
    } else {
      ASSERT_TRUE(sent.empty());
    }
  }
}

TEST_F(Ring, AsksForTheBellOnceWhileNobodyPolls) {
  const auto rings = [&] { return writer.reserve(0), writer.commit(shm::RecordKind::message, 0, 0); };
  EXPECT_TRUE(rings());
  EXPECT_FALSE(rings());
  EXPECT_FALSE(reader.stop_polling());
  while (reader.peek(record) == shm::RingReader::Outcome::record) reader.pop(record);
  EXPECT_TRUE(reader.stop_polling());
  EXPECT_TRUE(rings());
}

TEST_F(Ring, RefusesARecordThatRunsPastItsEnd) {
  writer.commit(shm::RecordKind::message, 0, data.size() - 7);
  EXPECT_EQ(reader.peek(record), shm::RingReader::Outcome::damaged);
}

TEST(PoolAllocator, RandomBlocksNeverOverlapAndAllComeBack) {
  constexpr std::size_t kSize = (3 << 20) - (32 << 10);
  transfer::PoolAllocator allocator(kSize);
  std::map<std::size_t, std::size_t> taken;
  std::mt19937 random(1);
  for (int step = 0; step < 20'000; ++step) {
    const std::size_t length = 1 + random() % (std::size_t{2} << random() % 20);
    if (const auto offset = random() % 3 != 0 ? allocator.take(length) : std::nullopt) {
      const auto after = taken.lower_bound(*offset);
      ASSERT_LE(*offset + length, kSize);
      ASSERT_EQ(*offset % transfer::PoolAllocator::block_size(length), 0);
      ASSERT_TRUE(after == taken.end() || *offset + length <= after->first);
      ASSERT_TRUE(after == taken.begin() || std::prev(after)->first + std::prev(after)->second <= *offset);
      taken[*offset] = length;
    } else if (const auto block = taken.lower_bound(random() % kSize); block != taken.end()) {
      allocator.give_back(block->first, block->second);
      taken.erase(block);
    }
  }
  for (const auto& [offset, length] : taken) allocator.give_back(offset, length);
  EXPECT_EQ(allocator.free_bytes(), kSize);
  EXPECT_EQ(allocator.take(1 << 20), 0);
}

}  // namespace
}  // namespace skua::test
