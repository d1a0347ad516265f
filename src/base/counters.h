#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/route.h"

namespace skua {

// The order is fixed: skua_core_read_counters exposes it.
enum class Counter : std::uint8_t {
  dmabuf_bytes,
  peermem_bytes,
  staged_bytes,
  host_bytes,
  served_bytes,  // staged on behalf of a peer, which counts them by route
  registrations,
  cache_hits,
  downgrades,
  ipc_bytes,
  relay_bytes,
};
inline constexpr std::size_t kCounterCount = 10;

constexpr Counter bytes_counter(Route route) {
  using enum Counter;
  constexpr Counter by_route[] = {dmabuf_bytes, peermem_bytes, staged_bytes,
                                  host_bytes,   ipc_bytes,     relay_bytes};
  return by_route[static_cast<int>(route)];
}

// One writer's share of the process's counters, so that counting takes no locked instruction.
class Counters {
 public:
  Counters();
  Counters(const Counters&) = delete;
  Counters& operator=(const Counters&) = delete;
  ~Counters();

  void add(Counter counter, std::uint64_t amount = 1) {
    auto& value = values_[static_cast<std::size_t>(counter)];
    value.store(value.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
  }

  // A transfer counts once for each GPU route at its two ends, or as host where it has none.
  void add_transfer(Route local, Route remote, std::uint64_t bytes) {
    if (local != Route::host || remote == Route::host) add(bytes_counter(local), bytes);
    if (remote != Route::host && remote != local) add(bytes_counter(remote), bytes);
  }

  // The sums over all writers, past and present.
  static std::array<std::uint64_t, kCounterCount> totals();

  // Logs a summary when the process exits. Calls after the first do nothing.
  static void report_at_exit();

 private:
  std::array<std::atomic<std::uint64_t>, kCounterCount> values_{};
};

}  // namespace skua

// Writes the first `count` totals. skua_perftest looks this up in libskuacore.so.0 where that is loaded.
extern "C" void skua_core_read_counters(std::uint64_t* values, std::size_t count) noexcept;
