// What a peer sends to the transfer engine and to the wires. Whatever a decoder accepts must keep to its
// limits, and must encode to the very bytes that it came from.
#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "md/registry/remote_key.h"
#include "require.h"
#include "tl/rc/format.h"
#include "tl/shm/format.h"
#include "tl/shm/ring.h"
#include "tl/transfer/message.h"

namespace skua {
namespace {

using Bytes = std::span<const std::byte>;

bool same(Bytes left, Bytes right) {
  return std::equal(left.begin(), left.end(), right.begin(), right.end());
}

template <class T>
bool accepted(const Result<T>& result) {
  SKUA_REQUIRE(result || (result.error().status < 0 && !result.error().message.empty()));
  return bool(result);
}

void try_key(Bytes input) {
  if (input.size() != md::RemoteKey::kPackedSize) return;
  const auto key = md::RemoteKey::unpack(input.data());
  if (!accepted(key)) return;
  SKUA_REQUIRE(!key->direct() || (key->token() <= UINT32_MAX && key->route() != Route::staged));
  std::array<std::byte, md::RemoteKey::kPackedSize> again{};
  md::RemoteKey(key->bits()).pack(again.data());
  SKUA_REQUIRE(same(again, input));
}

void try_message(Bytes input) {
  transfer::SharedAllocation shared;
  const auto message = transfer::decode(input, shared);
  if (!accepted(message)) return;
  using Kind = transfer::Message::Kind;
  SKUA_REQUIRE(message->status <= UCS_OK && message->status != UCS_ERR_NO_RESOURCE);
  SKUA_REQUIRE(message->kind != Kind::error_notice || message->status != UCS_OK);
  SKUA_REQUIRE(message->kind != Kind::atomic || message->atomic.is_valid());
  if (message->kind == Kind::write || message->kind == Kind::read) {
    SKUA_REQUIRE(message->length > 0 && message->length <= transfer::kMaxRelayFragment);
  }
  std::array<std::byte, transfer::kMaxMessageSize> again{};
  SKUA_REQUIRE(same({again.data(), transfer::encode(*message, again)}, input));
}

void try_address(Bytes input) {
  const auto name = shm::decode_address(input);
  if (accepted(name)) SKUA_REQUIRE(same(shm::encode_address(*name), input));
  const auto location = shm::decode_location(input);
  if (accepted(location)) SKUA_REQUIRE(same(shm::encode(*location), input));
}

void try_notice(Bytes input) {
  const auto notice = shm::decode_notice(input);
  if (accepted(notice)) SKUA_REQUIRE(same(shm::encode(*notice), input));
}

template <class Format>
void try_rc(Bytes input) {
  const auto decoded = Format::decode(input);
  if (accepted(decoded)) SKUA_REQUIRE(same(decoded->encode(), input));
}

// Chance seldom finds three headers in one input, so here it is laid over a handshake that is right.
void try_changed_handshake(Bytes input) {
  auto bytes = rc::Handshake{.kind = rc::Handshake::Kind::accept,
                             .datagram_qp = 2,
                             .params = {2, 0, 1, 1, 2},
                             .rails = {{{{.gids = {host::GidAddress{}}}}, 2}}}
                   .encode();
  for (; input.size() >= 2; input = input.subspan(2)) {
    bytes[std::to_integer<std::size_t>(input[0]) % bytes.size()] = input[1];
  }
  try_rc<rc::Handshake>(bytes);
  const auto handshake = rc::Handshake::decode(bytes);
  if (!handshake) return;
  SKUA_REQUIRE(handshake->status <= UCS_OK && handshake->status != UCS_ERR_NO_RESOURCE);
  const rc::ConnectionParams& params = handshake->params;
  SKUA_REQUIRE(handshake->kind != rc::Handshake::Kind::accept ||
               (params.credits >= 2 && params.mtu >= 1 && params.mtu <= 5));
  SKUA_REQUIRE(!handshake->rails.empty() && !handshake->rails.front().port.gids.empty());
}

// The peer can write anything to a ring's memory at any time. Here each word of the input becomes the header
// of the next line, and the count of consumed bytes.
void try_ring(Bytes input) {
  constexpr std::size_t kLines = 8;
  std::vector<std::byte> memory(kLines * shm::Ring::kLine);
  const auto inside = [&](const std::byte* start, std::size_t length) {
    return start >= memory.data() && length <= std::size_t(memory.data() + memory.size() - start);
  };
  shm::RingControl control{};
  shm::RingReader reader(control, memory);
  shm::RingWriter writer(control, memory);

  for (std::size_t line = 0; input.size() >= sizeof(std::uint64_t); ++line) {
    std::uint64_t word = 0;
    std::memcpy(&word, input.data(), sizeof word);
    input = input.subspan(sizeof word);
    control.consumed = word;
    const std::size_t length = word % (memory.size() / 2);
    if (const std::byte* room = writer.reserve(length)) {
      SKUA_REQUIRE(inside(room, length));
      writer.commit(shm::RecordKind::message, 0, length);
    }

    std::memcpy(&memory[line % kLines * shm::Ring::kLine], &word, sizeof word);
    shm::RingReader::Record record{};
    if (reader.peek(record) != shm::RingReader::Outcome::record) continue;
    SKUA_REQUIRE(inside(record.bytes.data(), record.bytes.size()));
    reader.pop(record);
  }
}

}  // namespace
}  // namespace skua

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace skua;
  for (const auto attempt :
       {try_key, try_message, try_address, try_notice, try_ring, try_rc<rc::DeviceAddress>,
        try_rc<rc::InterfaceAddress>, try_rc<rc::Handshake>, try_changed_handshake}) {
    attempt(std::as_bytes(std::span(data, size)));
  }
  return 0;
}
