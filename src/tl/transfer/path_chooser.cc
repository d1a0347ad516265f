#include "tl/transfer/path_chooser.h"

namespace skua::transfer {

PathChooser::Choice PathChooser::choose(LocalPeer& peer, const md::Allocation& user, std::uint64_t token,
                                        std::size_t length, Load load, Paths refused) {
  Paths possible = mapper_.possible_paths(peer, user, token);
  const bool has_choice = possible.has(Path::ipc) || possible.has(Path::relay);
  possible.set(Path::staged);
  load.extra_delay = resources_.copies.extra_delay_within(user);
  load.is_time_sliced = PeerMapper::sharing_with(peer, user, token) == PeerMapper::Sharing::time_sliced;
  if (!possible.has(Path::ipc)) load.peer_delay = peer.relay_delay.expected();
  StagingTimer::Record* timing = nullptr;
  if (has_choice && depends_on_staging_cost(load)) {
    timing = &timer_.record_for(length, load);
    load.staging_cost = timing->cost(load, StagingTimer::Clock::now());
  }
  const auto path = choose_path(resources_.registry.settings(), possible.without(refused), load);
  if (path == Path::staged && has_choice) {
    const std::chrono::nanoseconds cost = cost_of_staging(load);
    resources_.copies.add_detour(user, cost, load.is_time_sliced);
    peer.relay_delay.add_detour(cost);
  }
  launches_wait_ = path != Path::staged && load.extra_delay.count() != 0;
  return {path, path == Path::staged ? timing : nullptr};
}

// Side by side, our own probes can tell when the wait has ended, and far sooner than another relay may.
void PathChooser::take_peers_delay(LocalPeer& peer, const md::Allocation& user, std::uint64_t token,
                                   std::chrono::nanoseconds delay) {
  if (PeerMapper::sharing_with(peer, user, token) != PeerMapper::Sharing::side_by_side) {
    peer.relay_delay.record(delay, md::QueueingDelay::Clock::now());
  } else if (delay.count() != 0) {
    resources_.copies.adopt_delay(user, delay);
  }
}

}  // namespace skua::transfer
