#include "md/registry/lease.h"

#include <thread>

#include "md/gpu/copy_scheduler.h"

namespace skua::md {

void Leases::end(std::chrono::nanoseconds patience) {
  close();
  const auto is_leased = [&] { return (word_.load() & (kOpen - 1)) != 0; };
  if (is_leased()) {
    const auto start = std::chrono::steady_clock::now();
    // The worker whose copies hold the leases may be the caller, and so cannot be waited for.
    while (CopyScheduler::poll_all(), is_leased() && std::chrono::steady_clock::now() - start < patience) {
      std::this_thread::yield();
    }
  }
  word_.store(0);
}

}  // namespace skua::md
