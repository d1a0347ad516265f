// Without HIP's C++ overloads, each function has one type.
#define __HIP_DISABLE_CPP_FUNCTIONS__  // NOLINT(bugprone-reserved-identifier)
#include <hip/hip_runtime_api.h>

#include <stdexcept>
#include <string>

#include "memory/allocator.h"

#define RUNTIME(function) \
  SKUA_BENCH_FUNCTION(function, "libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5")
#define CALL(function, ...) check(#function, RUNTIME(function)(__VA_ARGS__))

namespace skua::bench {
namespace {

void check(const char* call, hipError_t result) {
  if (result == hipSuccess) return;
  throw std::runtime_error(std::string(call) + " failed: " + RUNTIME(hipGetErrorName)(result));
}

int count_devices() {
  int count = 0;
  CALL(hipGetDeviceCount, &count);
  return count;
}

void select(int device) { CALL(hipSetDevice, device); }

class HipBlock : public Block {
 public:
  HipBlock(Memory memory, std::size_t size, int device)
      : device_(device),
        pinned_(memory == Memory::rocm_pinned),
        free_(pinned_ ? RUNTIME(hipHostFree) : RUNTIME(hipFree)) {
    select(device);
    void* address = nullptr;
    if (pinned_) {
      CALL(hipHostMalloc, &address, size, hipHostMallocDefault);
    } else if (memory == Memory::rocm_managed) {
      CALL(hipMallocManaged, &address, size, hipMemAttachGlobal);
    } else {
      CALL(hipMalloc, &address, size);
    }
    data = static_cast<std::byte*>(address);
  }

  ~HipBlock() override { static_cast<void>(free_(data)); }

  void upload(std::size_t offset, std::span<const std::byte> from) override {
    if (pinned_) return Block::upload(offset, from);
    select(device_);
    CALL(hipMemcpy, data + offset, from.data(), from.size(), hipMemcpyHostToDevice);
    CALL(hipStreamSynchronize, nullptr);
  }

  void download(std::size_t offset, std::span<std::byte> to) const override {
    if (pinned_) return Block::download(offset, to);
    select(device_);
    CALL(hipMemcpy, to.data(), data + offset, to.size(), hipMemcpyDeviceToHost);
  }

 private:
  int device_;
  bool pinned_;
  decltype(&hipFree) free_;
};

std::unique_ptr<Block> allocate(Memory memory, std::size_t size, int device) {
  return std::make_unique<HipBlock>(memory, size, device);
}

}  // namespace

const Allocator kHipAllocator = {count_devices, select, allocate};

}  // namespace skua::bench
