#include "tl/transfer/choose_path.h"

namespace skua::transfer {
namespace {

// Measured on an H200 with PCIe 5, in nanoseconds. Staging and relay make two copies each.
constexpr double kOneCopy = 12'000;
constexpr double kStagingPerTransfer = 2000;
constexpr double kStagingBytesPerNanosecond = 25;

// Copy engines neither wait for a time slice nor queue behind kernels.
bool staging_beats(Path path, const Load& load) {
  const double staging = 2 * kOneCopy + kStagingPerTransfer * static_cast<double>(load.transfers) +
                         static_cast<double>(load.bytes) / kStagingBytesPerNanosecond;
  return staging < (path == Path::relay ? 2 : 1) * (kOneCopy + static_cast<double>(load.extra_delay.count()));
}

}  // namespace

std::chrono::nanoseconds cost_of_staging(std::size_t length, const Load& load) {
  return std::chrono::nanoseconds(
      static_cast<long>(kOneCopy / static_cast<double>(load.transfers) + kStagingPerTransfer +
                        static_cast<double>(length) / kStagingBytesPerNanosecond));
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
