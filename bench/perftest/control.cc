#include "perftest/control.h"

#include <endian.h>
#include <fmt/core.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <ctime>
#include <memory>
#include <system_error>

namespace skua::perftest {
namespace {

// A frame is little-endian words (the magic, the kind, two lengths, the message's own), then its bytes.
constexpr std::uint64_t kMagic = 0x3266'7270'6175'6b73;  // "skuaprf2"
constexpr std::size_t kWord = sizeof(std::uint64_t);
constexpr std::size_t kHeaderWords = 4;
constexpr std::uint64_t kMaxLength = 1 << 20;
constexpr int kConnectSeconds = 10;
constexpr const char* kForeign = "the peer is not this version of skua_perftest";

void append_word(std::string& frame, std::uint64_t word) {
  word = htole64(word);
  frame.append(reinterpret_cast<const char*>(&word), kWord);
}

std::uint64_t word_at(const std::string& frame, std::size_t index) {
  std::uint64_t word = 0;
  std::memcpy(&word, frame.data() + index * kWord, kWord);
  return le64toh(word);
}

void set_option(const FileDescriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// Keepalive notices a host that vanishes without closing the connection.
Control over_tcp(FileDescriptor socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 3);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, 5);
  return Control(std::move(socket));
}

FileDescriptor listen_on(std::uint16_t port) {
  sockaddr_in6 both_families{};
  both_families.sin6_family = AF_INET6;
  both_families.sin6_port = htons(port);
  sockaddr_in ipv4{};
  ipv4.sin_family = AF_INET;
  ipv4.sin_port = htons(port);

  FileDescriptor listener(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const bool has_ipv6 = static_cast<bool>(listener);
  if (has_ipv6) {
    set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  } else {
    listener = FileDescriptor(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  }
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  auto* address = has_ipv6 ? reinterpret_cast<sockaddr*>(&both_families) : reinterpret_cast<sockaddr*>(&ipv4);
  if (bind(listener.get(), address, has_ipv6 ? sizeof both_families : sizeof ipv4) != 0 ||
      listen(listener.get(), 1) != 0) {
    throw std::system_error(errno, std::generic_category(), fmt::format("cannot listen on port {}", port));
  }
  return listener;
}

}  // namespace

std::uint64_t Message::word(std::size_t index, std::uint64_t most) const {
  if (index >= words.size() || words[index] > most) throw std::runtime_error(kForeign);
  return words[index];
}

Control Control::accept_one(std::uint16_t port) {
  const FileDescriptor listener = listen_on(port);
  fmt::print(stderr, "Waiting for a client on port {}\n", port);
  FileDescriptor client(TEMP_FAILURE_RETRY(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)));
  if (!client) throw std::system_error(errno, std::generic_category(), "cannot accept a client");
  return over_tcp(std::move(client));
}

Control Control::connect_to(const std::string& host, std::uint16_t port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw std::runtime_error(fmt::format("cannot resolve '{}': {}", host, gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> addresses(found, freeaddrinfo);

  // A script starts both sides at once, so the server may not be listening yet.
  int error = 0;
  const std::time_t deadline = std::time(nullptr) + kConnectSeconds;
  for (bool refused = true; refused && std::time(nullptr) < deadline; poll(nullptr, 0, 50)) {
    refused = false;
    for (const addrinfo* address = found; address != nullptr; address = address->ai_next) {
      FileDescriptor server(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
      set_option(server, IPPROTO_TCP, TCP_SYNCNT, 3);
      if (connect(server.get(), address->ai_addr, address->ai_addrlen) == 0)
        return over_tcp(std::move(server));
      if (!refused) error = errno;
      refused = error == ECONNREFUSED;
    }
  }
  throw std::system_error(error, std::generic_category(), fmt::format("cannot reach {} port {}", host, port));
}

void Control::send(const Message& message) {
  std::string frame;
  append_word(frame, kMagic);
  append_word(frame, static_cast<std::uint64_t>(message.kind));
  append_word(frame, message.words.size());
  append_word(frame, message.bytes.size());
  for (const std::uint64_t word : message.words) append_word(frame, word);
  frame += message.bytes;
  for (std::size_t done = 0; done < frame.size();) {
    const auto sent =
        TEMP_FAILURE_RETRY(::send(fd(), frame.data() + done, frame.size() - done, MSG_NOSIGNAL));
    if (sent < 0) throw_last_words();
    done += sent;
  }
}

std::optional<Message> Control::take_buffered() {
  if (received_.size() >= kWord && word_at(received_, 0) != kMagic) throw std::runtime_error(kForeign);
  if (received_.size() < kHeaderWords * kWord) return std::nullopt;
  const std::uint64_t kind = word_at(received_, 1);
  const std::uint64_t words = word_at(received_, 2);
  const std::uint64_t bytes = word_at(received_, 3);
  if (kind > static_cast<std::uint64_t>(Kind::failure) || words > kMaxLength || bytes > kMaxLength) {
    throw std::runtime_error(kForeign);
  }
  const std::size_t bytes_start = (kHeaderWords + words) * kWord;
  if (received_.size() < bytes_start + bytes) return std::nullopt;

  Message message{static_cast<Kind>(kind), {}, received_.substr(bytes_start, bytes)};
  for (std::size_t i = 0; i < words; ++i) message.words.push_back(word_at(received_, kHeaderWords + i));
  received_.erase(0, bytes_start + bytes);
  if (message.kind == Kind::failure) throw PeerFailure("the peer failed: " + message.bytes);
  return message;
}

std::optional<Message> Control::try_receive() {
  for (;;) {
    if (auto message = take_buffered()) return message;
    std::array<char, 4096> piece;
    const auto length = TEMP_FAILURE_RETRY(recv(fd(), piece.data(), piece.size(), MSG_DONTWAIT));
    if (length < 0 && errno == EAGAIN) return std::nullopt;
    if (length <= 0) throw PeerFailure("the peer has gone");
    received_.append(piece.data(), length);
  }
}

void Control::throw_last_words() {
  while (try_receive()) {
  }
  throw PeerFailure("the peer has gone");
}

}  // namespace skua::perftest
