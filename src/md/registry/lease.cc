#include "md/registry/lease.h"

#include <thread>

#include "md/gpu/copy_scheduler.h"

namespace skua::md {
namespace {

// Beside a rank that spins, each yield costs a time slice.
constexpr unsigned kPollsPerYield = 128;

}  // namespace

void Leases::end(std::uint32_t generation, std::chrono::nanoseconds patience) {
  const auto keep_only = [&](std::uint64_t bits) {
    std::uint64_t word = word_.load();
    while (is_for(word, generation) && !word_.compare_exchange_weak(word, word & bits)) continue;
  };
  const auto is_leased = [&] {
    const std::uint64_t word = word_.load();
    return is_for(word, generation) && (word & (kOpen - 1)) != 0;
  };
  keep_only(~kOpen);
  if (is_leased()) {
    const auto start = std::chrono::steady_clock::now();
    // The worker whose copies hold the leases may be the caller, and so cannot be waited for.
    for (unsigned polls = 1; is_leased() && std::chrono::steady_clock::now() - start < patience; ++polls) {
      CopyScheduler::poll_all();
      if (polls % kPollsPerYield == 0) std::this_thread::yield();
    }
  }
  keep_only(0);
}

}  // namespace skua::md
