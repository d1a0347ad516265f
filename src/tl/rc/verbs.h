#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/fork.h"
#include "base/result.h"

namespace skua::rc {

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

// As system_failure(), and names the memlock limit where that may have kept `pinned_bytes` from us.
Error verbs_failure(const char* call, int error, std::size_t pinned_bytes = 0);

// For a call that returns null and sets errno.
template <class Object>
Result<> adopt(Owned<Object>& owner, Object* made, const char* call, std::size_t pinned_bytes = 0) {
  if (made == nullptr) return verbs_failure(call, errno, pinned_bytes);
  owner = Owned<Object>(made);
  return {};
}

// For a call that returns an errno, or -1 and sets it.
Result<> checked(int outcome, const char* call);

Result<> make_nonblocking(int fd);

// A completion queue that raises events on a descriptor.
class SignallingQueue {
 public:
  Result<> open(ibv_context* context, int entries);
  ibv_cq* get() const { return cq_.get(); }
  int fd() const { return channel_->fd; }

  // Clears the descriptor, and asks for an event at the next completion.
  Result<> rearm();

 private:
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> cq_;
};

// Zeroed pages of our own, registered with a NIC.
class PinnedMemory {
 public:
  static Result<PinnedMemory> make(ibv_pd* pd, std::size_t size, unsigned access);

  PinnedMemory() = default;
  PinnedMemory(PinnedMemory&&) = default;

  // Only into an empty one.
  PinnedMemory& operator=(PinnedMemory&&) = default;

  std::byte* data() const { return pages_.get(); }
  std::size_t size() const { return pages_.get_deleter().size; }
  std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(data()); }
  std::uint32_t local_key() const { return region_->lkey; }
  std::uint32_t remote_key() const { return region_->rkey; }

 private:
  struct Unmap {
    void operator()(std::byte* pages) const;
    std::size_t size;
  };

  std::unique_ptr<std::byte, Unmap> pages_;
  Owned<ibv_mr> region_;
};

}  // namespace skua::rc
