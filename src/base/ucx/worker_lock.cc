#include "base/ucx/worker_lock.h"

#include <thread>

namespace skua::ucx {

std::optional<WorkerLock::State> WorkerLock::take_or_ask() {
  for (;;) {
    const State found = word_.load(std::memory_order_relaxed);
    if (found == this_thread()) return found;
    // A forked child does not have the thread that held the lock.
    if (found > kMarked && !process_.inherited()) return asked_ = true, std::nullopt;
    if (try_take(found)) return found == kFree ? kFree : kMarked;
  }
}

WorkerLock::State WorkerLock::wait() {
  for (;; std::this_thread::yield()) {
    if (const auto found = take_or_ask()) return *found;
  }
}

}  // namespace skua::ucx
