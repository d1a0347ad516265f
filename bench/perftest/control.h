#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/file_descriptor.h"

// The two sides coordinate over a plain socket, so that UCX carries nothing but payload.
namespace skua::perftest {

enum class Kind : std::uint8_t { hello, address, begin_case, key, round, step, usage, end, failure };

struct Message {
  Kind kind = Kind::step;
  std::vector<std::uint64_t> words = {};
  std::string bytes = {};

  // Throws where the peer sent too few words, or a value above `most`.
  std::uint64_t word(std::size_t index, std::uint64_t most = UINT64_MAX) const;
};

// The other side has failed, and its words say why, or has gone without any.
class PeerFailure : public std::runtime_error {
  using runtime_error::runtime_error;
};

class Control {
 public:
  static Control accept_one(std::uint16_t port);
  static Control connect_to(const std::string& host, std::uint16_t port);
  explicit Control(FileDescriptor socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }

  void send(const Message& message);

  // Never blocks. Throws PeerFailure at the end of the stream and for a message of that kind.
  std::optional<Message> try_receive();

  // Call once the peer has hung up.
  [[noreturn]] void throw_last_words();

 private:
  std::optional<Message> take_buffered();

  FileDescriptor socket_;
  std::string received_;
};

}  // namespace skua::perftest
