#include "base/verbs/handles.h"

#include <fcntl.h>

#include "base/log.h"

namespace skua::verbs {

void Release::report(int outcome) {
  if (const Result<> released = checked(outcome, "releasing a verbs object"); !released) {
    log::report(released.error(), log::Level::warn);
  }
}

Error failure(const char* call, int error) {
  Error failed = system_failure(call, error != 0 ? error : EIO);
  if (failed.status == UCS_ERR_NO_RESOURCE) failed.status = UCS_ERR_NO_MEMORY;
  return failed;
}

Result<> checked(int outcome, const char* call) {
  if (outcome == 0) return {};
  return failure(call, outcome > 0 ? outcome : errno);
}

Result<> make_nonblocking(int fd) {
  return checked(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK), "fcntl");
}

Result<> SignallingQueue::open(ibv_context* context, int entries, void* cookie) {
  SKUA_TRY(adopt(channel_, ibv_create_comp_channel(context), "ibv_create_comp_channel"));
  SKUA_TRY(make_nonblocking(fd()));
  return adopt(cq_, ibv_create_cq(context, entries, cookie, channel_.get(), 0), "ibv_create_cq");
}

Result<> SignallingQueue::rearm() {
  ibv_cq* cq = nullptr;
  void* unused = nullptr;
  while (ibv_get_cq_event(channel_.get(), &cq, &unused) == 0) ibv_ack_cq_events(cq, 1);
  return checked(ibv_req_notify_cq(get(), 0), "ibv_req_notify_cq");
}

}  // namespace skua::verbs
