#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "md/cuda/driver.h"

namespace skua::md::cuda {

// Finds a context for work that has none of its own. A new one is the last resort: it costs hundreds of
// megabytes of GPU memory. GPUs go by their index.
class Contexts {
 public:
  Contexts(const Driver& driver, std::span<const CUdevice> gpus);
  Contexts(const Contexts&) = delete;
  Contexts& operator=(const Contexts&) = delete;
  ~Contexts();

  // For VMM and pool memory. It does not depend on the calling thread if the primary context is active.
  Result<Context> for_memory_on(int device);

  // A `device` below 0 is the calling thread's, or else the first that the process uses.
  Result<Context> for_allocating_on(int device);

 private:
  struct Gpu {
    CUdevice handle = 0;
    std::atomic<CUcontext> primary;  // once retained
  };

  std::optional<int> current_device() const;
  bool primary_is_active(int device) const;
  Result<Context> current() const;

  const Driver& driver_;
  std::vector<Gpu> gpus_;
};

}  // namespace skua::md::cuda
