#include "tl/transfer/choose_path.h"

#include <algorithm>
#include <cmath>

namespace skua::transfer {
namespace {

// Measured on an H100 and an H200 with PCIe 5, in nanoseconds. Staging and relay make two copies each.
constexpr double kOneCopy = 12'000;
constexpr double kStagingPerTransfer = 2000;
constexpr double kStagingAlone = 18'000;
constexpr double kChangeOfContext = 140'000;

// A relay's copies go in batches of this size. Each waits, and so does the other side's copy of the last.
constexpr double kRelayBatchBytes = 16 << 20;

// Where ipc waits, so does stock UCX. Staging can only lose to it, so it must promise to be far quicker.
constexpr double kMarginOverIpc = 2;

// A process that stages much keeps its time slice, and so lengthens the others' wait.
constexpr double kMostSlicedDelay = 700'000;

// Copy engines neither wait for a time slice nor queue behind kernels.
bool staging_beats(Path path, const Load& load) {
  const auto bytes = static_cast<double>(load.bytes);
  const auto delay = static_cast<double>(load.extra_delay.count());
  const auto overhead = static_cast<double>(staging_overhead(load.transfers).count());
  if (path == Path::ipc) {
    return overhead + kMarginOverIpc * bytes / load.staging_rate <
           kOneCopy + (load.is_time_sliced ? std::min(delay, kMostSlicedDelay) : delay);
  }
  const double batch = kOneCopy + std::max(delay, load.is_time_sliced ? kChangeOfContext : 0);
  return overhead + bytes / load.staging_rate < (1 + std::ceil(bytes / kRelayBatchBytes)) * batch;
}

}  // namespace

std::chrono::nanoseconds staging_overhead(std::size_t transfers) {
  const double together = 2 * kOneCopy + kStagingPerTransfer * static_cast<double>(transfers);
  return std::chrono::nanoseconds(static_cast<long>(transfers == 1 ? kStagingAlone : together));
}

std::chrono::nanoseconds cost_of_staging(std::size_t length, const Load& load) {
  return std::chrono::nanoseconds(static_cast<long>(kOneCopy / static_cast<double>(load.transfers) +
                                                    kStagingPerTransfer +
                                                    static_cast<double>(length) / load.staging_rate));
}

std::optional<Path> choose_path(const Settings& settings, Paths possible, const Load& load) {
  for (const Route route : settings.routes) {
    if (route != Route::ipc && route != Route::relay && route != Route::staged) continue;
    const Path path = route == Route::ipc ? Path::ipc : route == Route::relay ? Path::relay : Path::staged;
    if (!possible.has(path)) continue;
    const bool stages =
        staging_beats(path, load) && possible.has(Path::staged) && settings.allows(Route::staged);
    return stages ? Path::staged : path;
  }
  return std::nullopt;
}

}  // namespace skua::transfer
