#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <utility>

#include "base/fork.h"
#include "md/gpu/runtime.h"

namespace skua::md {

// The process's pinned ranges of one vendor. Drivers pin a range once for all GPUs, and the first to unpin it
// would do so for all. This counts the users.
class SharedPins {
 public:
  using Pin = Result<std::unique_ptr<PinnedRange>>;

  // Calls `make` unless the same range is pinned already. Where a pin can end by itself, `holds` tells.
  Pin share(void* host, std::size_t length, const std::function<Pin()>& make,
            const std::function<bool()>& holds = nullptr);

 private:
  class Share;

  struct Entry {
    std::unique_ptr<PinnedRange> range;  // null while it is being unpinned
    std::size_t users = 0;
  };
  using Table = std::map<std::pair<void*, std::size_t>, Entry>;

  ProcessMark process_;
  std::mutex mutex_;
  Table table_;
};

}  // namespace skua::md
