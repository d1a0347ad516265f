#include "tl/transfer/staging_timer.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace skua::transfer {
namespace {

constexpr std::size_t kDeepBurst = 16;
constexpr int kBurstsBetweenTries = 100;  // so that trying a slow path again costs 1%
constexpr std::chrono::milliseconds kTooLongToRepeat{8};

}  // namespace

double StagingTimer::Record::cost(const Load& load, Clock::time_point now) {
  // A sample is a whole burst, since one batch ends many copies at once.
  if (bytes_ >= load.bytes) {
    const std::chrono::nanoseconds time = std::exchange(time_, {});
    const double cost = static_cast<double>(time.count()) / static_cast<double>(std::exchange(bytes_, 0));
    costs_ = {cost, costs_[0] == 0 && time > kTooLongToRepeat ? cost : costs_[0]};
    trusted_until_ = now + kBurstsBetweenTries * time;
  }
  // One slow sample may be noise.
  return now < trusted_until_ ? std::ranges::min(costs_) : 0;
}

StagingTimer::Record& StagingTimer::record_for(std::size_t length, const Load& load) {
  return records_[3 * std::bit_width(length) + unsigned{load.transfers > 1} +
                  unsigned{load.transfers >= kDeepBurst}];
}

void StagingTimer::end_copy(Record& record, std::size_t length, Clock::time_point now) {
  --copies_;
  record.bytes_ += length;
  record.time_ += now - std::exchange(charged_until_, now);
}

}  // namespace skua::transfer
