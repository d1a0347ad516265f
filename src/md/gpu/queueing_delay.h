#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>

namespace skua::md {

// How long a batch waits on the GPU before it runs: for a time slice, or behind the application's kernels.
class QueueingDelay {
 public:
  using Clock = std::chrono::steady_clock;

  void record(Clock::duration waited, Clock::time_point now) {
    samples_[next_++ % samples_.size()] = waited;
    auto sorted = samples_;
    std::ranges::sort(sorted);
    // A few slow batches are noise, and one quick batch earns another try at once.
    delay_ = waited < kNegligible ? Clock::duration() : sorted[kQuickSamplesIgnored];
    if (delay_ < kNegligible) delay_ = {};
    stale_at_ = now + kLongestTrust;
    detours_ = {};
  }

  // Time that was spent on a slower way to avoid the delay.
  void add_detour(Clock::duration extra) { detours_ += extra; }

  // Zero when the last measurement is old or has cost much, so that a batch is sent to take a new one.
  Clock::duration expected() const {
    return detours_ >= kDelaysBetweenTries * delay_ || Clock::now() >= stale_at_ ? Clock::duration() : delay_;
  }

 private:
  static constexpr std::chrono::microseconds kNegligible{30};
  static constexpr std::size_t kQuickSamplesIgnored = 4;
  static constexpr int kDelaysBetweenTries = 50;
  static constexpr std::chrono::seconds kLongestTrust{1};

  std::array<Clock::duration, 8> samples_{};
  std::size_t next_ = 0;
  Clock::duration delay_{};
  Clock::duration detours_{};
  Clock::time_point stale_at_;
};

}  // namespace skua::md
