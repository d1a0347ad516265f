#pragma once

#include <array>
#include <chrono>
#include <cstddef>

#include "tl/transfer/choose_path.h"

namespace skua::transfer {

// Follows an initiator's transfers, to tell choose_path() what the next one will meet.
class LoadMeter {
 public:
  using Clock = std::chrono::steady_clock;

  void admit(std::size_t length) {
    current_.bytes += length;
    if (++current_.transfers > peaks_.front().transfers) peaks_.front() = current_;
  }
  void complete(std::size_t length) {
    current_.bytes -= length;
    if (--current_.transfers == 0) peaks_ = {Load{}, peaks_.front()};
  }
  bool is_idle() const { return current_.transfers == 0; }

  // The first and last transfers of a burst go the way of the others: two paths are slower than either.
  Load load_for(std::size_t length) const;

  // Of transfers that are staged though they could go within the GPU. Ranks on one GPU share its link.
  void start_detour(Clock::time_point now);
  void end_detour(std::size_t length, Clock::time_point now);
  double staging_rate(Clock::time_point now) const;

 private:
  Load current_;
  std::array<Load, 2> peaks_{};  // of this burst and of the last

  std::size_t detours_ = 0;  // unfinished
  Load staged_;
  Clock::time_point staged_since_;
  std::array<double, 2> rates_{kUsualStagingRate, kUsualStagingRate};
  Clock::time_point rate_measured_at_;
};

}  // namespace skua::transfer
