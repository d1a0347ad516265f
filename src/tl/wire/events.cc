#include "tl/wire/events.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace skua::wire {

Result<> Events::Set::open() {
  fd = PrivateDescriptor(epoll_create1(EPOLL_CLOEXEC));
  if (!fd) return system_failure("epoll_create1", errno);
  ucs_sys_event_set_t* made = nullptr;
  const ucs_status_t status = ucs_event_set_create_from_fd(&made, fd.get());
  if (status != UCS_OK) return fail(status, "cannot make an event set");
  set.reset(made);
  return {};
}

Result<> Events::Set::add(int watched, void* cookie) const {
  const ucs_status_t status = ucs_event_set_add(set.get(), watched, UCS_EVENT_SET_EVREAD, cookie);
  if (status != UCS_OK) return fail(status, "cannot watch a descriptor");
  return {};
}

Result<Events> Events::open() {
  Events events;
  SKUA_TRY(events.for_worker_.open());
  SKUA_TRY(events.for_responder_.open());
  events.timer_ = PrivateDescriptor(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
  if (!events.timer_) return system_failure("timerfd_create", errno);
  events.signal_ = PrivateDescriptor(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  if (!events.signal_) return system_failure("eventfd", errno);
  SKUA_TRY(events.watch(events.timer_.get(), nullptr));
  SKUA_TRY(events.for_worker_.add(events.signal_.get(), nullptr));
  return events;
}

Result<> Events::watch(int fd, void* cookie) {
  SKUA_TRY(for_worker_.add(fd, cookie));
  Result<> added = for_responder_.add(fd, cookie);
  if (!added) ucs_event_set_del(for_worker_.set.get(), fd);
  return added;
}

void Events::unwatch(int fd) {
  if (process_.inherited()) return;
  for (const Set* each : {&for_worker_, &for_responder_}) ucs_event_set_del(each->set.get(), fd);
}

unsigned Events::visit_ready(const std::function<void(void*)>& visit) {
  std::array<void*, 16> cookies{};
  void** next = cookies.data();
  unsigned count = process_.inherited() ? 0 : cookies.size();
  const auto collect = [](void* cookie, ucs_event_set_types_t /*events*/, void* place) {
    *(*static_cast<void***>(place))++ = cookie;
  };
  if (count != 0) ucs_event_set_wait(for_responder_.set.get(), &count, 0, collect, static_cast<void*>(&next));
  std::for_each(cookies.data(), next, visit);
  return next - cookies.data();
}

void Events::signal_worker(bool on) {
  if (std::exchange(signalled_, on) == on) return;
  eventfd_t count = 1;
  on ? eventfd_write(signal_.get(), count) : eventfd_read(signal_.get(), &count);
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
