#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <vector>

#include "perftest/plan.h"

namespace skua::perftest {

// Times the iterations of one round, in fixed memory.
class Meter {
 public:
  // Called about once a second.
  using Progress = std::function<void(std::uint64_t done, double seconds)>;

  explicit Meter(std::uint64_t iterations, Progress progress = {});

  void start();
  void count(std::uint64_t iterations = 1);
  Outcome stop();

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  Progress progress_;
  std::uint64_t sample_every_;
  std::uint64_t next_sample_ = 0;
  std::uint64_t done_ = 0;
  std::vector<double> samples_;
  Clock::time_point start_, last_, next_report_;
};

}  // namespace skua::perftest
