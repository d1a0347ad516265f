#pragma once

#include <ucs/sys/event_set.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "base/fork.h"
#include "base/private_descriptor.h"
#include "base/result.h"

namespace skua::wire {

// What an interface waits for: the wire's own descriptors and a timer. The worker sleeps on one set of them,
// and the responder thread on another.
class Events {
 public:
  static Result<Events> open();

  int fd() const { return for_worker_.fd.get(); }
  int responder_fd() const { return for_responder_.fd.get(); }

  // `cookie` is not null.
  Result<> watch(int fd, void* cookie);
  void unwatch(int fd);

  // Visits the cookies of some readable descriptors, without waiting. A null one is the timer's.
  unsigned visit_ready(const std::function<void(void*)>& visit);

  // Makes both sets readable no later than this, until clear_timer().
  void wake_within(std::chrono::microseconds delay);

  // Forgets a timer that has run out.
  void clear_timer();

  // Makes the worker's set readable, or takes that back.
  void signal_worker(bool on);

 private:
  using Clock = std::chrono::steady_clock;

  // On a descriptor of our own, which a forked child cannot disturb.
  struct Set {
    Result<> open();
    Result<> add(int watched, void* cookie) const;

    PrivateDescriptor fd;
    std::unique_ptr<ucs_sys_event_set_t, void (*)(ucs_sys_event_set_t*)> set{nullptr, ucs_event_set_cleanup};
  };

  Set for_worker_;
  Set for_responder_;
  PrivateDescriptor timer_;
  PrivateDescriptor signal_;
  std::optional<Clock::time_point> deadline_;
  bool signalled_ = false;
  ProcessMark process_;
};

}  // namespace skua::wire
