// How the connection manager finds a path that works: it probes the likeliest first, and more as time passes.
#include <algorithm>

#include "base/log.h"
#include "base/random.h"
#include "tl/rc/connection_manager.h"

namespace skua::rc {
namespace {

// A candidate is first probed after this part of the timeout.
constexpr int kLastFound = 64;
constexpr int kNextGid = 8;
constexpr int kOtherRail = 4;
constexpr int kLinkLocal = 2;

constexpr std::size_t kMostCandidates = 24;
constexpr int kMostLossesCounted = 5;

// Between two ports that both have better addresses.
bool is_last_resort(const verbs::PortAddress& own, const verbs::PortAddress& peer, const verbs::Path& path) {
  const auto is_link_local = [](const auto& gid) { return host::kind_of(gid) == host::GidKind::link_local; };
  return is_link_local(path.source) && !(is_link_local(own.gids.front()) && is_link_local(peer.gids.front()));
}

bool is_ruled_out(IpRoutes& routes, const verbs::Port& port, const verbs::Path& path) {
  return path.source != path.destination &&
         routes.rule_out(port.network_interface(path.source), path.destination);
}

}  // namespace

Result<> ConnectionManager::reaches(const verbs::Port& port, const verbs::PortAddress& peer) {
  const auto paths = port.address().paths_to(peer);
  SKUA_TRY(paths);
  for (const verbs::Path& path : *paths) {
    if (!is_last_resort(port.address(), peer, path) && !is_ruled_out(ip_routes_, port, path)) return {};
  }
  return fail(UCS_ERR_UNREACHABLE, "no IP route leads from {} to {}", port.address().describe(),
              peer.describe());
}

// Its home, and then those after it: on hosts that are set up alike, both sides so name the same few. A
// second interface on one port is no other rail.
std::vector<Rail*> ConnectionManager::rails_of(std::uint8_t index) const {
  std::vector<Rail*> rails;
  auto next = interfaces_.find(index);
  for (std::size_t left = interfaces_.size(); left > 0 && rails.size() < Handshake::kMostRails; --left) {
    Rail* rail = next->second.home;
    const auto shares_port = [&](const Rail* it) { return it->port().address() == rail->port().address(); };
    if (std::ranges::none_of(rails, shares_port)) rails.push_back(rail);
    if (++next == interfaces_.end()) next = interfaces_.begin();
  }
  return rails;
}

std::vector<ConnectionManager::Candidate> ConnectionManager::candidates_for(const Session& session) {
  const std::vector<Rail*> rails = rails_of(session.key.local);
  // One queue pair is then both ends.
  const bool to_itself = session.key.peer == InterfaceId{worker_, session.key.local};
  std::vector<Candidate> candidates;
  const auto add = [&](std::size_t own, std::size_t other) {
    const verbs::Port& port = rails[own]->port();
    const RailAddress& peer = session.peer_rails[other];
    const auto paths = port.address().paths_to(peer.port);
    if (!paths || (to_itself && peer.datagram_qp != rails[own]->address().datagram_qp)) return;
    for (const verbs::Path& path : *paths) {
      const RailPath way{rails[own], path, peer.datagram_qp, own == 0, other == 0};
      const bool last_resort = is_last_resort(port.address(), peer.port, path);
      if ((last_resort && !way.is_home()) || (to_itself && path.source != path.destination)) continue;
      if (is_ruled_out(ip_routes_, port, path) || candidates.size() == kMostCandidates) continue;
      const int part = last_resort ? kLinkLocal : way.is_home() ? kNextGid : kOtherRail;
      candidates.push_back({way, candidates.empty() ? Clock::duration{0} : timeout_ / part});
    }
  };
  for (const bool same_place : {true, false}) {
    for (std::size_t own = 0; own < rails.size(); ++own) {
      for (std::size_t other = 0; other < session.peer_rails.size(); ++other) {
        if ((own == other) == same_place) add(own, other);
      }
    }
  }
  return candidates;
}

bool ConnectionManager::has_other_rail(const Session& session) {
  return std::ranges::any_of(candidates_for(session),
                             [&](const Candidate& it) { return !it.way.joins_same_rails(session.way); });
}

void ConnectionManager::search(Session& session, Clock::duration time, std::optional<Cause> cause) {
  session.phase = Session::Phase::searching;
  session.requested.reset();
  session.may_stay = false;
  session.attempt = random_bits();
  session.schedule = schedule_for(time);
  session.candidates = candidates_for(session);
  const std::size_t last_found = interfaces_.at(session.key.local).last_found;
  for (std::size_t i = 0; i < session.candidates.size(); ++i) {
    auto& [way, delay] = session.candidates[i];
    if (cause == Cause::path_lost) {
      delay = way.joins_same_rails(session.way) ? timeout_ / kLinkLocal : Clock::duration{0};
    } else if (cause == Cause::reset && way.rail == session.way.rail && way.path == session.way.path) {
      delay = {};
    } else if (i == last_found || session.candidates.front().way.rail->is_down) {
      delay = std::min(delay, timeout_ / kLastFound);
    }
  }
  busy_.insert(session.connection);
  repeat(session, session.schedule.start);
}

void ConnectionManager::send_probes(Session& session, Clock::time_point now) {
  const Handshake probe = compose(Kind::probe, session.key, session.id, session.attempt);
  Schedule& schedule = session.schedule;
  for (const auto& [way, delay] : session.candidates) {
    if (now < schedule.start + delay) {
      schedule.next = std::min(schedule.next, schedule.start + delay);
    } else if (!way.rail->is_down || session.candidates.size() == 1 || now >= schedule.start + timeout_ / 2) {
      send(way, probe);
    }
  }
}

void ConnectionManager::give_up(Session& session) {
  if (session.may_stay) {
    session.phase = Session::Phase::established;
    return;
  }
  const verbs::Port& home = interfaces_.at(session.key.local).home->port();
  const verbs::PortAddress& peer = session.peer_rails.front().port;
  RailPath way = session.way;
  if (way.rail == nullptr)
    way = {interfaces_.at(session.key.local).home,
           {home.address().gids.front(), peer.gids.front(), peer.lid}};
  std::string message =
      session.has_been_established
          ? fmt::format("{}; and no other rail reaches the peer", session.cause)
          : fmt::format("the peer has not answered for {} s: it has gone, or the network does not reach it",
                        2 * options_.timeout);
  if (const std::string obstacle = way.rail->obstacle_on(way.path); !obstacle.empty())
    message += fmt::format(" ({})", obstacle);
  abandon(session, way, {UCS_ERR_ENDPOINT_TIMEOUT, message});
}

void ConnectionManager::probe_home(Session& session, Clock::time_point now) {
  if (session.phase != Session::Phase::established || session.way.is_home() || !session.in_use ||
      now < session.next_return) {
    return;
  }
  session.return_pause = std::min(session.return_pause + timeout_ / kLastFound * 2, 2 * timeout_);
  session.next_return = now + session.return_pause;
  const Handshake probe = compose(Kind::probe, session.key, session.id, session.attempt);
  for (const auto& [way, delay] : candidates_for(session)) {
    if (way.is_home() && !way.rail->is_down && delay < timeout_ / kLinkLocal) send(way, probe);
  }
}

void ConnectionManager::take_probe_reply(Session& session, const RailPath& way, const Handshake& reply) {
  if (reply.attempt != session.attempt) return;
  session.peer_rails = reply.rails;
  if (session.phase == Session::Phase::established && way.is_home() && !session.way.is_home()) {
    session.cause = "it was returning to its own rail";
    session.schedule = schedule_for(timeout_);
    return request(session, way);
  }
  if (session.phase != Session::Phase::searching) return;
  const auto found = std::ranges::find_if(session.candidates, [&](const Candidate& it) {
    return it.way.rail == way.rail && it.way.path == way.path;
  });
  if (found != session.candidates.end() && !session.has_been_established) {
    interfaces_.at(session.key.local).last_found = found - session.candidates.begin();
    const RailPath& first = session.candidates.front().way;
    if (way.is_home() && first.is_home() && first.path != way.path &&
        log::first_time("the next GID " + host::to_string(way.path.source))) {
      log::warn(
          "no answer came on the path from {}, so skua_rc uses the one from {}. Fix: set UCX_IB_GID_INDEX.",
          first.describe(), way.describe());
    }
  }
  request(session, way);
}

// A path that carries probes but no data would otherwise be returned to, and lost, again and again.
ConnectionManager::Clock::duration ConnectionManager::time_before_return(const Session& session) const {
  return session.losses < 2 ? Clock::duration{0}
                            : timeout_ * (1 << std::min(session.losses - 2, kMostLossesCounted));
}

}  // namespace skua::rc
