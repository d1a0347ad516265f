#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <span>

namespace skua::md::cuda {

// Sees a short copy to the host land, sooner than the flag behind it does. A copy writes each byte once, so
// when none holds the mark any longer all have arrived, in whatever order. Data that holds the mark itself
// is never seen, and waits for the flag.
class ArrivalWatch {
 public:
  static constexpr std::byte kMark{0xd7};

  // Before the copy starts.
  void watch(std::span<std::byte> destination) {
    std::ranges::fill(destination, kMark);
    missing_ = destination;
  }

  void stop() { missing_ = {}; }

  // True once for each copy, at most.
  bool has_arrived() {
    if (missing_.empty()) return false;
    while (!missing_.empty() && std::atomic_ref(missing_.front()).load(std::memory_order_acquire) != kMark) {
      missing_ = missing_.subspan(1);
    }
    return missing_.empty();
  }

 private:
  std::span<std::byte> missing_;
};

}  // namespace skua::md::cuda
