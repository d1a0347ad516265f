#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "md/gpu/blocking_copier.h"
#include "md/gpu/shared_pins.h"
#include "md/rocm/allocation_ids.h"
#include "md/rocm/driver.h"
#include "md/rocm/queue.h"
#include "md/rocm/vendor.h"

namespace skua::md::rocm {
namespace {

// For the runtime's iterators.
template <class Handle>
hsa_status_t collect(Handle handle, void* handles) noexcept {
  try {
    static_cast<std::vector<Handle>*>(handles)->push_back(handle);
  } catch (const std::bad_alloc&) {
    return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  }
  return HSA_STATUS_SUCCESS;
}

class ExportedRange : public Dmabuf {
 public:
  explicit ExportedRange(const Driver& driver) : driver_(driver) {}
  ExportedRange(const ExportedRange&) = delete;
  ExportedRange& operator=(const ExportedRange&) = delete;
  ~ExportedRange() override {
    if (fd >= 0) driver_.hsa_amd_portable_close_dmabuf(fd);
  }

 private:
  const Driver& driver_;
};

class LockedRange : public PinnedRange {
 public:
  LockedRange(const Driver& driver, void* host) : driver_(driver), host_(host) {}
  LockedRange(const LockedRange&) = delete;
  LockedRange& operator=(const LockedRange&) = delete;
  ~LockedRange() override { driver_.hsa_amd_memory_unlock(host_); }

 private:
  const Driver& driver_;
  void* host_;
};

class RocmRuntime final : public Runtime {
 public:
  Result<> open();

  std::string driver_version() const override { return version_; }
  std::span<const Device> devices() const override { return devices_; }
  std::optional<Allocation> classify(const void* address) override;
  std::uint64_t allocation_id(const void* address) override {
    const auto allocation = classify(address);
    return allocation ? allocation->id : 0;
  }
  Result<void*> allocate(int device, MemoryKind kind, std::size_t length) override;
  Result<> free(void* address) override {
    if (driver_.process.inherited()) return {};
    return SKUA_DRIVER_CALL(driver_, hsa_amd_memory_pool_free, address);
  }
  // HIP's managed memory is system memory to HSA, and the CPU may touch it.
  bool has_managed_memory() const override { return false; }
  bool report_frees_to(FreeListener listener) override {
    ids_.set_listener(listener);
    return true;
  }
  Result<> prepare_for_rdma(const Allocation& /*allocation*/) override { return {}; }
  Result<std::unique_ptr<Dmabuf>> export_dmabuf(const Allocation& allocation, std::uintptr_t address,
                                                std::size_t length) override;
  Result<std::unique_ptr<PinnedRange>> pin(const Allocation& /*user*/, void* host,
                                           std::size_t length) override {
    return pins_.share(host, length, [&] { return lock(host, length); });
  }
  Result<std::unique_ptr<CopyQueue>> create_queue(const Allocation& user, Direction direction) override {
    return rocm::create_queue(driver_, gpus_[user.device], cpu_, direction);
  }
  Result<std::unique_ptr<CopyQueue>> create_device_queue(const Allocation& destination,
                                                         const Allocation& source) override;
  Result<> copy(const Allocation& allocation, Direction direction, void* host, std::uintptr_t device,
                std::size_t length) override;

 private:
  Result<> ask(hsa_agent_t agent, int attribute, void* answer) const {
    return SKUA_DRIVER_CALL(driver_, hsa_agent_get_info, agent, static_cast<hsa_agent_info_t>(attribute),
                            answer);
  }
  Result<> add_agent(hsa_agent_t agent);
  std::optional<bool> exports_dmabuf() const;
  Result<hsa_amd_memory_pool_t> vram_pool(hsa_agent_t gpu) const;
  Result<std::unique_ptr<PinnedRange>> lock(void* host, std::size_t length) const;

  Driver driver_;
  std::string version_;
  hsa_agent_t cpu_{};
  std::vector<hsa_agent_t> gpus_;
  std::vector<Device> devices_;
  std::atomic<int> last_device_ = 0;  // HSA has no current device; this is the one whose memory was seen last
  AllocationIds ids_{driver_};
  SharedPins pins_;
  BlockingCopier copier_;
};

Result<> RocmRuntime::open() {
  SKUA_TRY(driver_.load());
  const hsa_status_t started = driver_.hsa_init();
  std::vector<hsa_agent_t> agents;
  if (started != HSA_STATUS_ERROR_OUT_OF_RESOURCES) {  // its answer where there is no /dev/kfd
    SKUA_TRY(driver_.check("hsa_init", started));
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_iterate_agents, collect<hsa_agent_t>, &agents));
  }
  for (const hsa_agent_t agent : agents) SKUA_TRY(add_agent(agent));
  if (gpus_.empty()) return fail(UCS_ERR_NO_DEVICE, "no AMD GPU");
  std::uint16_t major = 0;
  std::uint16_t minor = 0;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_system_get_info, HSA_SYSTEM_INFO_VERSION_MAJOR, &major));
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_system_get_info, HSA_SYSTEM_INFO_VERSION_MINOR, &minor));
  version_ = fmt::format("HSA {}.{}", major, minor);
  return {};
}

Result<> RocmRuntime::add_agent(hsa_agent_t agent) {
  hsa_device_type_t type{};
  SKUA_TRY(ask(agent, HSA_AGENT_INFO_DEVICE, &type));
  if (type == HSA_DEVICE_TYPE_CPU && cpu_.handle == 0) cpu_ = agent;
  if (type != HSA_DEVICE_TYPE_GPU) return {};
  std::array<char, 65> name{};  // the runtime fills 64
  if (!ask(agent, HSA_AMD_AGENT_INFO_PRODUCT_NAME, name.data()) || name[0] == '\0') {
    SKUA_TRY(ask(agent, HSA_AGENT_INFO_NAME, name.data()));
  }
  std::uint32_t domain = 0;
  std::uint32_t bdf = 0;
  SKUA_TRY(ask(agent, HSA_AMD_AGENT_INFO_DOMAIN, &domain));
  SKUA_TRY(ask(agent, HSA_AMD_AGENT_INFO_BDFID, &bdf));
  Device device;
  device.name = name.data();
  // The function bits number the partitions of one GPU, which PCI knows as function 0.
  device.pci_address = fmt::format("{:04x}:{:02x}:{:02x}.0", domain, bdf >> 8 & 0xff, bdf >> 3 & 0x1f);
  device.exports_dmabuf = exports_dmabuf();
  gpus_.push_back(agent);
  devices_.push_back(std::move(device));
  return {};
}

std::optional<bool> RocmRuntime::exports_dmabuf() const {
  if (driver_.hsa_amd_portable_export_dmabuf == nullptr || driver_.hsa_amd_portable_close_dmabuf == nullptr) {
    return false;
  }
  bool supported = false;
  const hsa_status_t status = driver_.hsa_system_get_info(HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED, &supported);
  return status == HSA_STATUS_SUCCESS ? std::optional(supported) : std::nullopt;
}

std::optional<Allocation> RocmRuntime::classify(const void* address) {
  if (driver_.process.inherited()) return std::nullopt;
  if (auto known = ids_.find(reinterpret_cast<std::uintptr_t>(address))) return known;
  const hsa_amd_pointer_info_t info = driver_.pointer_info(address);
  if (info.type == HSA_EXT_POINTER_TYPE_UNKNOWN || info.type == HSA_EXT_POINTER_TYPE_LOCKED)
    return std::nullopt;
  auto owner = std::ranges::find(gpus_, info.agentOwner.handle, &hsa_agent_t::handle);
  // Memory that another process shared may lie on a GPU that this one cannot see.
  if (info.type == HSA_EXT_POINTER_TYPE_IPC && info.agentOwner.handle == 0)
    owner = gpus_.begin() + last_device_;
  if (owner == gpus_.end()) return std::nullopt;
  Allocation allocation{.runtime = this,
                        .base = reinterpret_cast<std::uintptr_t>(info.agentBaseAddress),
                        .length = info.sizeInBytes,
                        .context = owner->handle,
                        .device = static_cast<int>(owner - gpus_.begin()),
                        .rdma_capable = info.type == HSA_EXT_POINTER_TYPE_HSA};
  ids_.identify(allocation);
  last_device_ = allocation.device;
  return allocation;
}

Result<hsa_amd_memory_pool_t> RocmRuntime::vram_pool(hsa_agent_t gpu) const {
  std::vector<hsa_amd_memory_pool_t> pools;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_agent_iterate_memory_pools, gpu, collect<hsa_amd_memory_pool_t>,
                            &pools));
  for (const hsa_amd_memory_pool_t pool : pools) {
    hsa_amd_segment_t segment{};
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_memory_pool_get_info, pool, HSA_AMD_MEMORY_POOL_INFO_SEGMENT,
                              &segment));
    if (segment != HSA_AMD_SEGMENT_GLOBAL) continue;
    std::uint32_t flags = 0;
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_memory_pool_get_info, pool,
                              HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, &flags));
    if ((flags & HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED) != 0) return pool;
  }
  return fail(UCS_ERR_NO_MEMORY, "the AMD GPU has no pool of device memory");
}

Result<void*> RocmRuntime::allocate(int device, MemoryKind kind, std::size_t length) {
  if (kind != MemoryKind::device) return fail(UCS_ERR_UNSUPPORTED, "only HIP allocates managed memory");
  if (device >= static_cast<int>(gpus_.size()))
    return fail(UCS_ERR_NO_DEVICE, "there is no AMD GPU {}", device);
  const auto pool = vram_pool(gpus_[device < 0 ? last_device_.load() : device]);
  SKUA_TRY(pool);
  void* address = nullptr;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_memory_pool_allocate, *pool, length, 0, &address));
  return address;
}

Result<std::unique_ptr<Dmabuf>> RocmRuntime::export_dmabuf(const Allocation& allocation,
                                                           std::uintptr_t address, std::size_t length) {
  if (!allocation.rdma_capable) return fail(UCS_ERR_UNSUPPORTED, "this ROCm memory is not capable of RDMA");
  if (devices_[allocation.device].exports_dmabuf == false) {
    return fail(UCS_ERR_UNSUPPORTED, "this ROCm runtime or amdgpu driver exports no dma-bufs");
  }
  auto exported = std::make_unique<ExportedRange>(driver_);
  int descriptor = -1;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_portable_export_dmabuf, reinterpret_cast<void*>(address), length,
                            &descriptor, &exported->offset));
  exported->fd = descriptor;
  return std::unique_ptr<Dmabuf>(std::move(exported));
}

Result<std::unique_ptr<PinnedRange>> RocmRuntime::lock(void* host, std::size_t length) const {
  std::unique_ptr<PinnedRange> range;
  void* on_gpu = host;
  if (driver_.pointer_info(host).type == HSA_EXT_POINTER_TYPE_HSA) {  // hipHostMalloc's: pinned from birth
    range = std::make_unique<PinnedRange>();
  } else {
    SKUA_TRY(
        SKUA_DRIVER_CALL(driver_, hsa_amd_memory_lock, host, length, nullptr, 0, &on_gpu));  // for all GPUs
    range = std::make_unique<LockedRange>(driver_, host);
  }
  range->gpu_address = reinterpret_cast<std::uintptr_t>(on_gpu);
  return range;
}

Result<std::unique_ptr<CopyQueue>> RocmRuntime::create_device_queue(const Allocation& destination,
                                                                    const Allocation& source) {
  // A GPU faults on another's memory unless the application has granted access, which is its choice to make.
  if (destination.device != source.device) return fail(UCS_ERR_UNSUPPORTED, "the buffers lie on two GPUs");
  return rocm::create_queue(driver_, gpus_[destination.device], gpus_[source.device], Direction::to_device);
}

Result<> RocmRuntime::copy(const Allocation& allocation, Direction direction, void* host,
                           std::uintptr_t device, std::size_t length) {
  if (copier_.copy(allocation, direction, static_cast<std::byte*>(host), device, length)) return {};
  // UCP aborts when a blocking copy fails, so try the runtime's own way.
  auto* on_gpu = reinterpret_cast<void*>(device);
  const bool inward = direction == Direction::to_device;
  return SKUA_DRIVER_CALL(driver_, hsa_memory_copy, inward ? on_gpu : host, inward ? host : on_gpu, length);
}

Result<std::unique_ptr<Runtime>> open() {
  auto runtime = std::make_unique<RocmRuntime>();
  SKUA_TRY(runtime->open());
  return std::unique_ptr<Runtime>(std::move(runtime));
}

}  // namespace

const Vendor kVendor = {"rocm", UCS_MEMORY_TYPE_ROCM, UCS_MEMORY_TYPE_ROCM_MANAGED, open, "rocm_cpy"};

}  // namespace skua::md::rocm
