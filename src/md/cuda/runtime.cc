#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>
#include <mutex>
#include <vector>

#include "base/background.h"
#include "base/file_descriptor.h"
#include "base/log.h"
#include "base/settings.h"
#include "md/cuda/contexts.h"
#include "md/cuda/driver.h"
#include "md/cuda/free_hooks.h"
#include "md/cuda/queue.h"
#include "md/cuda/sharing.h"
#include "md/cuda/vendor.h"
#include "md/gpu/blocking_copier.h"
#include "md/gpu/shared_pins.h"

namespace skua::md::cuda {
namespace {

// From here on, a blocking copy of pinned memory does without the bounce buffer.
constexpr std::size_t kLeastDirectBytes = std::size_t{64} << 10;

constexpr unsigned kMappingOverPcie = 1;  // CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE, from CUDA 12.8 on

class ExportedRange : public Dmabuf {
 public:
  ExportedRange(int descriptor, std::uint64_t first_byte) : owner_(descriptor) {
    fd = descriptor;
    offset = first_byte;
  }

 private:
  FileDescriptor owner_;
};

class RegisteredRange : public PinnedRange {
 public:
  RegisteredRange(std::shared_ptr<Resources> resources, void* host)
      : resources_(std::move(resources)), host_(host) {}
  RegisteredRange(const RegisteredRange&) = delete;
  RegisteredRange& operator=(const RegisteredRange&) = delete;

  ~RegisteredRange() override {
    const Driver& driver = resources_->driver;
    if (!resources_->context.alive(driver)) return;
    const ContextScope scope(driver, resources_->context.handle);
    resources_->gate.wait();
    driver.cuMemHostUnregister(host_);
  }

 private:
  std::shared_ptr<Resources> resources_;
  void* host_;
};

// What the driver says of a pointer first.
struct Identity {
  std::uint64_t id = 0;  // 0 for memory that is the CPU's to touch
  CUcontext owner = nullptr;
  bool on_host = false;
};

class CudaRuntime final : public Runtime {
 public:
  ~CudaRuntime() override { background::drain(); }  // work there may still call the driver

  Result<> open();

  std::string driver_version() const override {
    return fmt::format("{}.{}", driver_.version / 1000, driver_.version % 1000 / 10);
  }
  std::span<const Device> devices() const override { return devices_; }
  std::optional<Allocation> classify(const void* address) override;
  std::uint64_t allocation_id(const void* address) override { return identify(address).id; }
  Result<void*> allocate(int device, MemoryKind kind, std::size_t length) override;
  Result<> free(void* address) override;
  void hook_frees() override { cuda::hook_frees(driver_); }
  Result<> prepare_for_rdma(const Allocation& allocation) override;
  Result<std::unique_ptr<Dmabuf>> export_dmabuf(const Allocation& allocation, std::uintptr_t address,
                                                std::size_t length) override {
    return export_range(allocation, address, length, 0);
  }
  Result<std::unique_ptr<Dmabuf>> export_pcie_dmabuf(const Allocation& allocation, std::uintptr_t address,
                                                     std::size_t length) override {
    return export_range(allocation, address, length, kMappingOverPcie);
  }
  Result<std::unique_ptr<PinnedRange>> pin(const Allocation& user, void* host, std::size_t length) override;
  Result<std::unique_ptr<CopyQueue>> create_queue(const Allocation& user, Direction direction) override;
  Result<std::unique_ptr<CopyQueue>> create_device_queue(const Allocation& destination,
                                                         const Allocation& source) override;
  Result<> copy(const Allocation& allocation, Direction direction, void* host, std::uintptr_t device,
                std::size_t length) override;
  Result<SharedHandle> export_memory(const Allocation& allocation) override;
  Result<std::unique_ptr<Mapping>> import_memory(const Allocation& user, const SharedHandle& handle,
                                                 std::size_t length) override;
  Result<std::unique_ptr<Mapping>> allocate_shareable(const Allocation& user, std::size_t length) override;
  Result<> check_peer_access(int device, const DeviceId& peer) override;

 private:
  Result<Device> describe(CUdevice handle) const;
  void prepare_context();
  Result<> set_sync_memops() const;
  Result<std::unique_ptr<Dmabuf>> export_range(const Allocation& allocation, std::uintptr_t address,
                                               std::size_t length, unsigned flags);
  Identity identify(const void* address) const;
  void find_context(std::uintptr_t address, const Identity& identity, Allocation& allocation);
  bool is_vmm(const void* address) const;
  void narrow_to_chunk(const void* address, Allocation& allocation) const;
  std::shared_ptr<Resources> resources_of(Context context);
  Result<std::shared_ptr<Resources>> resources_for(const Allocation& user);
  bool is_pinned(void* host, std::size_t length) const;
  Result<std::unique_ptr<PinnedRange>> register_host(const Allocation& user, void* host, std::size_t length);

  Driver driver_;
  bool may_load_kernel_ = Settings::read().copy_kernel;
  std::vector<CUdevice> gpus_;
  std::vector<Device> devices_;
  std::unique_ptr<Contexts> contexts_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Resources>> resources_;
  SharedPins pins_;
  BlockingCopier copier_;
};

Result<> CudaRuntime::open() {
  SKUA_TRY(driver_.load());
  const CUresult started = driver_.cuInit(0);
  int count = 0;
  if (started != CUDA_ERROR_NO_DEVICE) {
    SKUA_TRY(driver_.check("cuInit", started));
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuDeviceGetCount, &count));
  }
  if (count == 0) return fail(UCS_ERR_NO_DEVICE, "no NVIDIA GPU");
  gpus_.resize(count);
  for (int index = 0; index < count; ++index) {
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuDeviceGet, &gpus_[index], index));
    auto device = describe(gpus_[index]);
    SKUA_TRY(device);
    devices_.push_back(std::move(*device));
  }
  contexts_ = std::make_unique<Contexts>(driver_, gpus_);
  prepare_context();
  return {};
}

// These steps wait for kernels, and setting the flag can deadlock with a launch in another thread. So a
// context that is in use already takes them now, and not during a transfer.
void CudaRuntime::prepare_context() {
  const auto context = contexts_->for_allocating_on(-1);
  if (!context) return;
  const ContextScope scope(driver_, context->handle);
  if (!scope) return;
  if (const Result<> set = set_sync_memops(); !set) log::report(set.error(), log::Level::debug);
  resources_of(*context)->prepare();
}

std::shared_ptr<Resources> CudaRuntime::resources_of(Context context) {
  const std::lock_guard lock(mutex_);
  for (const auto& resources : resources_) {
    if (resources->context.id == context.id) return resources;
  }
  std::erase_if(resources_, [this](const auto& old) { return !old->context.alive(driver_); });
  return resources_.emplace_back(std::make_shared<Resources>(driver_, context, may_load_kernel_));
}

// Only work on memory that no context reaches makes a new one.
Result<std::shared_ptr<Resources>> CudaRuntime::resources_for(const Allocation& user) {
  if (user.context_handle != nullptr) return resources_of(context_of(user));
  const auto context = contexts_->on(user.device);
  SKUA_TRY(context);
  return resources_of(*context);
}

Result<Device> CudaRuntime::describe(CUdevice handle) const {
  const auto at_least = [&](CUdevice_attribute attribute, int least) -> std::optional<bool> {
    int value = 0;
    if (driver_.cuDeviceGetAttribute(&value, attribute, handle) != CUDA_SUCCESS) return std::nullopt;
    return value >= least;
  };
  std::array<char, 256> text{};
  Device device;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuDeviceGetName, text.data(), text.size() - 1, handle));
  device.name = text.data();
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuDeviceGetPCIBusId, text.data(), text.size() - 1, handle));
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  device.pci_address = text.data();
  CUuuid uuid{};
  SKUA_TRY(
      SKUA_DRIVER_CALL(driver_, cuDeviceGetUuid_v2, &uuid, handle));  // this form tells MIG instances apart
  std::memcpy(device.id.data(), uuid.bytes, device.id.size());
  device.supports_rdma = at_least(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, 1);
  device.exports_dmabuf = driver_.cuMemGetHandleForAddressRange == nullptr
                              ? false
                              : at_least(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 1);
  device.rdma_writes_need_flush =
      !at_least(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER)
           .value_or(false);
#if CUDA_VERSION >= 12030
  device.is_time_sliced = at_least(CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 1) == false;
#endif
  return device;
}

std::optional<Allocation> CudaRuntime::classify(const void* address) {
  const Identity identity = identify(address);
  if (identity.id == 0) return std::nullopt;
  Allocation allocation{.runtime = this, .id = identity.id};
  CUmemoryPool pool = nullptr;
  unsigned managed = 0;
  unsigned rdma_capable = 0;
  unsigned has_legacy_handle = 0;
  std::uint64_t handle_types = 0;
  if (!ask(driver_, address, Question{CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, static_cast<void*>(&pool)},
           Question{CU_POINTER_ATTRIBUTE_IS_MANAGED, &managed},
           Question{CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, &rdma_capable},
           Question{CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, &has_legacy_handle},
           Question{CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, &handle_types},
           Question{CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, &allocation.device},
           Question{CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, &allocation.base},
           Question{CU_POINTER_ATTRIBUTE_RANGE_SIZE, &allocation.length})) {
    return std::nullopt;
  }
  allocation.device = std::clamp(allocation.device, 0, static_cast<int>(devices_.size()) - 1);
  if (managed != 0) {
    allocation.kind = MemoryKind::managed;
  } else if (pool != nullptr || identity.owner == nullptr) {
    // A graph's allocations name no pool, yet are no more fit for export than a pool's.
    allocation.kind = pool == nullptr && is_vmm(address) ? MemoryKind::vmm : MemoryKind::pool;
  }
  const bool stays_put = allocation.kind == MemoryKind::device || allocation.kind == MemoryKind::vmm;
  allocation.rdma_capable = rdma_capable != 0 && stays_put;
  allocation.shareable = allocation.kind == MemoryKind::device
                             ? has_legacy_handle != 0
                             : managed == 0 && (handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0;
  if (identity.on_host) allocation.shareable = allocation.rdma_capable = false;
  find_context(reinterpret_cast<std::uintptr_t>(address), identity, allocation);
  allocation.context |= stays_put ? 0 : managed != 0 ? kNoStreamWrites | kMigrates : kNoStreamWrites;
  if (allocation.kind == MemoryKind::vmm) narrow_to_chunk(address, allocation);
  return allocation;
}

// VMM memory that lies on the host is closed to the CPU unless that was granted access, and cuMemGetAccess
// may claim so wrongly. It therefore counts as GPU memory, as it does with UCX's own domain.
Identity CudaRuntime::identify(const void* address) const {
  unsigned type = 0;
  unsigned long long id = 0;
  CUcontext owner = nullptr;
  if (driver_.process.inherited() ||
      !ask(driver_, address, Question{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, &type},
           Question{CU_POINTER_ATTRIBUTE_BUFFER_ID, &id},
           Question{CU_POINTER_ATTRIBUTE_CONTEXT, static_cast<void*>(&owner)})) {
    return {};
  }
  const bool on_host = type == CU_MEMORYTYPE_HOST;
  const bool for_gpus = on_host ? owner == nullptr && is_vmm(address)
                                : type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED;
  return {for_gpus ? id + 1 : 0, owner, on_host};
}

// Without a context it is GPU memory all the same, and the copies will make one or say what is wrong.
void CudaRuntime::find_context(std::uintptr_t address, const Identity& identity, Allocation& allocation) {
  const auto context = identity.owner != nullptr
                           ? Context::identify(driver_, identity.owner)
                           : contexts_->for_memory_at(address, identity.on_host ? -1 : allocation.device);
  if (!context) log::diag("cuda: {}", context.error().message);
  allocation.context_handle = context ? context->handle : nullptr;
  const std::uint64_t id =
      allocation.context_handle != nullptr ? context->id : ~std::uint64_t{0} - allocation.device;
  allocation.context = id << kContextShift;
}

bool CudaRuntime::is_vmm(const void* address) const {
  CUmemGenericAllocationHandle handle = 0;
  if (driver_.cuMemRetainAllocationHandle(&handle, const_cast<void*>(address)) != CUDA_SUCCESS) return false;
  driver_.cuMemRelease(handle);
  return true;
}

// The range attributes cover a whole reservation, mapped or not. The mapping's are missing before CUDA 11.7.
void CudaRuntime::narrow_to_chunk(const void* address, Allocation& allocation) const {
  CUdeviceptr base = reinterpret_cast<CUdeviceptr>(address);
  std::size_t length = 1;
  if (driver_.version >= 11070) {
    ask(driver_, address, Question{CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, &base},
        Question{CU_POINTER_ATTRIBUTE_MAPPING_SIZE, &length});
  } else {
    const ContextScope scope(driver_, context_of(allocation).handle);
    driver_.cuMemGetAddressRange(&base, &length, base);
  }
  allocation.base = base;
  allocation.length = length;
}

Result<void*> CudaRuntime::allocate(int device, MemoryKind kind, std::size_t length) {
  const auto context = contexts_->for_allocating_on(device);
  SKUA_TRY(context);
  const ContextScope scope(driver_, context->handle);
  SKUA_TRY(scope);
  CUdeviceptr address = 0;
  SKUA_TRY(kind == MemoryKind::managed
               ? SKUA_DRIVER_CALL(driver_, cuMemAllocManaged, &address, length, CU_MEM_ATTACH_GLOBAL)
               : SKUA_DRIVER_CALL(driver_, cuMemAlloc, &address, length));
  return reinterpret_cast<void*>(address);
}

Result<> CudaRuntime::free(void* address) {
  if (driver_.process.inherited()) return {};
  const auto allocation = classify(address);
  const RelaxedCapture relaxed(driver_);
  std::optional<ContextScope> scope;  // the call is worth a try in any context
  if (allocation && allocation->context_handle != nullptr)
    scope.emplace(driver_, context_of(*allocation).handle);
  return SKUA_DRIVER_CALL(driver_, cuMemFree, reinterpret_cast<CUdeviceptr>(address));
}

Result<> CudaRuntime::prepare_for_rdma(const Allocation& allocation) {
  if (allocation.context_handle == nullptr) return {};  // no context, so no copy of the application's
  const ContextScope scope(driver_, context_of(allocation).handle);
  SKUA_TRY(scope);
  if (allocation.kind == MemoryKind::device || allocation.kind == MemoryKind::managed) {
    const unsigned on = 1;
    return SKUA_DRIVER_CALL(driver_, cuPointerSetAttribute, &on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                            allocation.base);
  }
  return set_sync_memops();
}

// For all memory, in the current context.
Result<> CudaRuntime::set_sync_memops() const {
  if (driver_.cuCtxSetFlags == nullptr) {
    return fail(UCS_ERR_UNSUPPORTED, "RDMA on VMM memory needs the driver of CUDA 12.1 or later");
  }
  unsigned flags = 0;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuCtxGetFlags, &flags));
  if ((flags & CU_CTX_SYNC_MEMOPS) != 0) return {};
  return SKUA_DRIVER_CALL(driver_, cuCtxSetFlags, flags | CU_CTX_SYNC_MEMOPS);
}

Result<std::unique_ptr<Dmabuf>> CudaRuntime::export_range(const Allocation& allocation,
                                                          std::uintptr_t address, std::size_t length,
                                                          unsigned flags) {
  // Not left to the driver to refuse: some kinds of memory crash it.
  if (!allocation.rdma_capable) return fail(UCS_ERR_UNSUPPORTED, "this CUDA memory is not capable of RDMA");
  if (devices_[allocation.device].exports_dmabuf == false) {
    return fail(UCS_ERR_UNSUPPORTED, "the driver exports no dma-bufs for this GPU");
  }
  const auto resources = resources_for(allocation);
  SKUA_TRY(resources);
  const ContextScope scope(driver_, (*resources)->context.handle);
  SKUA_TRY(scope);
  const std::uintptr_t page = sysconf(_SC_PAGESIZE);
  const std::uintptr_t start = address / page * page;
  const std::uintptr_t end = (address + length + page - 1) / page * page;
  int descriptor = -1;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuMemGetHandleForAddressRange, &descriptor, start, end - start,
                            CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, flags));
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  return std::unique_ptr<Dmabuf>(std::make_unique<ExportedRange>(descriptor, address - start));
}

Result<std::unique_ptr<PinnedRange>> CudaRuntime::pin(const Allocation& user, void* host,
                                                      std::size_t length) {
  // A pin ends with the context that made it.
  return pins_.share(
      host, length, [&] { return register_host(user, host, length); },
      [&] { return is_pinned(host, length); });
}

bool CudaRuntime::is_pinned(void* host, std::size_t length) const {
  unsigned type = 0;
  std::uintptr_t base = 0;
  std::size_t size = 0;
  const auto address = reinterpret_cast<std::uintptr_t>(host);
  return ask(driver_, host, Question{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, &type},
             Question{CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, &base},
             Question{CU_POINTER_ATTRIBUTE_RANGE_SIZE, &size}) &&
         type == CU_MEMORYTYPE_HOST && base <= address && address + length <= base + size;
}

Result<std::unique_ptr<PinnedRange>> CudaRuntime::register_host(const Allocation& user, void* host,
                                                                std::size_t length) {
  const auto resources = resources_for(user);
  SKUA_TRY(resources);
  const ContextScope scope(driver_, (*resources)->context.handle);
  SKUA_TRY(scope);
  std::unique_ptr<PinnedRange> range;
  if (is_pinned(host, length)) {
    range = std::make_unique<PinnedRange>();
  } else {
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuMemHostRegister, host, length,
                              CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
    range = std::make_unique<RegisteredRange>(*resources, host);
  }
  range->gpu_address = reinterpret_cast<std::uintptr_t>(host);  // copies take the host's own address
  return range;
}

Result<std::unique_ptr<CopyQueue>> CudaRuntime::create_queue(const Allocation& user, Direction direction) {
  const auto resources = resources_for(user);
  SKUA_TRY(resources);
  Strategy strategy{.shares_fences = !devices()[user.device].is_time_sliced,
                    .kernel = may_load_kernel_ && (user.context & kMigrates) == 0};
  if ((user.context & kNoStreamWrites) != 0) strategy.max_word_bytes = 0;
  return cuda::create_queue(*resources, direction, strategy);
}

Result<std::unique_ptr<CopyQueue>> CudaRuntime::create_device_queue(const Allocation& destination,
                                                                    const Allocation& source) {
  const auto resources = resources_for(destination);
  SKUA_TRY(resources);
  return cuda::create_device_queue(*resources, destination, source);
}

Result<SharedHandle> CudaRuntime::export_memory(const Allocation& allocation) {
  const auto resources = resources_for(allocation);
  SKUA_TRY(resources);
  return cuda::export_memory(**resources, allocation);
}

Result<std::unique_ptr<Mapping>> CudaRuntime::import_memory(const Allocation& user,
                                                            const SharedHandle& handle, std::size_t length) {
  const auto resources = resources_for(user);
  SKUA_TRY(resources);
  return cuda::import_memory(*resources, user, handle, length);
}

Result<std::unique_ptr<Mapping>> CudaRuntime::allocate_shareable(const Allocation& user, std::size_t length) {
  const auto resources = resources_for(user);
  SKUA_TRY(resources);
  return cuda::allocate_shareable(*resources, length);
}

Result<> CudaRuntime::check_peer_access(int device, const DeviceId& peer) {
  const auto other = std::ranges::find(devices_, peer, &Device::id);
  if (other == devices_.end() || other == devices_.begin() + device) return {};
  int possible = 0;
  SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuDeviceCanAccessPeer, &possible, gpus_[device],
                            gpus_[other - devices_.begin()]));
  if (possible != 0) return {};
  return fail(UCS_ERR_UNREACHABLE,
              "the GPU at {} has no peer access to the one at {} (see nvidia-smi topo -p2p r)",
              devices_[device].pci_address, other->pci_address);
}

Result<> CudaRuntime::copy(const Allocation& allocation, Direction direction, void* host,
                           std::uintptr_t device, std::size_t length) {
  const bool direct = length >= kLeastDirectBytes && is_pinned(host, length);
  if (!direct && copier_.copy(allocation, direction, static_cast<std::byte*>(host), device, length))
    return {};
  // UCP aborts when a blocking copy fails, so this way serves pageable memory too.
  const auto resources = resources_for(allocation);
  SKUA_TRY(resources);
  const ContextScope scope(driver_, (*resources)->context.handle);
  SKUA_TRY(scope);
  CUstream stream = (*resources)->take_stream().first;
  auto copied = driver_.start_copy({static_cast<std::byte*>(host), 0, device, length}, direction, stream);
  if (copied) copied = SKUA_DRIVER_CALL(driver_, cuStreamSynchronize, stream);
  (*resources)->put_back(stream, !copied);
  if (copied) return copied;
  // The last resort may wait for the application's kernels.
  const CUresult last = direction == Direction::to_device ? driver_.cuMemcpyHtoD(device, host, length)
                                                          : driver_.cuMemcpyDtoH(host, device, length);
  if (last != CUDA_SUCCESS) return copied;
  return SKUA_DRIVER_CALL(driver_, cuStreamSynchronize, CU_STREAM_LEGACY);
}

Result<std::unique_ptr<Runtime>> open() {
  auto runtime = std::make_unique<CudaRuntime>();
  SKUA_TRY(runtime->open());
  return std::unique_ptr<Runtime>(std::move(runtime));
}

}  // namespace

const Vendor kVendor = {"cuda", UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_CUDA_MANAGED, open, "cuda", true};

}  // namespace skua::md::cuda
