#include "md/registry/remote_key.h"

#include "base/bytes.h"

namespace skua::md {
namespace {

// 'K', the version, the route, the flags, and the token in 8 bytes.
constexpr std::byte kMagic{'K'};
constexpr std::byte kVersion{1};
constexpr unsigned kDirectFlag = 1;
constexpr unsigned kFlushFlag = 2;

}  // namespace

void RemoteKey::pack(std::byte* packed) const {
  packed[0] = kMagic;
  packed[1] = kVersion;
  packed[2] = static_cast<std::byte>(route());
  packed[3] = static_cast<std::byte>((direct() ? kDirectFlag : 0) | (needs_flush() ? kFlushFlag : 0));
  store_le(packed + 4, token());
}

Result<RemoteKey> RemoteKey::unpack(const std::byte* packed) {
  if (packed[0] != kMagic) return fail(UCS_ERR_INVALID_PARAM, "a remote key is not one of skua's");
  if (packed[1] != kVersion) {
    return fail(UCS_ERR_UNSUPPORTED, "a remote key has format {}, and this skua reads format {}",
                std::to_integer<int>(packed[1]), std::to_integer<int>(kVersion));
  }
  const auto route = static_cast<Route>(packed[2]);
  const auto flags = std::to_integer<unsigned>(packed[3]);
  const auto token = load_le<std::uint64_t>(packed + 4);
  const bool direct = (flags & kDirectFlag) != 0;
  const bool route_fits = route == Route::host || (route < Route::host && direct == (route != Route::staged));
  if (!route_fits || flags > (kDirectFlag | kFlushFlag) || token > (direct ? UINT32_MAX : kTokenMask)) {
    return fail(UCS_ERR_INVALID_PARAM, "a remote key is damaged");
  }
  return RemoteKey(route, direct, (flags & kFlushFlag) != 0, token);
}

}  // namespace skua::md
