#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <numeric>

namespace skua::md {

// How long a batch waits on the GPU before it runs: for a time slice, or behind the application's kernels.
class QueueingDelay {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::microseconds kNegligible{30};

  // For batches that have another way to go, whose cost is reported to add_detour().
  static constexpr bool kHasDetour = true;

  QueueingDelay() = default;
  explicit QueueingDelay(bool has_detour) : has_detour_(has_detour) {}

  void record(Clock::duration waited, Clock::time_point now) {
    // The usual case, on the way of each lone copy.
    quick_in_a_row_ = waited < kNegligible ? quick_in_a_row_ + 1 : 0;
    if (quick_in_a_row_ > samples_.size()) return;
    // While a new measurement is wanted, each quick batch earns another try.
    const bool tries_again = waited < kNegligible && (expected(now) == Clock::duration() || wants_probe(now));
    const bool heeds_one = has_detour_ && waited >= (is_doubtful_ ? kNegligible : kLongWait);
    samples_[next_++ % samples_.size()] = std::max(waited, Clock::duration());
    // A mean, since two ranks that take turns wait for every other batch. The few slowest are noise.
    auto sorted = samples_;
    std::ranges::sort(sorted);
    std::fill(sorted.end() - kOutliers, sorted.end(), sorted[sorted.size() - kOutliers - 1]);
    delay_ = tries_again ? Clock::duration() : std::reduce(sorted.begin(), sorted.end()) / std::ssize(sorted);
    if (delay_ < kNegligible) delay_ = {};
    detour_budget_ = kDelaysBetweenTries * delay_;
    // A long wait is too dear to repeat until it shows in the mean. If it was noise, this doubles its cost.
    is_doubtful_ = heeds_one && delay_ == Clock::duration();
    if (is_doubtful_) {
      delay_ = *std::ranges::max_element(samples_);
      detour_budget_ = std::reduce(samples_.begin(), samples_.end());
    }
    measured_at_ = now;
    detours_ = {};
  }

  // Another process has met this wait on the same GPU. Our batches miss it if they follow that one's closely.
  void adopt(Clock::duration waited, Clock::time_point now) {
    if (waited < kLongWait || waited < 2 * delay_) return;
    samples_.fill(waited);
    record(waited, now);
  }

  // Time that was spent on a slower way to avoid the delay.
  void add_detour(Clock::duration extra) { detours_ += extra; }

  // For a queue that takes probes, which no transfer waits for: the last measurement holds until the next.
  Clock::duration measured() const { return delay_; }
  // Where processes take turns, a probe's time slice holds up the others' short copies, so they are rarer.
  bool wants_probe(Clock::time_point now, bool is_time_sliced = false) const {
    if (!has_detour_ || delay_ == Clock::duration()) return false;
    if (is_doubtful_ || expected(now) == Clock::duration()) return true;
    return !is_time_sliced && (detours_ >= kDetoursBetweenProbes || now >= measured_at_ + kTimeBetweenProbes);
  }

  // For others: zero when it is old or has cost much, so that a batch is sent to take a new one.
  Clock::duration expected() const { return delay_ == Clock::duration() ? delay_ : expected(Clock::now()); }

 private:
  Clock::duration expected(Clock::time_point now) const {
    return detours_ >= detour_budget_ || now >= measured_at_ + kLongestTrust ? Clock::duration() : delay_;
  }

  static constexpr std::chrono::microseconds kLongWait{400};
  static constexpr int kOutliers = 3;
  static constexpr int kDelaysBetweenTries = 50;
  static constexpr std::chrono::seconds kLongestTrust{1};
  static constexpr std::chrono::milliseconds kDetoursBetweenProbes{8};
  static constexpr std::chrono::milliseconds kTimeBetweenProbes{20};

  bool has_detour_ = false;
  bool is_doubtful_ = false;  // the delay rests on too few batches to show in the mean
  std::array<Clock::duration, 8> samples_{};
  std::size_t next_ = 0;
  std::size_t quick_in_a_row_ = 0;
  Clock::duration delay_{};
  Clock::duration detours_{};
  Clock::duration detour_budget_{};
  Clock::time_point measured_at_;
};

}  // namespace skua::md
