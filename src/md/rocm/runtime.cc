#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>

#include "md/gpu/blocking_copier.h"
#include "md/gpu/shared_pins.h"
#include "md/rocm/agents.h"
#include "md/rocm/allocation_ids.h"
#include "md/rocm/chunks.h"
#include "md/rocm/driver.h"
#include "md/rocm/queue.h"
#include "md/rocm/sharing.h"
#include "md/rocm/vendor.h"
#include "md/rocm/watch.h"

namespace skua::md::rocm {
namespace {

// ROCr cuts smaller allocations from blocks of this size, and shares whole blocks.
constexpr std::size_t kBlockBytes = std::size_t{2} << 20;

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

class OwnMemory : public Mapping {
 public:
  OwnMemory(Runtime& runtime, void* start) : runtime_(runtime) {
    address = reinterpret_cast<std::uintptr_t>(start);
  }
  OwnMemory(const OwnMemory&) = delete;
  OwnMemory& operator=(const OwnMemory&) = delete;
  ~OwnMemory() override { static_cast<void>(runtime_.free(reinterpret_cast<void*>(address))); }

 private:
  Runtime& runtime_;
};

class RocmRuntime final : public Runtime {
 public:
  Result<> open();

  std::string driver_version() const override { return driver_.release(); }
  std::span<const Device> devices() const override { return agents_.devices; }
  std::optional<Allocation> classify(const void* address) override {
    if (host_pages_.holds(address)) return std::nullopt;
    return look_up(address, true);
  }
  // A timer asks this too, at any moment of the application's remapping.
  std::uint64_t allocation_id(const void* address) override {
    const auto allocation = look_up(address, false);
    return allocation ? allocation->id : 0;
  }
  Result<void*> allocate(int device, MemoryKind kind, std::size_t length) override;
  Result<> free(void* address) override {
    if (driver_.process.inherited()) return {};
    return SKUA_DRIVER_CALL(driver_, hsa_amd_memory_pool_free, address);
  }
  // HIP's managed memory is system memory to HSA, and the CPU may touch it.
  bool has_managed_memory() const override { return false; }
  // ROCr does not tell when a VMM chunk is unmapped. That shows in its id.
  bool report_frees_to(FreeListener listener) override {
    ids_.set_listener(listener);
    return true;
  }
  void hook_frees() override { rocm::hook_frees(); }
  Result<> prepare_for_rdma(const Allocation& allocation) override;
  void flush_rdma_writes() override;
  bool exports_across_chunks() const override { return false; }
  Result<std::unique_ptr<Dmabuf>> export_dmabuf(const Allocation& allocation, std::uintptr_t address,
                                                std::size_t length) override;
  Result<std::unique_ptr<PinnedRange>> pin(const Allocation& /*user*/, void* host,
                                           std::size_t length) override {
    return pins_.share(host, length, [&] { return lock(host, length); });
  }
  Result<std::unique_ptr<CopyQueue>> create_queue(const Allocation& user, Direction direction) override {
    return rocm::create_queue(driver_, agent_of(user), agents_.cpu, direction);
  }
  Result<std::unique_ptr<CopyQueue>> create_device_queue(const Allocation& destination,
                                                         const Allocation& source) override;
  Result<SharedHandle> export_memory(const Allocation& allocation) override;
  Result<std::unique_ptr<Mapping>> import_memory(const Allocation& user, const SharedHandle& handle,
                                                 std::size_t length) override {
    return import_shared(driver_, agent_of(user), handle, length);
  }
  Result<> check_peer_access(int device, const DeviceId& peer) override {
    return agents_.check_peer_access(device, peer);
  }
  Result<std::unique_ptr<Mapping>> allocate_shareable(const Allocation& user, std::size_t length) override;
  Result<> copy(const Allocation& allocation, Direction direction, void* host, std::uintptr_t device,
                std::size_t length) override;

 private:
  hsa_agent_t agent_of(const Allocation& allocation) const { return agents_.gpus[allocation.device].agent; }
  std::optional<Allocation> look_up(const void* address, bool is_buffer);
  std::optional<Allocation> describe(const void* address, const hsa_amd_pointer_info_t& info);
  std::optional<int> user_of(const void* address, std::optional<int> owner) const;
  Result<std::unique_ptr<PinnedRange>> lock(void* host, std::size_t length) const;

  Driver driver_;
  Agents agents_{driver_};
  std::atomic<int> last_device_ =
      -1;  // HSA has no current device; this is the one whose memory was seen last
  std::atomic<std::uint64_t> gpus_to_flush_ = 0;
  HostPages host_pages_;
  AllocationIds ids_{driver_};
  Chunks chunks_{*this, driver_, agents_, ids_};
  SharedPins pins_;
  BlockingCopier copier_;
};

Result<> RocmRuntime::open() {
  SKUA_TRY(driver_.load());
  const hsa_status_t started = driver_.hsa_init();
  if (started != HSA_STATUS_ERROR_OUT_OF_RESOURCES) {  // its answer where there is no /dev/kfd
    SKUA_TRY(driver_.check("hsa_init", started));
    SKUA_TRY(agents_.discover());
  }
  if (agents_.gpus.empty()) return fail(UCS_ERR_NO_DEVICE, "no AMD GPU");
  if (agents_.visible > 0) last_device_ = 0;
  return {};
}

[[gnu::noinline]] std::optional<Allocation> RocmRuntime::look_up(const void* address, bool is_buffer) {
  if (driver_.process.inherited()) return std::nullopt;
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  if (auto known = ids_.find(number)) return known;
  if (auto known = chunks_.find(number)) return known;
  const std::uint64_t generation = HostPages::generation();
  const hsa_amd_pointer_info_t info = driver_.pointer_info(address);
  const bool foreign = info.type == HSA_EXT_POINTER_TYPE_UNKNOWN && info.agentBaseAddress == nullptr;
  // Locked memory may have a second address, which only GPUs can use.
  const bool locked = info.type == HSA_EXT_POINTER_TYPE_LOCKED &&
                      number - reinterpret_cast<std::uintptr_t>(info.hostBaseAddress) < info.sizeInBytes;
  if (foreign || locked || (info.type == HSA_EXT_POINTER_TYPE_HSA && agents_.is_cpu(info.agentOwner))) {
    if (info.size != 0) host_pages_.add(address, generation);
    return std::nullopt;
  }
  auto allocation = may_be_vmm(info) ? chunks_.discover(number, info) : describe(address, info);
  if (allocation) last_device_ = allocation->device;
  // ROCm 6.3 backs such a range with host pages, so zeros would be sent with no other sign.
  if (!allocation && is_buffer && may_be_vmm(info) && chunks_.is_out_of_use(number, info))
    warn_of_unclassified(address, "it lies in a VMM range, where no GPU has access (hipMemSetAccess)");
  return allocation;
}

std::optional<Allocation> RocmRuntime::describe(const void* address, const hsa_amd_pointer_info_t& info) {
  if (info.type != HSA_EXT_POINTER_TYPE_LOCKED && agents_.is_cpu(info.agentOwner)) return std::nullopt;
  const bool own = info.type == HSA_EXT_POINTER_TYPE_HSA;
  const auto owner = agents_.index_of(info.agentOwner);
  const auto device = own && owner ? owner : user_of(address, owner);
  if (!device) {
    warn_of_unclassified(address, fmt::format("no GPU of this process reaches it (HSA pointer type {})",
                                              static_cast<int>(info.type)));
    return std::nullopt;
  }
  Allocation allocation{.runtime = this,
                        .base = reinterpret_cast<std::uintptr_t>(info.agentBaseAddress),
                        .length = info.sizeInBytes,
                        .context = agents_.gpus[*device].agent.handle,
                        .device = *device,
                        .rdma_capable = own,
                        .shareable = own && can_share(driver_)};
  ids_.identify(allocation);
  return allocation;
}

// Memory that another process shared may lie on a GPU that has no mapping of it here, or that is hidden.
std::optional<int> RocmRuntime::user_of(const void* address, std::optional<int> owner) const {
  hsa_amd_pointer_info_t info{};
  info.size = sizeof(info);
  std::uint32_t count = 0;
  hsa_agent_t* users = nullptr;
  if (driver_.hsa_amd_pointer_info(address, &info, std::malloc, &count, &users) != HSA_STATUS_SUCCESS)
    return owner;
  std::optional<int> first;
  for (const hsa_agent_t user : std::span(users, count)) {
    if (const auto index = agents_.index_of(user); index && (!first || index < first)) first = index;
  }
  std::free(users);
  return first ? first : owner;
}

Result<void*> RocmRuntime::allocate(int device, MemoryKind kind, std::size_t length) {
  if (kind != MemoryKind::device) return fail(UCS_ERR_UNSUPPORTED, "only HIP allocates managed memory");
  if (device < 0) device = last_device_;
  if (device < 0) return fail(UCS_ERR_NO_DEVICE, "HIP_VISIBLE_DEVICES hides every AMD GPU");
  if (device >= static_cast<int>(agents_.gpus.size()))
    return fail(UCS_ERR_NO_DEVICE, "there is no AMD GPU {}", device);
  const auto pool = agents_.vram_pool(device);
  SKUA_TRY(pool);
  void* address = nullptr;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_memory_pool_allocate, *pool, length, 0, &address));
  return address;
}

Result<std::unique_ptr<Mapping>> RocmRuntime::allocate_shareable(const Allocation& user, std::size_t length) {
  if (!can_share(driver_)) return Runtime::allocate_shareable(user, length);
  const auto start =
      allocate(user.device, MemoryKind::device, (length + kBlockBytes - 1) / kBlockBytes * kBlockBytes);
  SKUA_TRY(start);
  return std::unique_ptr<Mapping>(std::make_unique<OwnMemory>(*this, *start));
}

Result<> RocmRuntime::prepare_for_rdma(const Allocation& allocation) {
  // Only PCIe cards have the register, and no host has more than 64 of them.
  if (agents_.gpus[allocation.device].hdp_flush != nullptr)
    gpus_to_flush_ |= std::uint64_t{1} << allocation.device % 64;
  return {};
}

void RocmRuntime::flush_rdma_writes() {
  if (driver_.process.inherited()) return;
  for (std::uint64_t gpus = gpus_to_flush_; gpus != 0; gpus &= gpus - 1) {
    volatile std::uint32_t* flush = agents_.gpus[std::countr_zero(gpus)].hdp_flush;
    *flush = 1;
    [[maybe_unused]] const std::uint32_t arrived = *flush;  // a store to the GPU is posted
  }
}

Result<std::unique_ptr<Dmabuf>> RocmRuntime::export_dmabuf(const Allocation& allocation,
                                                           std::uintptr_t address, std::size_t length) {
  if (!allocation.rdma_capable) return fail(UCS_ERR_UNSUPPORTED, "this ROCm memory is not capable of RDMA");
  if (devices()[allocation.device].exports_dmabuf == false) {
    return fail(UCS_ERR_UNSUPPORTED, "this ROCm runtime or amdgpu driver exports no dma-bufs");
  }
  return export_range(driver_, allocation, address, length);
}

Result<SharedHandle> RocmRuntime::export_memory(const Allocation& allocation) {
  if (!allocation.shareable) return fail(UCS_ERR_UNSUPPORTED, "this ROCm memory cannot be shared");
  if (devices()[allocation.device].exports_dmabuf == false) return share_by_ipc_handle(driver_, allocation);
  return share_by_dmabuf(driver_, allocation);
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
  return rocm::create_queue(driver_, agent_of(destination), agent_of(source), Direction::to_device);
}

Result<> RocmRuntime::copy(const Allocation& allocation, Direction direction, void* host,
                           std::uintptr_t device, std::size_t length) {
  auto copied = copier_.copy(allocation, direction, static_cast<std::byte*>(host), device, length);
  // UCP aborts when a blocking copy fails, so try the runtime's own way. That takes VMM memory for the
  // host's.
  if (copied || allocation.kind == MemoryKind::vmm) return copied;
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

const Vendor kVendor = {.name = "rocm",
                        .device_type = UCS_MEMORY_TYPE_ROCM,
                        .managed_type = UCS_MEMORY_TYPE_ROCM_MANAGED,
                        .open = open,
                        .copy_device = "rocm_cpy",
                        .is_dormant = awaits_start,
                        .watch_allocations = watch_allocations};

}  // namespace skua::md::rocm
