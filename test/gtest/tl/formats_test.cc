#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>

#include "md/registry/remote_key.h"
#include "tl/shm/format.h"
#include "tl/shm/ring.h"
#include "tl/stage/message.h"
#include "tl/stage/pool_allocator.h"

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
  bytes[version_at] = std::byte{2};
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

TEST(Formats, StagingMessages) {
  using stage::Message;
  std::array<std::byte, stage::kMaxMessageSize> room{};
  const auto encoded = [&](const Message& message) { return std::span(room).first(encode(message, room)); };

  Message request{Message::Kind::read, 0x01020304,       0x1000, 0x0a0b,
                  0x1122334455667788,  {0x2000, 0xccdd}, true};
  EXPECT_EQ(hex(encoded(request)),
            "01020100040302010b0a00000000000088776655443322110020000000000000ddcc000000100000");
  EXPECT_EQ(*stage::decode(encoded(request)), request);
  expect_only_whole(encoded(request), 0, stage::decode);
  for (const std::size_t length : {std::size_t{0}, stage::kMaxFragment + 1}) {
    request.length = length;
    EXPECT_FALSE(stage::decode(encoded(request)));
  }

  const Message reply{.tag = 7, .status = UCS_ERR_IO_ERROR, .cause = "no\n"};
  EXPECT_EQ(hex(encoded(reply)), "01030003070000006e6f0a");
  EXPECT_EQ(error_in(*stage::decode(encoded(reply))).message, "no?");
  EXPECT_FALSE(stage::decode(encoded({.status = UCS_ERR_NO_RESOURCE})));
  EXPECT_FALSE(stage::decode(encoded({.kind = Message::Kind::complaint})));
  const std::string essay(1000, 'x');
  EXPECT_TRUE(
      stage::decode(encoded({.kind = Message::Kind::complaint, .status = UCS_ERR_IO_ERROR, .cause = essay})));
}

TEST(Formats, SharedMemoryAddressesAndNotices) {
  const auto address = shm::encode_address(0x1122334455667788);
  EXPECT_EQ(hex(address), "018877665544332211");
  expect_only_whole(address, 0, shm::decode_address);

  const shm::Notice notice{shm::Notice::Kind::welcome, 0x0102, 0xaabb};
  EXPECT_EQ(hex(encode(notice)), "5301020002010000bbaa000000000000");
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
  constexpr std::size_t kStart = 32 << 10;
  constexpr std::size_t kSize = (3 << 20) - kStart;
  stage::PoolAllocator allocator(kStart, kSize);
  std::map<std::size_t, std::size_t> taken;
  std::mt19937 random(1);
  for (int step = 0; step < 20'000; ++step) {
    const std::size_t length = 1 + random() % (std::size_t{2} << random() % 20);
    if (const auto offset = random() % 3 != 0 ? allocator.take(length) : std::nullopt) {
      const auto after = taken.lower_bound(*offset);
      ASSERT_TRUE(*offset >= kStart && *offset + length <= kStart + kSize);
      ASSERT_EQ(*offset % stage::PoolAllocator::block_size(length), 0);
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
  EXPECT_EQ(allocator.take(1 << 20), 1 << 20);
}

}  // namespace
}  // namespace skua::test
