#pragma once

#include <mutex>
#include <vector>

#include "md/cuda/driver.h"

namespace skua::md::cuda {

// Loading a module, and freeing, unpinning or unmapping memory, wait for the context's kernels, and meanwhile
// hold up every other thread's copies and launches. The gate puts such a call off until no kernel runs.
//
// cuCtxSynchronize would tell when that is, but breaks any graph capture. cuModuleUnload waits for the same
// kernels, holds up nobody and is safe beside a capture, so the gate keeps a few empty modules to unload.
// Call it with the context current.
class IdleGate {
 public:
  IdleGate(const Driver& driver, Context context) : driver_(driver), context_(context) {}
  IdleGate(const IdleGate&) = delete;
  IdleGate& operator=(const IdleGate&) = delete;
  ~IdleGate();

  // Loads the empty modules, which itself waits for kernels. Without them the gate sees only those of the
  // default stream and of blocking streams.
  void prepare();

  // Comes right before such a call. On any thread but the background's the caller is waiting, and this does
  // nothing.
  void wait();

 private:
  bool wait_for_queued_work();

  const Driver& driver_;
  Context context_;
  std::mutex mutex_;
  std::vector<CUmodule> modules_;
};

}  // namespace skua::md::cuda
