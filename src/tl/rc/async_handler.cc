#include "tl/rc/async_handler.h"

#include <ucs/async/async_fwd.h>

#include "base/ucx/boundary.h"

namespace skua::rc {

// A forked child shares the thread's epoll set with its parent.
AsyncHandler::~AsyncHandler() {
  if (fd_ >= 0 && !mark_.inherited()) ucs_async_remove_handler(fd_, 1);
  (void)called_.load(std::memory_order_acquire);
}

Result<> AsyncHandler::start(int fd, std::function<void()> handle) {
  handle_ = std::move(handle);
  const auto call = [](int /*fd*/, ucs_event_set_types_t /*events*/, void* self) {
    auto& handler = *static_cast<AsyncHandler*>(self);
    ucx::guarded(handler.handle_);
    handler.called_.store(true, std::memory_order_release);
  };
  const ucs_status_t status = ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD_SPINLOCK, fd,
                                                          UCS_EVENT_SET_EVREAD, call, this, nullptr);
  if (status != UCS_OK) return fail(status, "UCX cannot watch a descriptor: {}", ucs_status_string(status));
  fd_ = fd;
  return {};
}

}  // namespace skua::rc
