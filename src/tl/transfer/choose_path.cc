#include "tl/transfer/choose_path.h"

#include <algorithm>
#include <cmath>

namespace skua::transfer {
namespace {

// Measured on an H100 and an H200 with PCIe 5, in nanoseconds. Staging and relay make two copies each.
constexpr double kOneCopy = 12'000;
constexpr double kStagingAlone = 18'000;
constexpr double kStagingPerTransfer = 500;
constexpr double kStagingPerByte = 0.03;
constexpr double kChangeOfContext = 140'000;

// This side's copies are most of a staged burst. The rest is the other side's first or last.
constexpr double kPipelineFactor = 1.25;

// With eight ranks on one link. Short copies that take longer have met a stall, which staging learns to
// avoid.
constexpr double kMostStagingPerByte = 0.4;

// A relay's copies go in batches of this size. Each waits, and so does the other side's copy of the last.
constexpr double kRelayBatchBytes = 16 << 20;

// A process that stages much keeps its time slice, and so lengthens the others' wait.
constexpr double kMostSlicedDelay = 1'100'000;

// Copy engines neither wait for a time slice nor queue behind kernels.
double staged_time(const Load& load) {
  const double together = 2 * kOneCopy + kStagingPerTransfer * static_cast<double>(load.transfers);
  const double per_byte =
      std::clamp(kPipelineFactor * load.staging_cost, kStagingPerByte, kMostStagingPerByte);
  return (load.transfers == 1 ? kStagingAlone : together) + per_byte * static_cast<double>(load.bytes);
}

double time_within_gpus(Path path, const Load& load) {
  const auto delay = static_cast<double>(load.extra_delay.count());
  if (path == Path::ipc) return kOneCopy + (load.is_time_sliced ? std::min(delay, kMostSlicedDelay) : delay);
  const double own = std::max(delay, load.is_time_sliced ? kChangeOfContext : 0);
  const double longer = std::max(own, static_cast<double>(load.peer_delay.count()));
  const double batches = std::ceil(static_cast<double>(load.bytes) / kRelayBatchBytes);
  double waits = batches * longer + own;
  // A burst's transfers reach the other side apart, and so wait more often than their bytes require.
  if (load.transfers > 1) waits += load.is_time_sliced ? longer : waits / 2;
  return (batches + 1) * kOneCopy + waits;
}

}  // namespace

bool depends_on_staging_cost(const Load& load) {
  Load slowest = load;
  slowest.staging_cost = kMostStagingPerByte;
  return (load.extra_delay.count() != 0 || load.peer_delay.count() != 0 || load.is_time_sliced) &&
         staged_time(slowest) >= time_within_gpus(Path::ipc, load);
}

std::chrono::nanoseconds cost_of_staging(const Load& load) {
  const double extra = (staged_time(load) - kOneCopy) / static_cast<double>(load.transfers);
  return std::chrono::nanoseconds(static_cast<long>(extra));
}

std::optional<Path> choose_path(const Settings& settings, Paths possible, const Load& load) {
  for (const Route route : settings.routes) {
    if (route != Route::ipc && route != Route::relay && route != Route::staged) continue;
    const Path path = route == Route::ipc ? Path::ipc : route == Route::relay ? Path::relay : Path::staged;
    if (!possible.has(path)) continue;
    const bool stages = path != Path::staged && possible.has(Path::staged) &&
                        staged_time(load) < time_within_gpus(path, load) && settings.allows(Route::staged);
    return stages ? Path::staged : path;
  }
  return std::nullopt;
}

}  // namespace skua::transfer
