#include "tl/shm/connection.h"

#include <cerrno>
#include <cstring>

#include "base/log.h"
#include "tl/shm/endpoint.h"
#include "tl/shm/interface.h"

namespace skua::shm {
namespace {

// The two controls, the ring of the connecting side, and the ring back.
constexpr std::size_t kControlBytes = 4096;
constexpr std::size_t kForwardBytes = std::size_t{128} << 10;
constexpr std::size_t kBackwardBytes = std::size_t{32} << 10;
constexpr std::size_t kRingsBytes = kControlBytes + kForwardBytes + kBackwardBytes;

constexpr unsigned kRecordsAtOnce = 64;
constexpr unsigned kNoticesAtOnce = 16;

// A dying peer's sockets may close before its GPU stops copying into our pool.
constexpr std::uint64_t kQuarantineMs = 1000;

Error out_of_turn() { return fail(UCS_ERR_INVALID_PARAM, "the peer does not follow the handshake"); }

}  // namespace

Result<std::unique_ptr<Connection>> Connection::dial(Interface& interface, std::uint64_t peer,
                                                     Endpoint& owner) {
  auto rings = SharedMemory::create("skua-rings", kRingsBytes);
  SKUA_TRY(rings);
  auto connection = std::make_unique<Connection>(interface);
  connection->is_outgoing_ = true;
  connection->owner_ = &owner;
  connection->peer_ = peer;
  connection->use_rings(std::move(*rings));
  return connection;
}

Result<std::unique_ptr<Connection>> Connection::answer(Interface& interface, Socket socket) {
  auto connection = std::make_unique<Connection>(interface);
  SKUA_TRY(interface.events().watch(socket.fd(), connection.get()));
  connection->socket_ = std::move(socket);
  connection->state_ = State::awaiting_hello;
  return connection;
}

Connection::~Connection() {
  interface_.engine().abandon(*this, UCS_ERR_CANCELED);
  if (!socket_) return;
  (void)socket_.send({Notice::Kind::goodbye});
  interface_.events().unwatch(socket_.fd());
}

void Connection::use_rings(SharedMemory rings) {
  const std::span<std::byte> bytes = rings_.emplace(std::move(rings)).bytes();
  auto* controls = reinterpret_cast<RingControl*>(bytes.data());
  const std::span<std::byte> data[] = {bytes.subspan(kControlBytes, kForwardBytes),
                                       bytes.last(kBackwardBytes)};
  const int own = is_outgoing_ ? 0 : 1;
  out_.emplace(controls[own], data[own]);
  in_.emplace(controls[1 - own], data[1 - own]);
}

bool Connection::send(std::span<const std::byte> message) {
  std::byte* room = has_ended() ? nullptr : reserve(message.size());
  if (room == nullptr) return false;
  std::memcpy(room, message.data(), message.size());
  commit(RecordKind::staging, 0, message.size());
  return true;
}

void Connection::peer_complained(const Error& error) { interface_.fail_endpoints_to(peer_, error); }

unsigned Connection::read_ring() {
  unsigned count = 0;
  for (RingReader::Record record{}; count < kRecordsAtOnce && in_; ++count) {
    const RingReader::Outcome outcome = in_->peek(record);
    if (outcome == RingReader::Outcome::empty) break;
    const bool whole = outcome == RingReader::Outcome::record;
    if (whole && record.kind == RecordKind::message && record.id < UCT_AM_ID_MAX) {
      interface_.deliver(record.id, record.bytes.data(), record.bytes.size());
    } else if (!whole || record.kind != RecordKind::staging) {
      end(fail(UCS_ERR_INVALID_PARAM, "the peer wrote a damaged record"));
    } else if (const Result<> taken = interface_.engine().receive(*this, record.bytes); !taken) {
      end(taken.error());
    }
    if (in_) in_->pop(record);
  }
  return count;
}

unsigned Connection::read_socket() {
  unsigned count = 0;
  for (; count < kNoticesAtOnce && socket_ && !has_ended(); ++count) {
    auto received = socket_.receive();
    if (received && !*received) break;
    const Result<> taken = received ? take(**received) : received.error();
    if (taken) continue;
    if (taken.error().status == UCS_ERR_CONNECTION_RESET) {
      // What a peer sent before it left still counts.
      for (std::size_t left = kForwardBytes / Ring::kLine; left > 0 && read_ring() != 0;)
        left -= kRecordsAtOnce;
    } else if (state_ == State::awaiting_hello) {
      const int cause = taken.error().system_error != 0 ? taken.error().system_error : EPROTO;
      (void)socket_.send({Notice::Kind::refusal, static_cast<std::uint32_t>(cause)});
    }
    end(taken.error());
  }
  return count;
}

Result<> Connection::take(Socket::Received& received) {
  switch (received.notice.kind) {
    case Notice::Kind::hello:
      return take_hello(received);
    case Notice::Kind::welcome:
      if (state_ != State::awaiting_welcome || received.descriptors.size() != 1) return out_of_turn();
      return take_peer(received);
    case Notice::Kind::refusal:
      return fail(UCS_ERR_REJECTED, "the peer refused the connection: {}",
                  system_failure("accepting it", static_cast<int>(received.notice.number)).message);
    case Notice::Kind::goodbye:
      peer_said_goodbye_ = true;
      break;
    case Notice::Kind::wake:
      interface_.poll_ring_of(*this);
      break;
  }
  return {};
}

Result<> Connection::take_peer(const Socket::Received& received) {
  auto segment = interface_.segment_of(received.notice.worker, received.descriptors[0]);
  SKUA_TRY(segment);
  peer_segment_ = std::move(*segment);
  peer_ = received.notice.worker;
  peer_bell_ = received.notice.number;
  state_ = State::open;
  return {};
}

Result<> Connection::take_hello(const Socket::Received& received) {
  if (state_ != State::awaiting_hello || received.descriptors.size() != 2) return out_of_turn();
  auto rings = SharedMemory::attach(received.descriptors[1], kRingsBytes, kRingsBytes);
  SKUA_TRY(rings);
  SKUA_TRY(take_peer(received));
  use_rings(std::move(*rings));
  interface_.poll_ring_of(*this);
  // The peer can do without: it then wakes us through the socket.
  (void)socket_.send({Notice::Kind::welcome, bell, interface_.name()}, {interface_.segment_fd()});
  return {};
}

Result<> Connection::introduce() {
  if (!socket_) {
    auto socket = interface_.listener().connect(peer_);
    SKUA_TRY(socket);
    SKUA_TRY(interface_.events().watch(socket->fd(), this));
    socket_ = std::move(*socket);
  }
  SKUA_TRY(
      socket_.send({Notice::Kind::hello, bell, interface_.name()}, {interface_.segment_fd(), rings_->fd()}));
  rings_->close_fd();
  state_ = State::awaiting_welcome;
  return {};
}

// A failure to wake the peer shows as a hang-up, or means that it has notices to read anyway.
void Connection::ring_peer() {
  if (state_ == State::dialling || has_ended()) return;
  if (peer_segment_ == nullptr || peer_segment_->doorbell().ring(peer_bell_))
    (void)socket_.send({Notice::Kind::wake});
}

void Connection::disown(ucs_status_t status) {
  owner_ = nullptr;
  interface_.tend_to(*this);
  interface_.engine().cancel(*this, status);
}

void Connection::tend(std::uint64_t now_ms) {
  if (state_ == State::dialling) {
    const Result<> introduced = introduce();
    // A peer that has hung up has left its reason in the socket.
    if (!introduced && introduced.error().system_error != EAGAIN && (!socket_ || read_socket() == 0)) {
      end(introduced.error());
    }
  }
  if (owner_ != nullptr || state_ == State::dialling) return;
  if (has_ended() && !ended_at_ms_) ended_at_ms_ = now_ms;
  const bool is_unwanted = has_ended() || is_outgoing_;
  const bool is_quiet = !has_fragments() || (peer_said_goodbye_ && has_ended()) ||
                        (ended_at_ms_ && now_ms - *ended_at_ms_ >= kQuarantineMs);
  if (is_unwanted && is_quiet) state_ = State::finished;
}

void Connection::end(const Error& error) {
  if (has_ended()) return;
  const bool hung_up = error.status == UCS_ERR_CONNECTION_RESET;
  state_ = State::ended;
  in_.reset();
  interface_.tend_to(*this);
  // The hang-up tells the peer that we have stopped using its pool.
  if (!is_outgoing_) interface_.engine().abandon(*this, error.status);
  if (socket_) interface_.events().unwatch(socket_.fd());
  socket_ = {};

  if (owner_ != nullptr) {
    owner_->lose_peer(fail(error.status, "skua_shm: {}", error.message), hung_up && peer_said_goodbye_);
  } else if (!hung_up) {
    log::warn("skua_shm dropped a connection: {}", error.message);
  }
}

}  // namespace skua::shm
