#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "tl/shm/ring.h"
#include "tl/shm/segment.h"
#include "tl/shm/socket.h"
#include "tl/transfer/link.h"

namespace skua::shm {

class Endpoint;
class Interface;

// One endpoint's connection, at either end: a ring for its messages and staging requests, a ring back for
// the replies, and a socket. The endpoint can send at once, before the other side has noticed it.
class Connection final : public transfer::Link {
 public:
  static Result<std::unique_ptr<Connection>> dial(Interface& interface, std::uint64_t peer, Endpoint& owner);
  static Result<std::unique_ptr<Connection>> answer(Interface& interface, Socket socket);
  explicit Connection(Interface& interface) : interface_(interface) {}
  ~Connection() override;

  std::byte* reserve(std::size_t length) { return out_->reserve(length); }
  void commit(RecordKind kind, std::uint8_t id, std::size_t length) {
    if (out_->commit(kind, id, length)) [[unlikely]] {
      ring_peer();
    }
  }

  bool send(std::span<const std::byte> message) override;
  transfer::Pool* peer_pool() override { return peer_segment_ != nullptr ? &peer_segment_->pool() : nullptr; }

  void peer_complained(const Error& error) override;

  bool has_news() const { return in_ && !in_->empty(); }
  unsigned read_ring();
  bool stop_polling() { return !in_ || in_->stop_polling(); }
  unsigned read_socket();

  // What was written reaches the peer even if this process now ends.
  bool is_introduced() const { return state_ != State::dialling; }

  // The endpoint lets go, and its transfers complete with `status`.
  void disown(ucs_status_t status);

  // Does what has waited for time to pass, while needs_tending().
  void tend(std::uint64_t now_ms);
  bool needs_tending() const {
    return state_ == State::dialling || (is_outgoing_ && owner_ == nullptr) || has_ended();
  }
  bool has_ended() const { return state_ >= State::ended; }
  bool is_finished() const { return state_ == State::finished; }

  std::uint32_t bell = 0;  // its index in the interface
  bool polled = false;
  bool had_news = false;
  bool tended = false;

 private:
  enum class State : std::uint8_t { dialling, awaiting_hello, awaiting_welcome, open, ended, finished };

  void use_rings(SharedMemory rings);
  Result<> introduce();
  Result<> take(Socket::Received& received);
  Result<> take_peer(const Socket::Received& received);
  Result<> take_hello(const Socket::Received& received);
  void ring_peer();
  void end(const Error& error);

  Interface& interface_;
  std::optional<RingWriter> out_;
  std::optional<RingReader> in_;
  State state_ = State::dialling;
  bool is_outgoing_ = false;
  bool peer_said_goodbye_ = false;
  Endpoint* owner_ = nullptr;
  std::uint64_t peer_ = 0;
  std::uint32_t peer_bell_ = 0;
  std::shared_ptr<Segment> peer_segment_;
  std::optional<SharedMemory> rings_;
  Socket socket_;
  std::optional<std::uint64_t> ended_at_ms_;
};

}  // namespace skua::shm
