#include "tl/transfer/load_meter.h"

#include <algorithm>
#include <utility>

namespace skua::transfer {
namespace {

constexpr std::size_t kShortestSample = std::size_t{512} << 10;
constexpr std::size_t kLongestSample = std::size_t{64} << 20;  // a stream may never pause
constexpr std::chrono::seconds kLongestTrust{10};

}  // namespace

Load LoadMeter::load_for(std::size_t length) const {
  Load load = current_;
  for (const Load& peak : peaks_) {
    if (peak.transfers > load.transfers && peak.bytes == peak.transfers * length) load = peak;
  }
  return load;
}

void LoadMeter::start_detour(Clock::time_point now) {
  if (detours_++ == 0) staged_since_ = now;
}

void LoadMeter::end_detour(std::size_t length, Clock::time_point now) {
  staged_.bytes += length;
  ++staged_.transfers;
  if (--detours_ != 0 && staged_.bytes < kLongestSample) return;
  const Load sample = std::exchange(staged_, {});
  const std::chrono::duration<double, std::nano> took =
      now - std::exchange(staged_since_, now) - staging_overhead(sample.transfers);
  if (sample.bytes < kShortestSample) return;
  const double rate = static_cast<double>(sample.bytes) / std::max(took.count(), 1.0);
  rates_ = {std::min(rate, kUsualStagingRate), rates_.front()};
  rate_measured_at_ = now;
}

// One slow sample may be a pool's set-up, or a peer that was held up.
double LoadMeter::staging_rate(Clock::time_point now) const {
  return now < rate_measured_at_ + kLongestTrust ? std::ranges::max(rates_) : kUsualStagingRate;
}

}  // namespace skua::transfer
