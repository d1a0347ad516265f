#include "tl/rc/connection_events.h"

#include <sys/eventfd.h>

#include <cerrno>

namespace skua::rc {

Result<> ConnectionEvents::open() {
  signal_ = PrivateDescriptor(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  return signal_ ? Result<>() : system_failure("eventfd", errno);
}

void ConnectionEvents::post(ConnectionEvent event) {
  const std::lock_guard lock(mutex_);
  events_.push_back(std::move(event));
  if (waiting_.exchange(true)) return;
  alert_ = true;
  eventfd_write(fd(), 1);
}

std::vector<ConnectionEvent> ConnectionEvents::take() {
  const std::lock_guard lock(mutex_);
  eventfd_t count = 0;
  if (waiting_.exchange(false)) eventfd_read(fd(), &count);
  return std::exchange(events_, {});
}

}  // namespace skua::rc
