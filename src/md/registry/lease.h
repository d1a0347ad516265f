#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace skua::md {

// Counts the copies that are running on one registration or allocation. It may lie in shared memory and be
// reused, so each use of it has a generation, which is not 0.
class Leases {
 public:
  void open(std::uint32_t generation) { word_.store(high(generation) | kOpen); }
  bool is_for(std::uint32_t generation) const { return is_for(word_.load(), generation); }
  bool is_open(std::uint32_t generation) const { return is_open(word_.load(), generation); }

  bool acquire(std::uint32_t generation) {
    std::uint64_t word = word_.load();
    while (is_open(word, generation)) {
      if (word_.compare_exchange_weak(word, word + 1)) return true;
    }
    return false;
  }

  // False if the owner has stopped waiting for the lease.
  bool release(std::uint32_t generation) {
    std::uint64_t word = word_.load();
    while (is_for(word, generation)) {
      if (word_.compare_exchange_weak(word, word - 1)) return true;
    }
    return false;
  }

  // No further lease is given.
  void close() { word_.fetch_and(~kOpen); }

  // Closes, waits for the leases that are out for no longer than `patience`, and ends the generation. Several
  // threads may, and a later generation is left alone.
  void end(std::uint32_t generation, std::chrono::nanoseconds patience = std::chrono::nanoseconds::max());

 private:
  static constexpr std::uint64_t kOpen = std::uint64_t{1} << 31;
  static constexpr std::uint64_t kGeneration = ~std::uint64_t{UINT32_MAX};

  static std::uint64_t high(std::uint32_t generation) { return std::uint64_t{generation} << 32; }
  static bool is_for(std::uint64_t word, std::uint32_t generation) {
    return (word & kGeneration) == high(generation);
  }
  static bool is_open(std::uint64_t word, std::uint32_t generation) {
    return (word & (kGeneration | kOpen)) == (high(generation) | kOpen);
  }

  std::atomic<std::uint64_t> word_;
};

}  // namespace skua::md
