#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace skua::shm {

// Tells a worker which of its connections have news, so that it polls one word however many there are.
class Doorbell {
 public:
  static constexpr std::size_t kBells = 4096;
  static constexpr std::size_t kSharedBytes = 65536;  // whole pages

  // Returns whether the worker sleeps, and the caller is the one to wake it.
  bool ring(std::size_t bell) {
    bells_[bell / 64 % 64].fetch_or(std::uint64_t{1} << (bell % 64));
    groups_.fetch_or(std::uint64_t{1} << (bell / 64 % 64));
    return asleep_.load() != 0 && asleep_.exchange(0) != 0;
  }

  bool has_rung() const { return groups_.load(std::memory_order_relaxed) != 0; }

  template <class Visit>
  void answer(Visit visit) {
    for (std::uint64_t groups = groups_.exchange(0); groups != 0; groups &= groups - 1) {
      const std::size_t group = std::countr_zero(groups);
      for (std::uint64_t bells = bells_[group].exchange(0); bells != 0; bells &= bells - 1) {
        visit(group * 64 + std::countr_zero(bells));
      }
    }
  }

  // False if it has rung already.
  bool fall_asleep() {
    asleep_.store(1);
    return groups_.load() == 0;
  }

 private:
  std::atomic<std::uint64_t> groups_;
  std::atomic<std::uint32_t> asleep_;
  alignas(128) std::array<std::atomic<std::uint64_t>, 64> bells_;
};

}  // namespace skua::shm
