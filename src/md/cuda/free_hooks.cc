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

}  // namespace

void hook_frees(const Driver& driver) {
  static std::once_flag once;
  std::call_once(once, [&] {
    if (!ucx::may_patch_cuda() || ucx::has_hook_module(kVendor.name)) return;
    patch("cuMemFree", driver.cuMemFree, free_hook, real_free);
    patch("cuMemFreeAsync", driver.cuMemFreeAsync, free_async_hook, real_free_async);
    patch("cuMemUnmap", driver.cuMemUnmap, unmap_hook, real_unmap);
  });
}

}  // namespace skua::md::cuda
