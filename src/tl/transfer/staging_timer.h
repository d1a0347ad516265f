#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <unordered_map>

#include "tl/transfer/choose_path.h"

namespace skua::transfer {

// What staging has lately cost, which depends on who shares the PCIe link. It times only this side's copies:
// a peer that is late would be so on any path.
class StagingTimer {
 public:
  using Clock = std::chrono::steady_clock;

  // For transfers of about one length, in bursts of about one depth.
  class Record {
   public:
    // In nanoseconds a byte, or 0 if that is to be found out.
    double cost(const Load& load, Clock::time_point now);

   private:
    friend class StagingTimer;

    Clock::duration time_{};  // of the sample under way
    std::size_t bytes_ = 0;
    std::array<double, 2> costs_{};  // the last two samples
    Clock::time_point trusted_until_;
  };

  Record& record_for(std::size_t length, const Load& load);

  void start_copy(Clock::time_point now) {
    if (copies_++ == 0) charged_until_ = now;
  }
  void end_copy(Record& record, std::size_t length, Clock::time_point now);

 private:
  std::unordered_map<unsigned, Record> records_;
  std::size_t copies_ = 0;
  Clock::time_point charged_until_;
};

}  // namespace skua::transfer
