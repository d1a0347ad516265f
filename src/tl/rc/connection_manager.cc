// The manager's interfaces, sessions and timers. path_search.cc finds paths, and handshake.cc connects over
// them.
#include "tl/rc/connection_manager.h"

#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>

#include "base/log.h"
#include "base/random.h"

namespace skua::rc {
namespace {

using namespace std::chrono_literals;
using Event = ConnectionEvent::Kind;

constexpr std::chrono::milliseconds kFirstPause = 20ms;
constexpr int kTicksInTimeout = 4;
constexpr int kRepeatsInTimeout = 16;  // once the pause has grown
constexpr unsigned kRepeatsAtOnce = 32;
constexpr std::size_t kMostNotedRails = 128;

}  // namespace

Result<std::shared_ptr<ConnectionManager>> ConnectionManager::of(const void* worker,
                                                                 const verbs::Options& options) {
  struct Entry {
    std::weak_ptr<ConnectionManager> manager;
    ProcessMark mark;
  };
  static std::mutex mutex;
  static auto& managers = *new std::map<const void*, Entry>;
  const std::lock_guard lock(mutex);
  std::erase_if(managers,
                [](const auto& it) { return it.second.mark.inherited() || it.second.manager.expired(); });
  if (auto known = managers[worker].manager.lock()) return known;

  // A forked child has none of its threads, and must leave the parent's queues alone.
  const auto destroy = [mark = ProcessMark()](ConnectionManager* manager) {
    if (!mark.inherited()) delete manager;
  };
  std::shared_ptr<ConnectionManager> manager(new ConnectionManager(options), destroy);
  SKUA_TRY(manager->start());
  managers[worker].manager = manager;
  return manager;
}

ConnectionManager::ConnectionManager(const verbs::Options& options)
    : options_(options),
      timeout_(std::chrono::round<Clock::duration>(std::chrono::duration<double>(options.timeout))),
      worker_(InterfaceId::worker_from(random_bits())) {}

ConnectionManager::~ConnectionManager() {
  on_timer_.reset();
  for (const auto& rail : rails_) rail->stop();
  resolver_.stop();
  for (const auto& rail : rails_) rail->datagrams().finish_sending();
}

Result<> ConnectionManager::start() {
  timer_ = PrivateDescriptor(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
  if (!timer_) return system_failure("timerfd_create", errno);
  return on_timer_->start(timer_.get(), [this] {
    eventfd_t expirations = 0;
    eventfd_read(timer_.get(), &expirations);
    serve();
  });
}

// Only the worker's thread adds rails.
Result<Rail*> ConnectionManager::open_rail(Device& device, const verbs::Port& port) {
  for (const auto& rail : rails_) {
    if (&rail->device() == &device && rail->port().address() == port.address() &&
        rail->port().name() == port.name())
      return rail.get();
  }
  auto rail = std::make_unique<Rail>(device, port, mutex_, resolver_);
  SKUA_TRY(rail->start(
      {[this] { serve(); }, [this](Rail& own, const auto& event) { on_port_event(own, event); }}));
  const std::lock_guard lock(mutex_);
  return rails_.emplace_back(std::move(rail)).get();
}

Result<InterfaceAddress> ConnectionManager::add_interface(Device& device, const verbs::Port& port,
                                                          ConnectionEvents& events,
                                                          bool has_responder_thread) {
  const auto rail = open_rail(device, port);
  SKUA_TRY(rail);
  const std::lock_guard lock(mutex_);
  if (interfaces_.size() > UINT8_MAX)
    return fail(UCS_ERR_EXCEEDS_LIMIT, "a worker has 256 interfaces already");
  while (interfaces_.contains(next_index_)) ++next_index_;
  interfaces_.emplace(next_index_, LocalInterface{*rail, &events, has_responder_thread});
  return InterfaceAddress{(*rail)->address().datagram_qp, {worker_, next_index_++}};
}

std::vector<std::unique_ptr<Queues>> ConnectionManager::remove_interface(std::uint8_t index) {
  const std::lock_guard lock(mutex_);
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    Session& session = next++->second;
    if (session.key.local != index) continue;
    if (session.way.rail != nullptr) send_disconnect(session.way, session.key, session.id, UCS_OK);
    // A peer may have thousands of neighbours, and the send queue is short.
    if (session.way.rail != nullptr && session.way.rail->datagrams().is_full())
      session.way.rail->datagrams().finish_sending();
    end(session, std::nullopt);
  }
  set_timer();
  return std::move(interfaces_.extract(index).mapped().queues);
}

void ConnectionManager::note_rail(const InterfaceId& id, const RailAddress& rail) {
  const std::lock_guard lock(mutex_);
  std::erase_if(noted_rails_, [&](const auto& noted) { return noted.first == id; });
  if (noted_rails_.size() == kMostNotedRails) noted_rails_.pop_front();
  noted_rails_.emplace_back(id, rail);
}

Peer ConnectionManager::peer_at(const InterfaceId& id, const RailAddress& home) {
  const std::lock_guard lock(mutex_);
  std::map<std::uint8_t, const RailAddress*> others;  // those after its own come first, as in rails_of()
  for (const auto& [noted, rail] : noted_rails_) {
    if (noted.worker == id.worker && noted != id) others[noted.index - id.index] = &rail;
  }
  Peer peer{id, {home}};
  for (const auto& [distance, rail] : others) {
    if (peer.rails.size() < Handshake::kMostRails &&
        std::ranges::count(peer.rails, rail->port, &RailAddress::port) == 0) {
      peer.rails.push_back(*rail);
    }
  }
  return peer;
}

std::uint64_t ConnectionManager::acquire(std::uint8_t index, const Peer& peer, unsigned flow) {
  const std::lock_guard lock(mutex_);
  const Key key{index, peer.id, static_cast<std::uint8_t>(flow)};
  Session* session = find(key);
  if (session == nullptr) {
    session = &add_session(key, peer.rails);
    search(*session, 2 * timeout_, std::nullopt);
    set_timer();
  }
  if (session->release) return 0;
  session->in_use = true;
  return session->connection;
}

void ConnectionManager::release(std::uint64_t connection) {
  const std::lock_guard lock(mutex_);
  Session* session = find(connection);
  if (session == nullptr || session->release) return;
  session->in_use = false;
  if (session->attached == 0) {
    if (session->way.rail != nullptr) send_disconnect(session->way, session->key, session->id, UCS_OK);
    end(*session, std::nullopt);
  } else {
    session->release = schedule_for(timeout_);
    session->release_serial = ++last_serial_;
    busy_.insert(connection);
    repeat_release(*session, Clock::now());
  }
  set_timer();
}

bool ConnectionManager::recover(std::uint64_t connection, std::uint64_t queue_pair, Cause cause,
                                const Error& error) {
  const std::lock_guard lock(mutex_);
  Session* session = find(connection);
  if (session == nullptr) return false;
  if (session->attached != queue_pair) return true;
  if (session->phase == Session::Phase::searching || session->phase == Session::Phase::requesting) {
    if (std::exchange(session->may_stay, false)) session->schedule.deadline = Clock::now() + timeout_;
    return true;
  }
  if (cause == Cause::path_lost) {
    if (!has_other_rail(*session)) return false;
    ++session->losses;
  }
  session->cause = error.message;
  session->has_been_established = true;
  search(*session, timeout_, cause);
  set_timer();
  return true;
}

void ConnectionManager::disconnect(std::uint64_t connection, ucs_status_t status) {
  const std::lock_guard lock(mutex_);
  last_end_ = Clock::now();
  if (Session* session = find(connection)) {
    if (session->way.rail != nullptr) send_disconnect(session->way, session->key, session->id, status);
    end(*session, std::nullopt);
  }
  set_timer();
}

ConnectionManager::Session& ConnectionManager::add_session(const Key& key, std::vector<RailAddress> rails) {
  if (sessions_.empty()) next_tick_ = Clock::now() + timeout_ / kTicksInTimeout - kFirstPause;
  Session& session = sessions_[++last_connection_];
  session.connection = by_key_[key] = last_connection_;
  session.key = key;
  session.id = random_bits();
  session.peer_rails = std::move(rails);
  return session;
}

ConnectionManager::Session* ConnectionManager::find(const Key& key) {
  const auto found = by_key_.find(key);
  return found != by_key_.end() ? find(found->second) : nullptr;
}

ConnectionManager::Session* ConnectionManager::find(std::uint64_t connection) {
  const auto found = sessions_.find(connection);
  return found != sessions_.end() ? &found->second : nullptr;
}

void ConnectionManager::end(Session& session, const std::optional<Error>& error) {
  post(session, {.kind = error ? Event::failed : Event::closed, .error = error.value_or(Error{})});
  const std::uint64_t connection = session.connection;
  busy_.erase(connection);
  by_key_.erase(session.key);
  sessions_.erase(connection);
  last_end_ = Clock::now();
}

void ConnectionManager::post(const Session& session, ConnectionEvent event) {
  event.connection = session.connection;
  interfaces_.at(session.key.local).events->post(std::move(event));
}

void ConnectionManager::on_port_event(Rail& rail, const ibv_async_event& event) {
  const std::lock_guard lock(mutex_);
  rail.forget_neighbours();
  const Error error = rail.device().describe(event);
  if (event.event_type == IBV_EVENT_DEVICE_FATAL) {
    rail.is_down = true;
    for (const auto& [index, interface] : interfaces_) {
      for (const auto& queues : interface.queues) {
        if (&queues->rail() == &rail)
          interface.events->post({.kind = Event::queues_lost, .error = error, .queues = queues.get()});
      }
    }
  } else if (event.event_type == IBV_EVENT_PORT_ACTIVE) {
    rail.is_down = false;
    for (auto& [connection, session] : sessions_) session.next_return = {}, session.return_pause = {};
  } else if (event.event_type == IBV_EVENT_PORT_ERR) {
    rail.is_down = true;
    // Sooner than their retries run out. With no other rail they outlive an outage that is shorter than that.
    for (auto& [connection, session] : sessions_) {
      if (session.way.rail != &rail || session.phase != Session::Phase::established ||
          !has_other_rail(session))
        continue;
      session.cause = error.message;
      search(session, timeout_, Cause::path_lost);
      session.may_stay = true;
    }
    set_timer();
  }
}

void ConnectionManager::serve() {
  const std::lock_guard lock(mutex_);
  for (const auto& rail : rails_) {
    for (const Handshake& handshake : rail->datagrams().receive()) handle(*rail, handshake);
  }
  const Clock::time_point now = Clock::now();
  repeats_left_ = kRepeatsAtOnce;
  for (const std::uint64_t connection : std::vector(busy_.begin(), busy_.end())) {
    if (Session* session = find(connection)) repeat(*session, now);
    if (Session* session = find(connection)) repeat_release(*session, now);
  }
  if (now >= next_tick_) tick(now);
  set_timer();
}

ConnectionManager::Schedule ConnectionManager::schedule_for(Clock::duration time) {
  const Clock::time_point now = Clock::now();
  ++repeats_left_;
  return {now, now, now + time, kFirstPause};
}

bool ConnectionManager::is_due(Schedule& schedule, Clock::time_point now) {
  if (now < schedule.next || repeats_left_ == 0) return false;
  --repeats_left_;
  schedule.next = now + schedule.pause;
  schedule.pause = std::min(2 * schedule.pause, timeout_ / kRepeatsInTimeout);
  return true;
}

void ConnectionManager::repeat(Session& session, Clock::time_point now) {
  using enum Session::Phase;
  if (session.phase == established) {
    if (!session.release) busy_.erase(session.connection);
  } else if (now >= session.schedule.deadline) {
    give_up(session);
  } else if (session.phase == requesting && now >= session.request_deadline) {
    search(session, session.schedule.deadline - now, std::nullopt);
  } else if (is_due(session.schedule, now)) {
    session.phase == searching ? send_probes(session, now) : send(session.way, session.sent);
  }
}

void ConnectionManager::repeat_release(Session& session, Clock::time_point now) {
  if (!session.release) return;
  if (now >= session.release->deadline) {
    send_disconnect(session.way, session.key, session.id, UCS_OK);
    return end(session, std::nullopt);
  }
  if (!is_due(*session.release, now)) return;
  Handshake release = compose(Kind::release, session.key, session.id, 0);
  release.serial = session.release_serial;
  send(session.way, release);
  if (now - session.release->start < timeout_ / kTicksInTimeout) return;
  for (const Candidate& candidate : candidates_for(session)) send(candidate.way, release);
}

void ConnectionManager::tick(Clock::time_point now) {
  // Early enough for the timer's next expiry to find it due.
  next_tick_ = now + timeout_ / kTicksInTimeout - kFirstPause;
  for (auto& [connection, session] : sessions_) probe_home(session, now);
  for (const auto& [index, interface] : interfaces_) {
    if (!interface.queues.empty()) interface.events->post({.kind = Event::tick});
  }
}

void ConnectionManager::set_timer() {
  // Ticks go on after the last session, for the queue pairs that are still draining or waiting for their
  // peers.
  const bool ticking = !sessions_.empty() || Clock::now() < last_end_ + 3 * timeout_;
  Clock::duration period = ticking ? timeout_ / kTicksInTimeout : 0s;
  const auto is_broken = [](const auto& rail) { return rail->datagrams().is_broken(); };
  if (!busy_.empty() || std::ranges::any_of(rails_, is_broken)) period = kFirstPause;
  if (std::exchange(timer_period_, period) == period) return;
  const timespec every{period / 1s, period % 1s / 1ns};
  const itimerspec schedule{every, every};
  timerfd_settime(timer_.get(), 0, &schedule, nullptr);
}

}  // namespace skua::rc
