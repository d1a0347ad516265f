#include "perftest/meter.h"

#include <algorithm>

namespace skua::perftest {
namespace {

constexpr std::uint64_t kMaxSamples = 1 << 16;
constexpr std::chrono::seconds kReportInterval{1};

}  // namespace

// The step is odd, so that it does not beat with a window or a batch.
Meter::Meter(std::uint64_t iterations, Progress progress)
    : progress_(std::move(progress)), sample_every_(iterations / kMaxSamples | 1) {
  samples_.reserve(iterations / sample_every_ + 1);
}

void Meter::start() {
  start_ = last_ = Clock::now();
  next_report_ = start_ + 2 * kReportInterval;
}

void Meter::count(std::uint64_t iterations) {
  const Clock::time_point now = Clock::now();
  done_ += iterations;
  if (done_ > next_sample_) {
    samples_.push_back(Seconds(now - last_).count() / iterations);
    next_sample_ = done_ + sample_every_ - 1;
  }
  last_ = now;
  if (now >= next_report_ && progress_) {
    progress_(done_, Seconds(now - start_).count());
    next_report_ = now + kReportInterval;
  }
}

Outcome Meter::stop() {
  Outcome outcome{.iterations = done_, .seconds = Seconds(Clock::now() - start_).count()};
  if (!samples_.empty()) {
    const auto middle = samples_.begin() + samples_.size() / 2;
    std::nth_element(samples_.begin(), middle, samples_.end());
    outcome.median_seconds = *middle;
  }
  return outcome;
}

}  // namespace skua::perftest
