#pragma once

#include <cstdint>

namespace skua::ucx {

enum class FlushCaller : std::uint8_t {
  application,  // its own call of a flush, which returns the answer to it
  progress,     // UCP's work on a flush that began earlier
  fence,        // ucp_worker_fence, which flushes the worker
};

// UCT's flushes look the same whoever asks, but UCP treats their errors differently. So this reads the
// stack, which takes microseconds.
FlushCaller flush_caller();

}  // namespace skua::ucx
