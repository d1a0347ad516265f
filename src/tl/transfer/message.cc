#include "tl/transfer/message.h"

#include <algorithm>

#include "base/bytes.h"

namespace skua::transfer {
namespace {

constexpr std::byte kVersion{1};
constexpr std::size_t kHeaderSize = 8;
constexpr std::size_t kRequestSize = 40;

Error malformed(const char* how) { return fail(UCS_ERR_INVALID_PARAM, "a staging message {}", how); }

bool carries_status(Message::Kind kind) {
  return kind == Message::Kind::reply || kind == Message::Kind::complaint;
}

}  // namespace

std::size_t encode(const Message& message, std::span<std::byte, kMaxMessageSize> bytes) {
  std::byte* out = bytes.data();
  out[0] = kVersion;
  out[1] = static_cast<std::byte>(message.kind);
  out[2] = static_cast<std::byte>(message.window_needs_flush);
  out[3] = static_cast<std::byte>(-message.status);
  store_le(out + 4, message.tag);
  if (carries_status(message.kind)) {
    return kHeaderSize +
           message.cause.copy(reinterpret_cast<char*>(out + kHeaderSize), bytes.size() - kHeaderSize);
  }
  store_le(out + 8, message.token);
  store_le(out + 16, message.address);
  store_le(out + 24, message.window.address);
  store_le(out + 32, message.window.key);
  store_le(out + 36, message.length);
  return kRequestSize;
}

Error error_in(const Message& message) {
  std::string cause(message.cause);
  std::ranges::replace_if(
      cause, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return {message.status, cause};
}

Result<Message> decode(std::span<const std::byte> bytes) {
  if (bytes.size() < kHeaderSize || bytes.size() > kMaxMessageSize)
    return malformed("has an impossible size");
  const std::byte* in = bytes.data();
  if (in[0] != kVersion) return malformed("has another version's format");

  Message message{static_cast<Message::Kind>(in[1]), load_le<std::uint32_t>(in + 4)};
  const int flags = std::to_integer<int>(in[2]);
  const int status = -std::to_integer<int>(in[3]);
  if (carries_status(message.kind)) {
    // "No resource" would mean "try again" to UCP.
    if (flags != 0 || status <= UCS_ERR_LAST || status == UCS_ERR_NO_RESOURCE) return malformed("is damaged");
    if (message.kind == Message::Kind::complaint && status == 0) return malformed("is damaged");
    message.status = static_cast<ucs_status_t>(status);
    message.cause = {reinterpret_cast<const char*>(in + kHeaderSize), bytes.size() - kHeaderSize};
    return message;
  }

  if (message.kind != Message::Kind::write && message.kind != Message::Kind::read) {
    return malformed("is of an unknown kind");
  }
  if (bytes.size() != kRequestSize || flags > 1 || status != 0) return malformed("is damaged");
  message.window_needs_flush = flags != 0;
  message.token = load_le<std::uint64_t>(in + 8);
  message.address = load_le<std::uint64_t>(in + 16);
  message.window = {load_le<std::uint64_t>(in + 24), load_le<std::uint32_t>(in + 32)};
  message.length = load_le<std::uint32_t>(in + 36);
  if (message.length == 0 || message.length > kMaxFragment) return malformed("asks for an impossible length");
  return message;
}

}  // namespace skua::transfer
