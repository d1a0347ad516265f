#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstddef>
#include <memory>

#include "base/fork.h"
#include "base/result.h"

namespace skua::verbs {

// A forked child shares its parent's verbs context, and would destroy the parent's objects.
class Release {
 public:
  void operator()(ibv_context* context) const { release(ibv_close_device, context); }
  void operator()(ibv_pd* pd) const { release(ibv_dealloc_pd, pd); }
  void operator()(ibv_mr* mr) const { release(ibv_dereg_mr, mr); }
  void operator()(ibv_comp_channel* channel) const { release(ibv_destroy_comp_channel, channel); }
  void operator()(ibv_cq* cq) const { release(ibv_destroy_cq, cq); }
  void operator()(ibv_srq* srq) const { release(ibv_destroy_srq, srq); }
  void operator()(ibv_qp* qp) const { release(ibv_destroy_qp, qp); }
  void operator()(ibv_ah* ah) const { release(ibv_destroy_ah, ah); }

 private:
  template <class Object>
  void release(int (*destroy)(Object*), Object* object) const {
    if (!mark_.inherited()) report(destroy(object));
  }
  static void report(int outcome);

  ProcessMark mark_;
};

template <class Object>
using Owned = std::unique_ptr<Object, Release>;

// As system_failure(), but never UCS_ERR_NO_RESOURCE, which to UCP means "try again".
Error failure(const char* call, int error);

// For a call that returns null and sets errno.
template <class Object>
Result<> adopt(Owned<Object>& owner, Object* made, const char* call) {
  if (made == nullptr) return failure(call, errno);
  owner = Owned<Object>(made);
  return {};
}

// For a call that returns an errno, or -1 and sets it.
Result<> checked(int outcome, const char* call);

Result<> make_nonblocking(int fd);

// A completion queue that raises events on a descriptor.
class SignallingQueue {
 public:
  // `cookie` comes back with the queue's asynchronous events.
  Result<> open(ibv_context* context, int entries, void* cookie = nullptr);
  ibv_cq* get() const { return cq_.get(); }
  int fd() const { return channel_->fd; }

  // Clears the descriptor, and asks for an event at the next completion.
  Result<> rearm();

 private:
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> cq_;
};

}  // namespace skua::verbs
