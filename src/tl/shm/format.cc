#include "tl/shm/format.h"

#include "base/bytes.h"

namespace skua::shm {
namespace {

// It covers the layout of the rings and the segment too.
constexpr std::byte kVersion{2};
constexpr std::byte kNoticeMagic{'S'};

Error foreign(const char* what, std::byte version) {
  return fail(UCS_ERR_UNSUPPORTED, "the peer's skua_shm {} has format {}, and this skua reads format {}",
              what, std::to_integer<int>(version), std::to_integer<int>(kVersion));
}

Result<> check_address(std::span<const std::byte> bytes, std::size_t size) {
  if (!bytes.empty() && bytes[0] != kVersion) return foreign("address", bytes[0]);
  if (bytes.size() == size) return {};
  return fail(UCS_ERR_INVALID_PARAM, "a skua_shm address has {} bytes, not {}", bytes.size(), size);
}

}  // namespace

std::array<std::byte, Location::kSize> encode(const Location& location) {
  std::array<std::byte, Location::kSize> bytes{kVersion};
  store_le(&bytes[1], location.host);
  store_le(&bytes[9], location.network);
  store_le(&bytes[13], location.user);
  store_le(&bytes[17], location.folder);
  return bytes;
}

Result<Location> decode_location(std::span<const std::byte> bytes) {
  SKUA_TRY(check_address(bytes, Location::kSize));
  return Location{load_le<std::uint64_t>(&bytes[1]), load_le<std::uint32_t>(&bytes[9]),
                  load_le<std::uint32_t>(&bytes[13]), load_le<std::uint64_t>(&bytes[17])};
}

std::array<std::byte, kAddressSize> encode_address(std::uint64_t name) {
  std::array<std::byte, kAddressSize> bytes{kVersion};
  store_le(&bytes[1], name);
  return bytes;
}

Result<std::uint64_t> decode_address(std::span<const std::byte> bytes) {
  SKUA_TRY(check_address(bytes, kAddressSize));
  return load_le<std::uint64_t>(&bytes[1]);
}

std::array<std::byte, Notice::kSize> encode(const Notice& notice) {
  std::array<std::byte, Notice::kSize> bytes{kNoticeMagic, kVersion, static_cast<std::byte>(notice.kind)};
  store_le(&bytes[4], notice.number);
  store_le(&bytes[8], notice.worker);
  return bytes;
}

Result<Notice> decode_notice(std::span<const std::byte> bytes) {
  const Error damaged{UCS_ERR_INVALID_PARAM, "a damaged notice"};
  if (bytes.size() < 2 || bytes[0] != kNoticeMagic) return damaged;
  if (bytes[1] != kVersion) return foreign("handshake", bytes[1]);
  if (bytes.size() != Notice::kSize || bytes[3] != std::byte{0}) return damaged;
  const auto kind = static_cast<Notice::Kind>(bytes[2]);
  if (kind < Notice::Kind::hello || kind > Notice::Kind::goodbye) return damaged;
  return Notice{kind, load_le<std::uint32_t>(&bytes[4]), load_le<std::uint64_t>(&bytes[8])};
}

}  // namespace skua::shm
