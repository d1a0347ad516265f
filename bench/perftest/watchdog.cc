#include "perftest/watchdog.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <cerrno>
#include <system_error>

namespace skua::perftest {
namespace {

// How long the main thread gets to report a lost peer in the peer's own words.
constexpr unsigned kGraceSeconds = 10;

}  // namespace

Watchdog::Watchdog(int peer_socket, unsigned timeout, std::function<void(const std::string&)> give_up)
    : give_up_(std::move(give_up)), stop_(eventfd(0, EFD_CLOEXEC)) {
  if (!stop_) throw std::system_error(errno, std::generic_category(), "eventfd");
  thread_ = std::thread(&Watchdog::watch, this, peer_socket, timeout);
}

Watchdog::~Watchdog() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void Watchdog::watch(int peer_socket, unsigned timeout) {
  std::array<pollfd, 2> watched = {{{stop_.get(), POLLIN, 0}, {peer_socket, POLLRDHUP, 0}}};
  auto& [stop, peer] = watched;
  std::uint64_t seen = 0;
  unsigned quiet_seconds = 0;
  while (stop.revents == 0) {
    if (poll(watched.data(), watched.size(), 1000) == 0) ++quiet_seconds;
    if (const std::uint64_t beats = beats_; std::exchange(seen, beats) != beats) quiet_seconds = 0;
    if (peer.revents != 0) {
      hung_up_ = true;
      peer.fd = -1;
      quiet_seconds = 0;
    }
    if (hung_up_ && !released_ && quiet_seconds >= kGraceSeconds) give_up_("the peer has gone");
    if (quiet_seconds >= timeout)
      give_up_(fmt::format("nothing has completed for {} s (--timeout)", timeout));
  }
}

}  // namespace skua::perftest
