// How the connection manager connects a queue pair over a path, and ends a session.
#include <algorithm>

#include "base/log.h"
#include "base/random.h"
#include "tl/rc/connection_manager.h"

namespace skua::rc {
namespace {

using Event = ConnectionEvent::Kind;

// Connecting resolves the peer's address once more, and the handshake that is repeated tries it again.
bool is_transient(const Error& error) {
  return error.status == UCS_ERR_UNREACHABLE || error.system_error == ETIMEDOUT ||
         error.system_error == EHOSTUNREACH || error.system_error == ENETUNREACH;
}

}  // namespace

Handshake ConnectionManager::compose(Kind kind, const Key& key, std::uint64_t session,
                                     std::uint64_t attempt) {
  Handshake handshake{.kind = kind,
                      .flow = key.flow,
                      .recipient = key.peer,
                      .sender = {worker_, key.local},
                      .session = session,
                      .attempt = attempt,
                      .serial = ++last_serial_};
  for (const Rail* rail : rails_of(key.local)) handshake.rails.push_back(rail->address());
  return handshake;
}

void ConnectionManager::send(const RailPath& way, Handshake handshake) {
  handshake.from_home = way.from_home;
  handshake.way_back = {way.path.destination, way.path.source, way.rail->port().address().lid};
  handshake.datagram_qp = way.rail->address().datagram_qp;
  way.rail->send(way.path, way.datagram_qp, handshake);
}

void ConnectionManager::send_disconnect(const RailPath& way, const Key& key, std::uint64_t session,
                                        ucs_status_t status) {
  Handshake last = compose(Kind::disconnect, key, session, 0);
  last.status = status;
  send(way, last);
}

void ConnectionManager::handle(Rail& rail, const Handshake& handshake) {
  const auto interface = interfaces_.find(handshake.recipient.index);
  // It may be for a process that had our queue pair's number before us.
  if (handshake.recipient.worker != worker_ || interface == interfaces_.end()) return;
  const Key key{handshake.recipient.index, handshake.sender, handshake.flow};
  RailPath way{&rail, handshake.way_back, handshake.datagram_qp, &rail == interface->second.home,
               handshake.from_home};
  // A peer that came through the RDMA connection manager knows only our LID.
  const verbs::PortAddress& own = rail.port().address();
  if (own.network == verbs::Network::infiniband) way.path.source = own.gids.front();

  if (handshake.kind == Kind::probe) return send(way, compose(Kind::probe_reply, key, 0, handshake.attempt));
  if (handshake.kind == Kind::connect_request) return take_request(key, way, handshake);
  Session* session = find(key);
  if (handshake.kind == Kind::probe_reply)
    return session != nullptr ? take_probe_reply(*session, way, handshake) : void();
  if (session == nullptr || session->id != handshake.session) {
    if (handshake.kind == Kind::accept || handshake.kind == Kind::release)
      send_disconnect(way, key, handshake.session, UCS_OK);
    return;
  }
  if (handshake.kind == Kind::accept) return take_accept(*session, handshake);
  if (handshake.kind == Kind::release) return take_release(*session, way, handshake);
  if (handshake.kind == Kind::disconnect) return take_disconnect(*session, handshake.status);
  if (handshake.kind == Kind::keep) {
    if (session->release && handshake.attempt == session->release_serial) {
      session->release.reset();
      post(*session, {.kind = Event::kept});
    }
  } else if (session->phase == Session::Phase::accepting && handshake.attempt == session->attached) {
    establish(*session, handshake.params.read_depth);
  }
}

Result<std::shared_ptr<QueuePair>> ConnectionManager::make_queue_pair(const Session& session,
                                                                      const RailPath& way,
                                                                      std::uint64_t attempt) {
  LocalInterface& interface = interfaces_.at(session.key.local);
  auto queues = std::ranges::find(interface.queues, way.rail, [](const auto& it) { return &it->rail(); });
  if (queues == interface.queues.end()) {
    auto made = std::make_unique<Queues>(*way.rail, interface.home->port().options(), *interface.events);
    SKUA_TRY(made->open());
    queues = interface.queues.insert(queues, std::move(made));
  }
  auto pair = std::make_shared<QueuePair>(**queues, way, session.connection, attempt);
  // Somebody has to grant credits for them while the application computes.
  pair->counts_puts = !way.rail->device().reports_packets() && interface.has_responder_thread;
  SKUA_TRY(pair->open());
  return pair;
}

void ConnectionManager::abandon(Session& session, const RailPath& way, const Error& error) {
  if (way.datagram_qp != 0) send_disconnect(way, session.key, session.id, error.status);
  end(session, way.failure(error));
}

void ConnectionManager::request(Session& session, const RailPath& way) {
  auto pair = make_queue_pair(session, way, random_bits());
  if (!pair && session.phase == Session::Phase::established) return;
  if (!pair) return abandon(session, way, pair.error());
  const Clock::time_point now = Clock::now();
  session.phase = Session::Phase::requesting;
  session.may_stay = false;
  session.way = way;
  session.requested = std::move(*pair);
  session.sent = compose(Kind::connect_request, session.key, session.id, session.requested->id);
  session.sent.resumes = session.has_been_established;
  session.sent.params = session.requested->params();
  session.schedule = schedule_for(std::max(session.schedule.deadline - now, timeout_ / 4));
  session.request_deadline = now + timeout_ / 2;
  busy_.insert(session.connection);
  repeat(session, session.schedule.start);
}

void ConnectionManager::take_request(const Key& key, const RailPath& way, const Handshake& request) {
  using enum Session::Phase;
  Session* session = find(key);
  if (session != nullptr && request.serial <= session->peer_serial) {
    if (session->phase == accepting && request.attempt == session->attached)
      send(session->way, session->sent);
    return;
  }
  // Our own request: the queue pair is connected to itself.
  if (key.peer == InterfaceId{worker_, key.local})
    return session != nullptr ? take_accept(*session, request) : void();

  const bool same_session = session != nullptr && session->id == request.session;
  if (request.resumes && !same_session)
    return send_disconnect(way, key, request.session, UCS_ERR_CONNECTION_RESET);
  if (session != nullptr && !request.resumes && session->has_been_established) {
    // The peer has given the session up, and its word of that was lost.
    end(*session, std::nullopt);
    session = nullptr;
  }
  // Where both ask at once, the request of the lower id stands.
  if (session != nullptr && session->phase == requesting && InterfaceId{worker_, key.local} < key.peer)
    return;
  accept(session != nullptr ? *session : add_session(key, request.rails), way, request);
}

void ConnectionManager::accept(Session& session, const RailPath& way, const Handshake& request) {
  // First, since the device may have no queue pair to spare.
  if (session.phase == Session::Phase::requesting) search(session, timeout_, std::nullopt);
  auto pair = make_queue_pair(session, way, request.attempt);
  const Result<> connected = pair ? (*pair)->connect(request.params, session.key.flow) : pair.error();
  if (!connected && is_transient(connected.error())) {
    if (!session.in_use && session.attached == 0) end(session, std::nullopt);
    return;
  }
  session.id = request.session;
  if (!connected) {
    const Error& error = connected.error();
    if (!session.in_use && log::first_time("accept: " + error.message)) log::report(way.failure(error));
    return abandon(session, way, error);
  }
  if (session.phase != Session::Phase::searching) session.cause.clear();
  session.phase = Session::Phase::accepting;
  session.may_stay = false;
  session.has_been_established = request.resumes;
  session.way = way;
  session.peer_rails = request.rails;
  session.peer_serial = request.serial;
  session.sent = compose(Kind::accept, session.key, session.id, request.attempt);
  session.sent.params = (*pair)->params();
  session.schedule = schedule_for(2 * timeout_);
  attach(session, std::move(*pair));
  busy_.insert(session.connection);
  repeat(session, session.schedule.start);
}

void ConnectionManager::take_accept(Session& session, const Handshake& accept) {
  if (session.phase == Session::Phase::established && accept.attempt == session.attached &&
      session.sent.kind == Kind::ready) {
    return send(session.way, session.sent);
  }
  if (session.phase != Session::Phase::requesting || accept.attempt != session.requested->id) return;
  if (const Result<> connected = session.requested->connect(accept.params, session.key.flow); !connected) {
    return is_transient(connected.error()) ? void() : abandon(session, session.way, connected.error());
  }
  session.peer_serial = std::max(session.peer_serial, accept.serial);
  session.sent = compose(Kind::ready, session.key, session.id, accept.attempt);
  session.sent.params = session.requested->params();
  const bool to_itself = accept.kind == Kind::connect_request;
  attach(session, std::move(session.requested));
  if (!to_itself) send(session.way, session.sent);
  establish(session, to_itself ? session.sent.params.read_depth : accept.params.read_depth);
}

void ConnectionManager::attach(Session& session, std::shared_ptr<QueuePair> pair) {
  session.attached = pair->id;
  pair->peer_worker = session.key.peer.worker;
  pair->resumes = session.has_been_established;
  const char* usual = pair->resumes ? "the peer has left it" : "no answer came on it";
  post(session, {.kind = Event::attached,
                 .error = {UCS_OK, session.cause.empty() ? usual : session.cause},
                 .made = std::move(pair)});
}

void ConnectionManager::establish(Session& session, unsigned peer_read_depth) {
  session.phase = Session::Phase::established;
  session.has_been_established = true;
  session.candidates = {};
  session.attempt = random_bits();
  session.next_return = Clock::now() + time_before_return(session);
  session.return_pause = {};
  post(session, {.kind = Event::ready, .queue_pair = session.attached, .read_depth = peer_read_depth});
}

void ConnectionManager::take_release(Session& session, const RailPath& way, const Handshake& release) {
  // A copy of one that was answered says nothing of the peer's endpoints now.
  const bool is_new = release.serial > session.peer_release_serial;
  session.peer_release_serial = std::max(session.peer_release_serial, release.serial);
  if (session.in_use || !is_new) {
    if (is_new) post(session, {.kind = Event::peer_released});
    return send(way, compose(Kind::keep, session.key, session.id, release.serial));
  }
  send_disconnect(way, session.key, session.id, UCS_OK);
  end(session, std::nullopt);
}

void ConnectionManager::take_disconnect(Session& session, ucs_status_t status) {
  const bool is_new = !session.has_been_established;
  if (status == UCS_OK && is_new && session.in_use) {
    // We have accepted a request that the peer had withdrawn, and an endpoint of ours has joined it.
    session.id = random_bits();
    return search(session, 2 * timeout_, std::nullopt);
  }
  if (status == UCS_OK && (session.phase == Session::Phase::established || !session.in_use))
    return end(session, std::nullopt);
  const bool refused = is_new && session.phase == Session::Phase::requesting;
  const bool has_left = status == UCS_OK;
  const Error error = fail(refused    ? UCS_ERR_UNREACHABLE
                           : has_left ? UCS_ERR_CONNECTION_RESET
                                      : status,
                           "the peer {} it ({}); its log has the cause",
                           refused ? "could not accept" : "ended", ucs_status_string(status));
  end(session, session.way.rail != nullptr ? session.way.failure(error) : error);
}

}  // namespace skua::rc
