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

// The work that would share a batch, and what the GPU is doing.
struct Load {
  std::size_t bytes = 0;
  std::size_t transfers = 0;
  std::chrono::nanoseconds extra_delay{};  // of a copy within the GPU, beyond that of staging
  bool is_time_sliced = false;             // between the two ends
  double staging_cost = 0;  // of this side's copies, in nanoseconds a byte, where that has been measured
  std::chrono::nanoseconds peer_delay{};  // of the peer's half of a relay
};

// Whether the cost of staging can decide the path. If not, it need not be measured.
bool depends_on_staging_cost(const Load& load);

// What staging one of the transfers of `load` takes beyond a copy within a free GPU.
std::chrono::nanoseconds cost_of_staging(const Load& load);

// The fastest of the `possible` paths that the settings allow.
std::optional<Path> choose_path(const Settings& settings, Paths possible, const Load& load);

}  // namespace skua::transfer
