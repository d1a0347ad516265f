#include "md/cuda/free_hooks.h"

#include <mutex>

#include "base/log.h"
#include "base/ucx/memory_events.h"
#include "md/cuda/vendor.h"

namespace skua::md::cuda {
namespace {

decltype(&cuMemFree) real_free;
decltype(&cuMemFreeAsync) real_free_async;
decltype(&cuMemUnmap) real_unmap;

CUresult free_hook(CUdeviceptr base) {
  ucx::announce_gpu_free(base, base + 1);
  return real_free(base);
}

CUresult free_async_hook(CUdeviceptr base, CUstream stream) {
  ucx::announce_gpu_free(base, base + 1);
  return real_free_async(base, stream);
}

CUresult unmap_hook(CUdeviceptr base, std::size_t length) {
  ucx::announce_gpu_free(base, base + length);
  return real_unmap(base, length);
}

template <class Function>
void patch(const char* name, Function function, Function hook, Function& real) {
  if (!ucx::patch_function(name, reinterpret_cast<void*>(function), reinterpret_cast<void*>(hook),
                           reinterpret_cast<void**>(&real))) {
    log::diag("cannot hook {}, so free mapped memory only after its peers have flushed", name);
  }
}

// A function can be patched only once, so ours would cost a later UCX in the process its hooks, and with them
// its cache. They are therefore only for a UCX without CUDA support, with which stock could not run this job.
bool needs_own_hooks() {
  const auto has_cuda = [] { return ucx::has_module("ucm_cuda") || ucx::has_module("uct_cuda"); };
  // UCX loads its hooks on demand, which the second question is.
  return ucx::may_patch_cuda() && !has_cuda() && !ucx::hooks_are_live(kVendor.name) && !has_cuda();
}

}  // namespace

void hook_frees(const Driver& driver) {
  static std::once_flag once;
  std::call_once(once, [&] {
    if (!needs_own_hooks()) return;
    patch("cuMemFree", driver.cuMemFree, free_hook, real_free);
    patch("cuMemFreeAsync", driver.cuMemFreeAsync, free_async_hook, real_free_async);
    patch("cuMemUnmap", driver.cuMemUnmap, unmap_hook, real_unmap);
  });
}

}  // namespace skua::md::cuda
