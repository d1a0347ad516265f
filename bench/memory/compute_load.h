#pragma once

#include <cstdint>
#include <memory>

namespace skua::bench {

// Kernels that fill an NVIDIA GPU back to back, as an application's do, until the object goes.
class ComputeLoad {
 public:
  virtual ~ComputeLoad() = default;

  // The GPU is idle when pause() returns. Either call does nothing if repeated.
  virtual void pause() = 0;
  virtual void resume() = 0;

  virtual void restart_clock() = 0;

  // Since restart_clock(), as a fraction of the speed on an idle GPU. Throws if a kernel has failed.
  virtual double relative_speed() const = 0;
};

// Each kernel lasts 1 ms.
enum class Kernels : std::uint8_t {
  arithmetic,  // a fixed amount of work; its blocks end one by one, which lets other kernels in
  occupying,   // every block waits for the clock, so no other kernel can start before the end
};

// The GPU must be idle: this measures the kernels' speed alone.
std::unique_ptr<ComputeLoad> start_compute_load(int device, Kernels kernels = Kernels::arithmetic);

}  // namespace skua::bench
