// Without HIP's C++ overloads, each function has one type.
#define __HIP_DISABLE_CPP_FUNCTIONS__  // NOLINT(bugprone-reserved-identifier)
#include <hip/hip_runtime_api.h>

#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "memory/allocator.h"

#define RUNTIME(function) SKUA_BENCH_FUNCTION(function, hip_library().c_str())
#define CALL(function, ...) check(#function, RUNTIME(function)(__VA_ARGS__))

namespace skua::bench {
namespace {

// The path of the loaded library whose name starts so, or nothing.
std::string loaded(std::string name) {
  const int found = dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t, void* wanted) {
        const std::string_view path = object->dlpi_name;
        auto& text = *static_cast<std::string*>(wanted);
        if (!path.substr(path.rfind('/') + 1).starts_with(text)) return 0;
        text = path;
        return 1;
      },
      &name);
  return found != 0 ? name : "";
}

// The process's own HIP, or else the one that belongs to its HSA runtime.
std::string find_hip() {
  if (std::string own = loaded("libamdhip64"); !own.empty()) return own;
  if (loaded("libhsa-runtime64").empty()) dlopen("libhsa-runtime64.so.1", RTLD_NOW | RTLD_LOCAL);
  const std::string hsa = loaded("libhsa-runtime64");
  for (const char* version : {"", ".7", ".6", ".5"}) {
    std::string beside = hsa.substr(0, hsa.rfind('/') + 1) + "libamdhip64.so" + version;
    if (!hsa.empty() && access(beside.c_str(), R_OK) == 0) return beside;
  }
  return "libamdhip64.so";
}

const std::string& hip_library() {
  static const std::string path = find_hip();
  return path;
}

void check(const char* call, hipError_t result) {
  if (result == hipSuccess) return;
  throw std::runtime_error(std::string(call) + " failed: " + RUNTIME(hipGetErrorName)(result));
}

int count_hip_devices() {
  int count = 0;
  CALL(hipGetDeviceCount, &count);
  return count;
}

void select_hip_device(int device) { CALL(hipSetDevice, device); }

class DeviceBlock : public Block {
 public:
  explicit DeviceBlock(int device) : device_(device) {}

  void upload(std::size_t offset, std::span<const std::byte> from) override {
    select_hip_device(device_);
    CALL(hipMemcpy, data + offset, from.data(), from.size(), hipMemcpyHostToDevice);
    CALL(hipStreamSynchronize, nullptr);
  }

  void download(std::size_t offset, std::span<std::byte> to) const override {
    select_hip_device(device_);
    CALL(hipMemcpy, to.data(), data + offset, to.size(), hipMemcpyDeviceToHost);
  }

 protected:
  int device() const { return device_; }

 private:
  int device_;
};

class HipBlock : public DeviceBlock {
 public:
  HipBlock(Memory memory, std::size_t size, int device) : DeviceBlock(device) {
    constexpr unsigned kUncached = 3;  // hipDeviceMallocUncached, which older headers lack
    void* address = nullptr;
    if (memory == Memory::rocm_managed) {
      CALL(hipMallocManaged, &address, size, hipMemAttachGlobal);
    } else if (memory == Memory::rocm_fine || memory == Memory::rocm_uncached) {
      CALL(hipExtMallocWithFlags, &address, size,
           memory == Memory::rocm_fine ? hipDeviceMallocFinegrained : kUncached);
    } else {
      CALL(hipMalloc, &address, size);
    }
    data = static_cast<std::byte*>(address);
  }
  ~HipBlock() override { static_cast<void>(free_(data)); }

 private:
  decltype(&hipFree) free_ = RUNTIME(hipFree);
};

class PoolBlock : public DeviceBlock {
 public:
  PoolBlock(std::size_t size, int device) : DeviceBlock(device) {
    // The header overloads this one regardless.
    using Allocate = decltype(static_cast<hipError_t (*)(void**, std::size_t, hipStream_t)>(hipMallocAsync));
    const auto allocate = reinterpret_cast<Allocate>(find_symbol({hip_library().c_str()}, "hipMallocAsync"));
    check("hipMallocAsync", allocate(reinterpret_cast<void**>(&data), size, nullptr));
    CALL(hipStreamSynchronize, nullptr);
  }
  ~PoolBlock() override {
    static_cast<void>(free_(data, nullptr));
    static_cast<void>(synchronize_(nullptr));
  }

 private:
  decltype(&hipFreeAsync) free_ = RUNTIME(hipFreeAsync);
  decltype(&hipStreamSynchronize) synchronize_ = RUNTIME(hipStreamSynchronize);
};

class PinnedBlock : public Block {
 public:
  explicit PinnedBlock(std::size_t size) {
    CALL(hipHostMalloc, reinterpret_cast<void**>(&data), size, hipHostMallocDefault);
  }
  ~PinnedBlock() override { static_cast<void>(free_(data)); }

 private:
  decltype(&hipHostFree) free_ = RUNTIME(hipHostFree);
};

class RegisteredBlock : public Block {
 public:
  explicit RegisteredBlock(std::size_t size) : pages_(Memory::host, size) {
    data = pages_.data();
    CALL(hipHostRegister, data, size, hipHostRegisterDefault);
  }
  ~RegisteredBlock() override { static_cast<void>(unregister_(data)); }

 private:
  Buffer pages_;
  decltype(&hipHostUnregister) unregister_ = RUNTIME(hipHostUnregister);
};

#if HIP_VERSION_MAJOR >= 6
class VmmBlock : public DeviceBlock {
 public:
  VmmBlock(std::size_t size, int device)
      : DeviceBlock(device),
        chunk_(size > 16 * kSmallChunk ? kLargeChunk : kSmallChunk),
        reserved_(std::max<std::size_t>((size + chunk_ - 1) / chunk_, 2) * chunk_) {
    CALL(hipMemAddressReserve, reinterpret_cast<void**>(&data), reserved_, kSmallChunk, nullptr, 0);
    try {
      while (chunks_.size() * chunk_ < reserved_) map_chunk(device);
    } catch (const std::exception&) {
      release();
      throw;
    }
  }
  ~VmmBlock() override { release(); }

  // HIP copies within one chunk only.
  void upload(std::size_t offset, std::span<const std::byte> from) override {
    for_each_part(offset, from, [&](std::size_t at, auto part) { DeviceBlock::upload(at, part); });
  }
  void download(std::size_t offset, std::span<std::byte> to) const override {
    for_each_part(offset, to, [&](std::size_t at, auto part) { DeviceBlock::download(at, part); });
  }

 private:
  // The two sizes of PyTorch's expandable segments.
  static constexpr std::size_t kSmallChunk = std::size_t{2} << 20;
  static constexpr std::size_t kLargeChunk = std::size_t{20} << 20;

  void for_each_part(std::size_t offset, auto bytes, auto visit) const {
    while (!bytes.empty()) {
      const std::size_t length = std::min(bytes.size(), chunk_ - offset % chunk_);
      visit(offset, bytes.first(length));
      offset += length;
      bytes = bytes.subspan(length);
    }
  }

  void map_chunk(int device) {
    hipMemAllocationProp properties{};
    properties.type = hipMemAllocationTypePinned;
    properties.location = {hipMemLocationTypeDevice, device};
    std::byte* start = data + chunks_.size() * chunk_;
    hipMemGenericAllocationHandle_t handle{};
    CALL(hipMemCreate, &handle, chunk_, &properties, 0);
    const hipError_t mapped = RUNTIME(hipMemMap)(start, chunk_, 0, handle, 0);
    if (mapped != hipSuccess) static_cast<void>(release_(handle));
    check("hipMemMap", mapped);
    chunks_.push_back(handle);
    const hipMemAccessDesc access{properties.location, hipMemAccessFlagsProtReadWrite};
    CALL(hipMemSetAccess, start, chunk_, &access, 1);
  }

  // HIP 6.3 lets go of a copy's buffers on ROCr's signal thread, and the end of a VMM buffer's object erases
  // whatever has its address by then. A callback runs on that thread, behind the copies.
  void await_signal_thread() const {
    static_cast<void>(select_(device()));
    static_cast<void>(add_callback_(
        nullptr, [](hipStream_t, hipError_t, void*) {}, nullptr, 0));
    static_cast<void>(synchronize_(nullptr));
  }

  void release() {
    await_signal_thread();
    for (; !chunks_.empty(); chunks_.pop_back()) {
      static_cast<void>(unmap_(data + (chunks_.size() - 1) * chunk_, chunk_));
      static_cast<void>(release_(chunks_.back()));
    }
    static_cast<void>(free_(data, reserved_));
  }

  std::size_t chunk_;
  std::size_t reserved_;
  std::vector<hipMemGenericAllocationHandle_t> chunks_;
  decltype(&hipSetDevice) select_ = RUNTIME(hipSetDevice);
  decltype(&hipStreamAddCallback) add_callback_ = RUNTIME(hipStreamAddCallback);
  decltype(&hipStreamSynchronize) synchronize_ = RUNTIME(hipStreamSynchronize);
  decltype(&hipMemUnmap) unmap_ = RUNTIME(hipMemUnmap);
  decltype(&hipMemRelease) release_ = RUNTIME(hipMemRelease);
  decltype(&hipMemAddressFree) free_ = RUNTIME(hipMemAddressFree);
};
#endif

std::unique_ptr<Block> allocate_by_hip(Memory memory, std::size_t size, int device) {
  select_hip_device(device);
  switch (memory) {
    case Memory::rocm_pool:
      return std::make_unique<PoolBlock>(size, device);
    case Memory::rocm_pinned:
      return std::make_unique<PinnedBlock>(size);
    case Memory::rocm_registered:
      return std::make_unique<RegisteredBlock>(size);
    case Memory::rocm_vmm:
#if HIP_VERSION_MAJOR >= 6
      return std::make_unique<VmmBlock>(size, device);
#else
      throw std::runtime_error("rocm-vmm needs a build with the headers of HIP 6 or later");
#endif
    default:
      return std::make_unique<HipBlock>(memory, size, device);
  }
}

}  // namespace

const Allocator kHipAllocator = {count_hip_devices, select_hip_device, allocate_by_hip};

}  // namespace skua::bench
