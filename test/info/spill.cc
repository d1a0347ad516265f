// Stands in for an amdgpu that moves each registered dma-buf to host memory: preloaded, it raises the
// number in the file $SKUA_TEST_SPILL_COUNTER by the buffer's length.
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <cstdio>
#include <cstdlib>

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access) {
  static size_t spilled = 0;
  if (FILE* counter = fd < 0 ? nullptr : std::fopen(std::getenv("SKUA_TEST_SPILL_COUNTER"), "w")) {
    std::fprintf(counter, "%zu\n", spilled += length);
    std::fclose(counter);
  }
  const auto next = reinterpret_cast<decltype(&ibv_reg_dmabuf_mr)>(dlsym(RTLD_NEXT, "ibv_reg_dmabuf_mr"));
  return next(pd, offset, length, iova, fd, access);
}
