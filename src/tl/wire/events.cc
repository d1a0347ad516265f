#include "tl/wire/events.h"

#include <sys/timerfd.h>

#include <algorithm>
#include <cerrno>

namespace skua::wire {

Result<Events> Events::open() {
  Events events;
  events.set_ = PrivateDescriptor(epoll_create1(EPOLL_CLOEXEC));
  if (!events.set_) return system_failure("epoll_create1", errno);
  events.timer_ = PrivateDescriptor(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
  if (!events.timer_) return system_failure("timerfd_create", errno);
  SKUA_TRY(events.watch(events.timer_.get(), nullptr));
  return events;
}

Result<> Events::watch(int fd, void* cookie) {
  epoll_event event{EPOLLIN, {cookie}};
  if (epoll_ctl(set_.get(), EPOLL_CTL_ADD, fd, &event) != 0) return system_failure("epoll_ctl", errno);
  return {};
}

void Events::unwatch(int fd) { epoll_ctl(set_.get(), EPOLL_CTL_DEL, fd, nullptr); }

std::span<epoll_event> Events::ready(std::span<epoll_event> room) {
  return room.first(std::max(0, epoll_wait(set_.get(), room.data(), static_cast<int>(room.size()), 0)));
}

void Events::wake_within(std::chrono::microseconds delay) {
  delay = std::max(delay, std::chrono::microseconds(1));
  const Clock::time_point deadline = Clock::now() + delay;
  if (deadline_ && *deadline_ <= deadline) return;
  const itimerspec once{{}, {delay.count() / 1'000'000, delay.count() % 1'000'000 * 1000}};
  if (timerfd_settime(timer_.get(), 0, &once, nullptr) == 0) deadline_ = deadline;
}

void Events::clear_timer() {
  std::uint64_t expirations = 0;
  if (deadline_ && *deadline_ <= Clock::now() && read(timer_.get(), &expirations, sizeof expirations) > 0) {
    deadline_.reset();
  }
}

}  // namespace skua::wire
