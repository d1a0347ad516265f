#pragma once

#include <bitset>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/settings.h"

namespace skua::transfer {

// The ways in which the engine moves a range. Across a network, a staged transfer uses RDMA at each end that
// a NIC reaches.
enum class Path : std::uint8_t { staged, relay, ipc };

class Paths {
 public:
  bool has(Path path) const { return bits_[static_cast<std::size_t>(path)]; }
  void set(Path path, bool value = true) { bits_[static_cast<std::size_t>(path)] = value; }
  Paths without(Paths others) const { return others.bits_ = bits_ & ~others.bits_, others; }

 private:
  std::bitset<3> bits_;
};

constexpr double kUsualStagingRate = 25;  // bytes a nanosecond, on PCIe 5

// The work that would share a batch, and what the GPU is doing.
struct Load {
  std::size_t bytes = 0;
  std::size_t transfers = 0;
  std::chrono::nanoseconds extra_delay{};  // of a copy within the GPU, beyond that of staging
  bool is_time_sliced = false;             // between the two ends
  double staging_rate = kUsualStagingRate;
};

// What staging so many transfers together takes beyond the time of their bytes.
std::chrono::nanoseconds staging_overhead(std::size_t transfers);

// What staging one of the transfers of `load` takes beyond a copy within a free GPU.
std::chrono::nanoseconds cost_of_staging(std::size_t length, const Load& load);

// The fastest of the `possible` paths that the settings allow.
std::optional<Path> choose_path(const Settings& settings, Paths possible, const Load& load);

}  // namespace skua::transfer
