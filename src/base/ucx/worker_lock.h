#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "base/fork.h"

namespace skua::ucx {

// Keeps a worker's calls and its responder thread apart, and tells that thread whether the worker still
// progresses: the thread marks the free lock, and only a progress call removes the mark. A callback under
// the lock may take it again.
class WorkerLock {
 public:
  // What the lock is left as. Any other value names the thread that holds it.
  using State = std::uintptr_t;
  static constexpr State kFree = 0;
  static constexpr State kMarked = 1;

  // For the worker's calls. It leaves the lock as it found it.
  class Guard {
   public:
    explicit Guard(WorkerLock& lock) : lock_(lock), found_(lock.try_take(kFree) ? kFree : lock.wait()) {}
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard() { lock_.leave(found_); }

    bool is_outermost() const { return found_ <= kMarked; }
    void mark() { found_ = kMarked; }

   private:
    WorkerLock& lock_;
    State found_;
  };

  bool try_take(State from) {
    return word_.compare_exchange_strong(from, this_thread(), std::memory_order_acquire);
  }
  bool is_free() const { return word_.load(std::memory_order_relaxed) == kFree; }
  void leave(State state) { word_.store(state, std::memory_order_release); }

  // Gives what it found. If another thread holds the lock, asks that one to step back instead.
  std::optional<State> take_or_ask();

  // For the responder thread.
  void mark() {
    State free = kFree;
    word_.compare_exchange_strong(free, kMarked);
  }
  bool was_asked_for() { return asked_.load(std::memory_order_relaxed) && asked_.exchange(false); }

 private:
  static State this_thread() { return reinterpret_cast<State>(__builtin_thread_pointer()); }
  State wait();

  std::atomic<State> word_ = kMarked;
  std::atomic<bool> asked_ = false;
  ProcessMark process_;
};

}  // namespace skua::ucx
