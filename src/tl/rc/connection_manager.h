#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/private_descriptor.h"
#include "tl/rc/ip_routes.h"
#include "tl/rc/queue_pair.h"

namespace skua::rc {

// An interface of another worker, or of this one.
struct Peer {
  InterfaceId id;
  std::vector<RailAddress> rails;  // its home first
};

// Finds paths and makes queue pairs for all interfaces of one worker, so that each can use the others' rails.
// It answers and repeats handshakes on UCX's asynchronous thread, and neither side's worker has to progress
// for them. The outcomes reach an interface as ConnectionEvents. Any thread may call.
class ConnectionManager {
 public:
  enum class Cause : std::uint8_t { reset, path_lost };

  // `worker` only tells one from another.
  static Result<std::shared_ptr<ConnectionManager>> of(const void* worker, const verbs::Options& options);
  explicit ConnectionManager(const verbs::Options& options);
  ~ConnectionManager();

  Result<InterfaceAddress> add_interface(Device& device, const verbs::Port& port, ConnectionEvents& events,
                                         bool has_responder_thread);

  // No event is posted afterwards. Gives the interface's queues, which must outlive its queue pairs.
  std::vector<std::unique_ptr<Queues>> remove_interface(std::uint8_t index);

  // An address names one rail. UCP asks about all of a worker's before it connects, so they are noted here.
  void note_rail(const InterfaceId& id, const RailAddress& rail);
  Peer peer_at(const InterfaceId& id, const RailAddress& home);

  // Whether the addresses and the kernel's routes let packets pass from `port` to `peer`.
  Result<> reaches(const verbs::Port& port, const verbs::PortAddress& peer);

  // For an endpoint: the id of the one connection between the two, which is begun if there is none. 0 while
  // that is being released.
  std::uint64_t acquire(std::uint8_t index, const Peer& peer, unsigned flow);

  // The connection has no endpoint left here. `kept`, `closed` or `failed` follows.
  void release(std::uint64_t connection);

  // Asks for a queue pair in place of one that has stopped. False if there can be none.
  bool recover(std::uint64_t connection, std::uint64_t queue_pair, Cause cause, const Error& error);

  // Tells the peer.
  void disconnect(std::uint64_t connection, ucs_status_t status);

 private:
  using Clock = std::chrono::steady_clock;
  using Kind = Handshake::Kind;

  struct LocalInterface {
    Rail* home;
    ConnectionEvents* events;
    bool has_responder_thread;
    std::vector<std::unique_ptr<Queues>> queues = {};  // made at first need: most interfaces carry nothing
    std::size_t last_found = 0;                        // the candidate that won the last search
  };

  struct Key {
    std::uint8_t local;
    InterfaceId peer;
    std::uint8_t flow;

    auto operator<=>(const Key&) const = default;  // NOLINT(modernize-use-nullptr)
  };

  struct Candidate {
    RailPath way;
    Clock::duration delay;  // from the start of a search
  };

  // When a handshake is sent again, and given up.
  struct Schedule {
    Clock::time_point start;
    Clock::time_point next;
    Clock::time_point deadline;
    Clock::duration pause;
  };

  // The manager's view of a connection.
  struct Session {
    enum class Phase : std::uint8_t { searching, requesting, accepting, established };

    std::uint64_t connection = 0;
    Key key = {};
    std::uint64_t id = 0;
    std::vector<RailAddress> peer_rails;
    bool in_use = false;  // by an endpoint of ours
    bool has_been_established = false;

    Phase phase = Phase::searching;
    RailPath way;
    std::uint64_t attached = 0;  // the worker's newest queue pair
    std::uint64_t attempt = 0;
    std::shared_ptr<QueuePair> requested;
    Handshake sent;  // our request, accept or ready
    std::vector<Candidate> candidates;
    Schedule schedule;
    Clock::time_point request_deadline;
    bool may_stay = false;  // the queue pair has not failed, so a search that finds nothing is no failure
    std::string cause;      // of the search

    std::uint64_t peer_serial = 0;  // requests up to it are old
    std::uint64_t peer_release_serial = 0;
    std::optional<Schedule> release;
    std::uint64_t release_serial = 0;

    Clock::time_point next_return;  // when to probe the home path again
    Clock::duration return_pause{0};
    int losses = 0;
  };

  // connection_manager.cc: sessions and their timers.
  Result<> start();
  Result<Rail*> open_rail(Device& device, const verbs::Port& port);
  void serve();
  void on_port_event(Rail& rail, const ibv_async_event& event);
  Session& add_session(const Key& key, std::vector<RailAddress> rails);
  Session* find(const Key& key);
  Session* find(std::uint64_t connection);
  void end(Session& session, const std::optional<Error>& error);
  void post(const Session& session, ConnectionEvent event);
  Schedule schedule_for(Clock::duration time);
  bool is_due(Schedule& schedule, Clock::time_point now);
  void repeat(Session& session, Clock::time_point now);
  void repeat_release(Session& session, Clock::time_point now);
  void tick(Clock::time_point now);
  void set_timer();

  // path_search.cc
  std::vector<Rail*> rails_of(std::uint8_t index) const;
  std::vector<Candidate> candidates_for(const Session& session);
  bool has_other_rail(const Session& session);
  void search(Session& session, Clock::duration time, std::optional<Cause> cause);
  void send_probes(Session& session, Clock::time_point now);
  void give_up(Session& session);
  void probe_home(Session& session, Clock::time_point now);
  void take_probe_reply(Session& session, const RailPath& way, const Handshake& reply);
  Clock::duration time_before_return(const Session& session) const;

  // handshake.cc
  Handshake compose(Kind kind, const Key& key, std::uint64_t session, std::uint64_t attempt);
  static void send(const RailPath& way, Handshake handshake);
  void send_disconnect(const RailPath& way, const Key& key, std::uint64_t session, ucs_status_t status);
  void handle(Rail& rail, const Handshake& handshake);
  Result<std::shared_ptr<QueuePair>> make_queue_pair(const Session& session, const RailPath& way,
                                                     std::uint64_t attempt);
  void request(Session& session, const RailPath& way);
  void take_request(const Key& key, const RailPath& way, const Handshake& request);
  void accept(Session& session, const RailPath& way, const Handshake& request);
  void take_accept(Session& session, const Handshake& accept);
  void attach(Session& session, std::shared_ptr<QueuePair> pair);
  void establish(Session& session, unsigned peer_read_depth);
  void take_release(Session& session, const RailPath& way, const Handshake& release);
  void take_disconnect(Session& session, ucs_status_t status);
  void abandon(Session& session, const RailPath& way, const Error& error);

  const verbs::Options options_;
  const Clock::duration timeout_;
  const std::uint64_t worker_;
  IpRoutes ip_routes_;
  PrivateDescriptor timer_;

  std::mutex mutex_;
  Resolver resolver_;
  std::vector<std::unique_ptr<Rail>> rails_;  // outlast their interfaces, since others may be using them
  std::map<std::uint8_t, LocalInterface> interfaces_;
  std::uint8_t next_index_ = 0;
  std::deque<std::pair<InterfaceId, RailAddress>> noted_rails_;  // the newest last
  std::unordered_map<std::uint64_t, Session> sessions_;          // by connection
  std::map<Key, std::uint64_t> by_key_;
  std::unordered_set<std::uint64_t> busy_;  // have a handshake to repeat
  std::uint64_t last_connection_ = 0;
  std::uint64_t last_serial_ = 0;
  unsigned repeats_left_ = 0;  // until the timer runs again: the send queue is short
  Clock::time_point next_tick_;
  Clock::time_point last_end_ = Clock::time_point::min();
  Clock::duration timer_period_{0};

  std::unique_ptr<ucx::AsyncHandler> on_timer_ = std::make_unique<ucx::AsyncHandler>();
};

}  // namespace skua::rc
