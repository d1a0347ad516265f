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

Result<std::unique_ptr<Connection>> Connection::dial(Interface& interface, std::uint64_t peer) {
  auto rings = SharedMemory::create("skua-rings", kRingsBytes);
  SKUA_TRY(rings);
  auto connection = std::make_unique<Connection>(interface);
  connection->is_outgoing_ = true;
  connection->peer_ = peer;
  connection->use_rings(std::move(*rings));
  return connection;
}

Result<std::unique_ptr<Connection>> Connection::answer(Interface& interface, Socket socket) {
  auto connection = std::make_unique<Connection>(interface);
  SKUA_TRY(interface.events().watch(socket.fd(), connection.get()));
  connection->socket_ = std::move(socket);
  connection->is_watched_ = true;
  connection->state_ = State::awaiting_hello;
  return connection;
}

Connection::~Connection() {
  interface_.stop_offering(*this);
  interface_.engine().abandon(*this, UCS_ERR_CANCELED);
  if (!socket_) return;
  (void)socket_.send({Notice::Kind::goodbye});
  if (is_watched_) interface_.events().unwatch(socket_.fd());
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
  commit(RecordKind::engine, 0, message.size());
  return true;
}

bool Connection::send_with_descriptor(std::span<const std::byte> message, int fd) {
  return !has_ended() && reserve(message.size()) != nullptr && socket_.send({Notice::Kind::wake}, {fd}) &&
         send(message);
}

// The descriptor was sent before its record, so it is here or in the socket. A hang-up shows again when the
// socket is next read.
FileDescriptor Connection::take_descriptor() {
  while (descriptors_.empty()) {
    auto received = socket_.receive();
    if (!received || !*received || !take(**received)) return {};
  }
  FileDescriptor first = std::move(descriptors_.front());
  descriptors_.pop_front();
  return first;
}

void Connection::take_error_notice(const Error& error) { interface_.fail_endpoints_to(peer_, error); }

unsigned Connection::read_ring() {
  unsigned count = 0;
  for (RingReader::Record record{}; count < kRecordsAtOnce && in_; ++count) {
    const RingReader::Outcome outcome = in_->peek(record);
    if (outcome == RingReader::Outcome::empty) break;
    const bool whole = outcome == RingReader::Outcome::record;
    if (whole && record.kind == RecordKind::message && record.id < UCT_AM_ID_MAX) {
      interface_.deliver(record.id, record.bytes.data(), record.bytes.size());
    } else if (!whole || record.kind != RecordKind::engine) {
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
    if (!received && received.error().system_error == EMFILE && state_ == State::open) {
      descriptors_.emplace_back();
      continue;
    }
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
      if (state_ != State::awaiting_welcome || received.descriptors.size() != 3) return out_of_turn();
      return take_peer(received);
    case Notice::Kind::refusal:
      return fail(UCS_ERR_REJECTED, "the peer refused the connection: {}",
                  system_failure("accepting it", static_cast<int>(received.notice.number)).message);
    case Notice::Kind::goodbye:
      peer_said_goodbye_ = true;
      break;
    case Notice::Kind::wake:
      if (!received.descriptors.empty()) descriptors_.push_back(std::move(received.descriptors.front()));
      if (descriptors_.size() > 1) return out_of_turn();  // a link asks for one at a time
      interface_.poll_ring_of(*this);
      break;
  }
  return {};
}

Result<> Connection::take_peer(const Socket::Received& received) {
  auto shared = interface_.shared_by(received.notice.worker, received.descriptors);
  SKUA_TRY(shared);
  shared_ = std::move(*shared);
  peer_ = received.notice.worker;
  peer_bell_ = received.notice.number;
  state_ = State::open;
  return {};
}

Result<> Connection::take_hello(const Socket::Received& received) {
  if (state_ != State::awaiting_hello || received.descriptors.size() != 4) return out_of_turn();
  auto rings = SharedMemory::attach(received.descriptors[3], kRingsBytes, kRingsBytes);
  SKUA_TRY(rings);
  SKUA_TRY(take_peer(received));
  use_rings(std::move(*rings));
  interface_.poll_ring_of(*this);
  welcome();
  if (owes_welcome_) interface_.tend_to(*this);
  return {};
}

void Connection::welcome() {
  const auto [pool, directory, doorbell] = interface_.shared_descriptors();
  owes_welcome_ =
      !socket_.send({Notice::Kind::welcome, bell, interface_.name()}, {pool, directory, doorbell});
  ring_peer();
}

Result<> Connection::introduce() {
  if (!socket_) {
    auto socket = interface_.listener().connect(peer_);
    SKUA_TRY(socket);
    SKUA_TRY(interface_.events().watch(socket->fd(), this));
    socket_ = std::move(*socket);
    is_watched_ = true;
  }
  const auto [pool, directory, doorbell] = interface_.shared_descriptors();
  SKUA_TRY(socket_.send({Notice::Kind::hello, bell, interface_.name()},
                        {pool, directory, doorbell, rings_->fd()}));
  rings_->close_fd();
  state_ = State::awaiting_welcome;
  return {};
}

// A failure to wake the peer shows as a hang-up, or means that it has notices to read anyway.
void Connection::ring_peer() {
  if (state_ == State::dialling || has_ended()) return;
  if (shared_ == nullptr || shared_->doorbell().ring(peer_bell_)) (void)socket_.send({Notice::Kind::wake});
}

void Connection::join(Endpoint& endpoint) {
  endpoints_.insert(&endpoint);
  try_to_introduce();
}

void Connection::leave(Endpoint& endpoint, ucs_status_t status) {
  endpoints_.erase(&endpoint);
  if (endpoints_.empty()) interface_.tend_to(*this);
  interface_.engine().cancel(*this, endpoint.origin(), status);
}

void Connection::try_to_introduce() {
  if (state_ != State::dialling) return;
  const Result<> introduced = introduce();
  // A peer that has hung up has left its reason in the socket.
  if (!introduced && introduced.error().system_error != EAGAIN && (!socket_ || read_socket() == 0)) {
    end(introduced.error());
  }
}

void Connection::tend(std::uint64_t now_ms) {
  try_to_introduce();
  if (owes_welcome_ && !has_ended()) welcome();
  if (is_copying()) return;
  if (has_ended()) socket_ = {};
  if (!endpoints_.empty() || state_ == State::dialling) return;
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
  interface_.stop_offering(*this);
  if (!is_outgoing_) interface_.engine().stop(*this, nullptr, error.status);
  if (std::exchange(is_watched_, false)) interface_.events().unwatch(socket_.fd());
  // The hang-up tells the peer that we have stopped using its pools.
  if (!is_copying()) socket_ = {};

  const bool had_endpoints = !endpoints_.empty();
  const Error named = fail(error.status, "skua_shm: {}", error.message);
  for (Endpoint* endpoint : std::vector(endpoints_.begin(), endpoints_.end())) {
    endpoint->lose_peer(named, hung_up && peer_said_goodbye_);
  }
  if (!had_endpoints && !hung_up) {
    log::warn("skua_shm dropped a connection: {}", error.message);
  }
}

}  // namespace skua::shm
