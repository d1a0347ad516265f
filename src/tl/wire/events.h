#pragma once

#include <sys/epoll.h>

#include <chrono>
#include <cstddef>
#include <optional>
#include <span>

#include "base/private_descriptor.h"
#include "base/result.h"

namespace skua::wire {

// The one descriptor that a worker sleeps on: a set of the wire's own, and a timer.
class Events {
 public:
  static Result<Events> open();

  int fd() const { return set_.get(); }

  // `cookie` is not null.
  Result<> watch(int fd, void* cookie);
  void unwatch(int fd);

  // Without waiting. A null cookie is the timer's, and needs nothing done.
  std::span<epoll_event> ready(std::span<epoll_event> room);

  // Makes the set readable no later than this, until clear_timer().
  void wake_within(std::chrono::microseconds delay);

  // Forgets a timer that has run out.
  void clear_timer();

 private:
  using Clock = std::chrono::steady_clock;

  PrivateDescriptor set_;
  PrivateDescriptor timer_;
  std::optional<Clock::time_point> deadline_;
};

}  // namespace skua::wire
