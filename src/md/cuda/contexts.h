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

  // For VMM and pool memory at `address`, which lies on `device`, or on the host if that is below 0. It is a
  // context that the process has already, and does not depend on the calling thread if the GPU's primary one
  // is active. The handle is null if there is none.
  Result<Context> for_memory_at(std::uintptr_t address, int device);

  // Makes the primary context if the process has none on the GPU.
  Result<Context> on(int device);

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
  Result<Context> primary(int device, bool active);

  const Driver& driver_;
  std::vector<Gpu> gpus_;
};

}  // namespace skua::md::cuda
