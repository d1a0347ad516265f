#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "md/cuda/driver.h"
#include "md/cuda/idle_gate.h"
#include "md/cuda/kernel.h"

namespace skua::md::cuda {

// What skua keeps in one context. Queues borrow their streams and pinned memory here and bring them back,
// since freeing the one, and now and then making the other, waits for the application's kernels. Call the
// functions with the context current.
class Resources : public std::enable_shared_from_this<Resources> {
 public:
  Resources(const Driver& driver, Context context, bool may_load_kernel)
      : driver(driver),
        context(context),
        gate(driver, context),
        kernel(driver, context),
        load_pending_(may_load_kernel) {}
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;
  ~Resources();

  // Does now what could wait for kernels later, or fail once the GPU is full.
  void prepare();

  // And whether it is the caller's alone. On a full GPU it is another queue's, or the legacy default stream.
  std::pair<CUstream, bool> take_stream();
  void put_back(CUstream stream, bool failed);

  // Mapped for the GPU at the same address.
  Result<std::span<std::byte>> take_pinned(std::size_t size);
  void put_back(std::span<std::byte> pinned);

  // Has the kernel loaded in the background, the first time.
  void request_kernel();

  const Driver& driver;
  const Context context;
  IdleGate gate;
  CopyKernel kernel;

 private:
  struct PooledStream {
    CUstream handle;
    unsigned users = 0;
    bool failed = false;
  };

  Result<CUstream> create_stream() const;

  std::atomic<bool> load_pending_;
  std::mutex mutex_;
  std::vector<PooledStream> streams_;
  std::vector<std::span<std::byte>> idle_pinned_;
};

}  // namespace skua::md::cuda
