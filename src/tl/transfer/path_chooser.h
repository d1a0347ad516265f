#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "tl/transfer/choose_path.h"
#include "tl/transfer/peer_mapper.h"
#include "tl/transfer/resources.h"
#include "tl/transfer/staging_timer.h"

namespace skua::transfer {

// Gathers what choose_path() needs for a transfer between two GPUs of a host, and keeps that up to date.
class PathChooser {
 public:
  struct Choice {
    std::optional<Path> path;
    StagingTimer::Record* timing;  // where its staged copies are to be timed, if at all
  };

  PathChooser(Resources& resources, PeerMapper& mapper, StagingTimer& timer)
      : resources_(resources), mapper_(mapper), timer_(timer) {}

  Choice choose(LocalPeer& peer, const md::Allocation& user, std::uint64_t token, std::size_t length,
                Load load, Paths refused);

  // The peer's half of a relay has waited so long.
  void take_peers_delay(LocalPeer& peer, const md::Allocation& user, std::uint64_t token,
                        std::chrono::nanoseconds delay);

  // The last transfer went within a GPU on which each launch waits anew.
  bool launches_wait() const { return launches_wait_; }

 private:
  Resources& resources_;
  PeerMapper& mapper_;
  StagingTimer& timer_;
  bool launches_wait_ = false;
};

}  // namespace skua::transfer
