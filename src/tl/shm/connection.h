#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <unordered_set>

#include "tl/shm/doorbell.h"
#include "tl/shm/ring.h"
#include "tl/shm/socket.h"
#include "tl/transfer/link.h"

namespace skua::shm {

class Endpoint;
class Interface;

// What a worker shares with all its peers.
struct Peer : transfer::LocalPeer {
  Doorbell& doorbell() const { return *reinterpret_cast<Doorbell*>(doorbell_memory.bytes().data()); }

  SharedMemory doorbell_memory;
};

// The connection from all of one worker's endpoints to a peer, at either end: a ring for messages and
// requests, a ring back for the replies, and a socket. Endpoints can send before the peer has noticed it.
class Connection final : public transfer::Link {
 public:
  static Result<std::unique_ptr<Connection>> dial(Interface& interface, std::uint64_t peer);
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
  bool send_with_descriptor(std::span<const std::byte> message, int fd) override;
  FileDescriptor take_descriptor() override;
  transfer::LocalPeer* local_peer() override { return shared_.get(); }
  void take_error_notice(const Error& error) override;

  bool has_news() const { return in_ && !in_->empty(); }
  unsigned read_ring();
  bool stop_polling() { return !in_ || in_->stop_polling(); }
  unsigned read_socket();

  // What was written reaches the peer even if this process now ends.
  bool is_introduced() const { return state_ != State::dialling; }

  bool awaits_welcome() const { return state_ == State::awaiting_welcome; }
  std::uint64_t peer() const { return peer_; }

  // When an endpoint leaves, its transfers complete with `status`.
  void join(Endpoint& endpoint);
  void leave(Endpoint& endpoint, ucs_status_t status);

  // Does what has waited for time to pass, while needs_tending().
  void tend(std::uint64_t now_ms);
  bool needs_tending() const {
    return state_ == State::dialling || owes_welcome_ || (is_outgoing_ && endpoints_.empty()) || has_ended();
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
  void try_to_introduce();
  void welcome();
  void ring_peer();
  void end(const Error& error);

  Interface& interface_;
  std::optional<RingWriter> out_;
  std::optional<RingReader> in_;
  State state_ = State::dialling;
  bool is_outgoing_ = false;
  bool peer_said_goodbye_ = false;
  bool is_watched_ = false;
  bool owes_welcome_ = false;
  std::unordered_set<Endpoint*> endpoints_;
  std::uint64_t peer_ = 0;
  std::uint32_t peer_bell_ = 0;
  std::shared_ptr<Peer> shared_;
  std::deque<FileDescriptor> descriptors_;  // for records that are still in the ring
  std::optional<SharedMemory> rings_;
  Socket socket_;
  std::optional<std::uint64_t> ended_at_ms_;
};

}  // namespace skua::shm
