#pragma once

#include <algorithm>
#include <chrono>

namespace skua::md::cuda {

// Tells from the time that small copies take whether they wait for the compute engine: plain ones do while
// another process holds it, and stream writes while kernels are queued. Otherwise they are the quickest way.
class StallWatch {
 public:
  static constexpr auto kStall = std::chrono::microseconds(80);  // a copy takes 8, a change of context 150

  // Asked once for each batch that could go either way.
  bool wants_detour() {
    if (detours_left_ == 0) return false;
    --detours_left_;
    return true;
  }

  void copy_took(std::chrono::nanoseconds time) {
    if (time < kStall) {
      if (++quick_in_a_row_ == kMostDetours) detours_ = kFewestDetours;
      return;
    }
    quick_in_a_row_ = 0;
    detours_left_ = detours_;
    detours_ = std::min(detours_ * 8, kMostDetours);
  }

 private:
  static constexpr unsigned kFewestDetours = 16;
  static constexpr unsigned kMostDetours = 8192;

  unsigned detours_ = kFewestDetours;  // after the next stall
  unsigned detours_left_ = 0;
  unsigned quick_in_a_row_ = 0;
};

}  // namespace skua::md::cuda
