#include "tl/transfer/message.h"

#include <algorithm>

#include "base/bytes.h"

namespace skua::transfer {
namespace {

using Kind = Message::Kind;

constexpr std::byte kVersion{2};
constexpr std::size_t kHeaderSize = 8;

Error malformed(const char* how) { return fail(UCS_ERR_INVALID_PARAM, "a transfer message {}", how); }

// The fields after the header of a message without an error, in their order.
template <class AnyMessage, class AnyShared, class Visit>
void for_each_field(AnyMessage& message, AnyShared* shared, Visit visit) {
  const auto all = [&](auto&... fields) { (visit(fields), ...); };
  switch (message.kind) {
    case Kind::write:
    case Kind::read:
      return all(message.token, message.address, message.window.address, message.window.key, message.length,
                 message.window_token);
    case Kind::atomic:
      return all(message.token, message.address, message.atomic.operand, message.atomic.compare,
                 message.atomic.operation, message.atomic.size);
    case Kind::map:
      return all(message.token, message.address);
    case Kind::mapping:
      return all(shared->base, shared->length, shared->slot, shared->generation, shared->handle);
    default:
      return all(message.value);
  }
}

Result<> check(const Message& message) {
  if (message.kind == Kind::write || message.kind == Kind::read) {
    const std::size_t most = message.window_token != 0 ? kMaxRelayFragment : kMaxFragment;
    if (message.length == 0 || message.length > most) return malformed("asks for an impossible length");
  }
  if (message.kind == Kind::atomic && !message.atomic.is_valid()) return malformed("names no atomic");
  if (message.kind == Kind::error_notice) return malformed("names no error");
  return {};
}

}  // namespace

std::size_t encode(const Message& message, std::span<std::byte, kMaxMessageSize> bytes) {
  std::byte* out = bytes.data();
  out[0] = kVersion;
  out[1] = static_cast<std::byte>(message.kind);
  out[2] = static_cast<std::byte>(message.shared != nullptr ? message.shared->has_descriptor
                                                            : message.window_needs_flush);
  out[3] = static_cast<std::byte>(-message.status);
  store_le(out + 4, message.tag);
  out += kHeaderSize;
  if (message.status != UCS_OK) {
    return kHeaderSize + message.cause.copy(reinterpret_cast<char*>(out), bytes.size() - kHeaderSize);
  }
  for_each_field(message, message.shared, [&]<class Field>(const Field& field) {
    if constexpr (std::unsigned_integral<Field>) {
      store_le(out, field);
    } else {
      std::ranges::copy(field, out);
    }
    out += sizeof field;
  });
  return out - bytes.data();
}

Result<Message> decode(std::span<const std::byte> bytes, SharedAllocation& shared) {
  if (bytes.size() < kHeaderSize || bytes.size() > kMaxMessageSize)
    return malformed("has an impossible size");
  if (bytes[0] != kVersion) return malformed("has another version's format");
  Message message{static_cast<Kind>(bytes[1]), load_le<std::uint32_t>(&bytes[4])};
  if (message.kind < Kind::write || message.kind > Kind::mapping) return malformed("is of an unknown kind");

  const int flag = std::to_integer<int>(bytes[2]);
  if (const int status = -std::to_integer<int>(bytes[3]); status != 0) {
    const bool may_fail =
        message.kind == Kind::reply || message.kind == Kind::error_notice || message.kind == Kind::mapping;
    // "No resource" would mean "try again" to UCP.
    if (!may_fail || flag != 0 || status <= UCS_ERR_LAST || status == UCS_ERR_NO_RESOURCE) {
      return malformed("is damaged");
    }
    message.status = static_cast<ucs_status_t>(status);
    message.cause = {reinterpret_cast<const char*>(bytes.data() + kHeaderSize), bytes.size() - kHeaderSize};
    return message;
  }

  std::size_t size = kHeaderSize;
  for_each_field(message, &shared, [&]<class Field>(Field& field) {
    const std::size_t at = std::exchange(size, size + sizeof field);
    if (size > bytes.size()) return;
    if constexpr (std::unsigned_integral<Field>) {
      field = load_le<Field>(&bytes[at]);
    } else {
      std::ranges::copy(bytes.subspan(at, sizeof field), field.begin());
    }
  });
  if (size != bytes.size() || flag > 1) return malformed("is damaged");
  if (message.kind == Kind::mapping) message.shared = &shared;
  (message.kind == Kind::mapping ? shared.has_descriptor : message.window_needs_flush) = flag != 0;
  SKUA_TRY(check(message));
  return message;
}

Error error_in(const Message& message) {
  std::string cause(message.cause);
  std::ranges::replace_if(
      cause, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return {message.status, cause};
}

}  // namespace skua::transfer
