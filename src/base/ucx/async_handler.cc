#include "base/ucx/async_handler.h"

#include <sys/timerfd.h>
#include <ucs/async/async_fwd.h>

#include "base/ucx/boundary.h"

namespace skua::ucx {

// A forked child shares the thread's epoll set with its parent.
AsyncHandler::~AsyncHandler() {
  if (fd_ >= 0 && !mark_.inherited()) ucs_async_remove_handler(fd_, 1);
  (void)called_.load(std::memory_order_acquire);
}

Result<> AsyncHandler::start(int fd, std::function<void()> handle) {
  handle_ = std::move(handle);
  const auto call = [](int /*fd*/, ucs_event_set_types_t /*events*/, void* self) {
    auto& handler = *static_cast<AsyncHandler*>(self);
    guarded(handler.handle_);
    handler.called_.store(true, std::memory_order_release);
  };
  const ucs_status_t status = ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD_SPINLOCK, fd,
                                                          UCS_EVENT_SET_EVREAD, call, this, nullptr);
  if (status != UCS_OK) return fail(status, "UCX cannot watch a descriptor: {}", ucs_status_string(status));
  fd_ = fd;
  return {};
}

Result<> AsyncTimer::start(std::chrono::milliseconds interval, std::function<void()> tick) {
  timer_ = FileDescriptor(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
  if (!timer_) return system_failure("timerfd_create", errno);
  const timespec period{interval.count() / 1000, interval.count() % 1000 * 1'000'000};
  const itimerspec schedule{period, period};
  if (timerfd_settime(timer_.get(), 0, &schedule, nullptr) != 0)
    return system_failure("timerfd_settime", errno);
  return handler_.start(timer_.get(), [fd = timer_.get(), tick = std::move(tick)] {
    std::uint64_t expirations = 0;
    if (read(fd, &expirations, sizeof expirations) > 0) tick();
  });
}

}  // namespace skua::ucx
