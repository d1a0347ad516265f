#include "md/cuda/sharing.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>

#include "base/random.h"

namespace skua::md::cuda {
namespace {

constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// The bytes of a SharedHandle.
struct Handle {
  std::uint64_t process;
  std::uint64_t base;
  std::uint64_t length;
  std::uint64_t id;
  MemoryKind kind;
  union {
    CUipcMemHandle legacy;
    CUmemPoolPtrExportData pooled;
  };
};
static_assert(sizeof(Handle) <= sizeof SharedHandle::bytes);

// A process id alone is not unique among containers.
std::uint64_t this_process() {
  static const std::uint64_t bits = random_bits();
  return bits + getpid();
}

void* as_pointer(const FileDescriptor& descriptor) {
  return reinterpret_cast<void*>(static_cast<std::intptr_t>(descriptor.get()));
}

// For the GPU of the current context.
Result<CUmemAccessDesc> full_access(const Driver& driver) {
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  SKUA_TRY(SKUA_DRIVER_CALL(driver, cuCtxGetDevice, &access.location.id));
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return access;
}

class DriverMapping : public Mapping {
 public:
  explicit DriverMapping(std::shared_ptr<Resources> resources)
      : resources_(std::move(resources)), driver_(resources_->driver), context_(resources_->context) {}
  DriverMapping(const DriverMapping&) = delete;
  DriverMapping& operator=(const DriverMapping&) = delete;

 protected:
  std::shared_ptr<Resources> resources_;
  const Driver& driver_;
  Context context_;
};

class LegacyMapping final : public DriverMapping {
 public:
  using DriverMapping::DriverMapping;

  ~LegacyMapping() override {
    if (address == 0 || !context_.alive(driver_)) return;
    const ContextScope scope(driver_, context_.handle);
    resources_->gate.wait();
    driver_.cuIpcCloseMemHandle(address);
  }

  Result<> open(const CUipcMemHandle& handle) {
    CUdeviceptr mapped = 0;
    SKUA_TRY(
        SKUA_DRIVER_CALL(driver_, cuIpcOpenMemHandle, &mapped, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    address = mapped;
    return {};
  }
};

// VMM and pool memory belong to no context, and so must be released even after ours has ended.
class VmmMapping final : public DriverMapping {
 public:
  using DriverMapping::DriverMapping;

  ~VmmMapping() override {
    if (address == 0 || driver_.process.inherited()) return;
    const RelaxedCapture relaxed(driver_);
    if (mapped_) driver_.cuMemUnmap(address, length_);
    driver_.cuMemAddressFree(address, length_);
  }

  // Releases `physical`, which the mapping then keeps alive.
  Result<> open(CUmemGenericAllocationHandle physical, std::size_t length, const CUmemAccessDesc& access) {
    auto mapped = map(physical, length);
    driver_.cuMemRelease(physical);
    SKUA_TRY(mapped);
    return SKUA_DRIVER_CALL(driver_, cuMemSetAccess, address, length, &access, 1);
  }

 private:
  Result<> map(CUmemGenericAllocationHandle physical, std::size_t length) {
    CUdeviceptr reserved = 0;
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuMemAddressReserve, &reserved, length, 0, 0, 0));
    address = reserved;
    length_ = length;
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuMemMap, address, length, 0, physical, 0));
    mapped_ = true;
    return {};
  }

  std::size_t length_ = 0;
  bool mapped_ = false;
};

// The driver counts the imports of neither a pool nor a pointer. A second one gives the same handle or
// address, the first cuMemFree ends both, and cuMemPoolDestroy fails while any pointer is left.
struct PoolImports {
  struct Import {
    std::uint64_t id;
    std::size_t users = 0;
  };

  static PoolImports& all() {
    static auto& imports = *new PoolImports;  // outlives every exit handler
    return imports;
  }

  std::mutex mutex;
  std::map<CUdeviceptr, Import> by_address;
};

class PoolMapping final : public DriverMapping {
 public:
  using DriverMapping::DriverMapping;

  ~PoolMapping() override {
    if (address == 0 || driver_.process.inherited()) return;
    const RelaxedCapture relaxed(driver_);
    std::optional<ContextScope> scope;
    if (context_.alive(driver_)) scope.emplace(driver_, context_.handle);
    PoolImports& imports = PoolImports::all();
    const std::lock_guard lock(imports.mutex);
    if (--imports.by_address[address].users != 0) return;
    imports.by_address.erase(address);
    driver_.cuMemFree(address);
    driver_.cuMemPoolDestroy(pool_);
  }

  Result<> open(const FileDescriptor& pool, Handle handle, const CUmemAccessDesc& access) {
    PoolImports& imports = PoolImports::all();
    const std::lock_guard lock(imports.mutex);
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, cuMemPoolImportFromShareableHandle, &pool_, as_pointer(pool),
                              kDescriptor, 0));
    CUdeviceptr mapped = 0;
    auto opened = SKUA_DRIVER_CALL(driver_, cuMemPoolSetAccess, pool_, &access, 1);
    if (opened) opened = SKUA_DRIVER_CALL(driver_, cuMemPoolImportPointer, &mapped, pool_, &handle.pooled);
    if (!opened) {
      driver_.cuMemPoolDestroy(pool_);
      return opened;
    }
    auto& import = imports.by_address.try_emplace(mapped, PoolImports::Import{handle.id}).first->second;
    if (import.id != handle.id)
      return fail(UCS_ERR_BUSY, "an older allocation of the pool is still mapped there");
    ++import.users;
    address = mapped;
    return {};
  }

 private:
  CUmemoryPool pool_ = nullptr;
};

template <class Kind, class... Arguments>
Result<std::unique_ptr<Mapping>> open(const std::shared_ptr<Resources>& resources, Arguments&&... arguments) {
  auto mapping = std::make_unique<Kind>(resources);
  SKUA_TRY(mapping->open(std::forward<Arguments>(arguments)...));
  return std::unique_ptr<Mapping>(std::move(mapping));
}

// The driver opens no legacy handle in the process that made it, where the memory has an address already.
Result<std::unique_ptr<Mapping>> find_own(const Allocation& user, const Handle& handle) {
  const auto own = user.runtime->classify(reinterpret_cast<void*>(handle.base));
  if (!own || own->id != handle.id) return fail(UCS_ERR_INVALID_ADDR, "the shared GPU memory has been freed");
  if (context_of(*own).id != context_of(user).id)
    return fail(UCS_ERR_UNSUPPORTED, "CUDA does not map one context's memory for another within a process");
  auto mapping = std::make_unique<Mapping>();
  mapping->address = handle.base;
  return mapping;
}

Result<> export_chunk(const Driver& driver, const Allocation& allocation, int& descriptor) {
  CUmemGenericAllocationHandle physical = 0;
  SKUA_TRY(SKUA_DRIVER_CALL(driver, cuMemRetainAllocationHandle, &physical,
                            reinterpret_cast<void*>(allocation.base)));
  auto exported =
      SKUA_DRIVER_CALL(driver, cuMemExportToShareableHandle, &descriptor, physical, kDescriptor, 0);
  driver.cuMemRelease(physical);
  return exported;
}

Result<> export_pooled(const Driver& driver, const Allocation& allocation, Handle& handle, int& descriptor) {
  CUmemoryPool pool = nullptr;
  SKUA_TRY(SKUA_DRIVER_CALL(driver, cuPointerGetAttribute, static_cast<void*>(&pool),
                            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, allocation.base));
  SKUA_TRY(SKUA_DRIVER_CALL(driver, cuMemPoolExportToShareableHandle, &descriptor, pool, kDescriptor, 0));
  return SKUA_DRIVER_CALL(driver, cuMemPoolExportPointer, &handle.pooled, allocation.base);
}

}  // namespace

Result<SharedHandle> export_memory(const Resources& resources, const Allocation& allocation) {
  const Driver& driver = resources.driver;
  if (!allocation.shareable) return fail(UCS_ERR_UNSUPPORTED, "CUDA does not share this kind of memory");
  const ContextScope scope(driver, resources.context.handle);
  SKUA_TRY(scope);
  Handle handle;
  std::memset(&handle, 0, sizeof handle);  // its padding travels too
  handle.process = this_process();
  handle.base = allocation.base;
  handle.length = allocation.length;
  handle.id = allocation.id;
  handle.kind = allocation.kind;
  int descriptor = -1;
  const Result<> exported =
      allocation.kind == MemoryKind::vmm ? export_chunk(driver, allocation, descriptor)
      : allocation.kind == MemoryKind::pool
          ? export_pooled(driver, allocation, handle, descriptor)
          : SKUA_DRIVER_CALL(driver, cuIpcGetMemHandle, &handle.legacy, allocation.base);
  SharedHandle shared{.descriptor = FileDescriptor(descriptor)};
  SKUA_TRY(exported);
  if (shared.descriptor) fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  std::memcpy(shared.bytes.data(), &handle, sizeof handle);
  return shared;
}

Result<std::unique_ptr<Mapping>> import_memory(const std::shared_ptr<Resources>& resources,
                                               const Allocation& user, const SharedHandle& shared,
                                               std::size_t length) {
  Handle handle{};
  std::memcpy(&handle, shared.bytes.data(), sizeof handle);
  const bool by_descriptor = handle.kind == MemoryKind::vmm || handle.kind == MemoryKind::pool;
  if (length == 0 || length > handle.length ||
      (by_descriptor ? !shared.descriptor : handle.kind != MemoryKind::device))
    return fail(UCS_ERR_INVALID_PARAM, "the handle does not describe {} bytes of CUDA memory", length);
  const Driver& driver = resources->driver;
  const ContextScope scope(driver, resources->context.handle);
  SKUA_TRY(scope);
  const auto access = full_access(driver);
  SKUA_TRY(access);
  if (handle.kind == MemoryKind::vmm) {
    CUmemGenericAllocationHandle physical = 0;
    SKUA_TRY(SKUA_DRIVER_CALL(driver, cuMemImportFromShareableHandle, &physical,
                              as_pointer(shared.descriptor), kDescriptor));
    return open<VmmMapping>(resources, physical, handle.length, *access);
  }
  if (handle.process == this_process()) return find_own(user, handle);
  if (handle.kind == MemoryKind::pool)
    return open<PoolMapping>(resources, shared.descriptor, handle, *access);
  return open<LegacyMapping>(resources, handle.legacy);
}

// VMM memory, because it lasts until its last importer has gone, even within one process.
Result<std::unique_ptr<Mapping>> allocate_shareable(const std::shared_ptr<Resources>& resources,
                                                    std::size_t length) {
  const Driver& driver = resources->driver;
  const ContextScope scope(driver, resources->context.handle);
  SKUA_TRY(scope);
  const auto access = full_access(driver);
  SKUA_TRY(access);
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kDescriptor;
  properties.location = access->location;
  std::size_t granule = 0;
  SKUA_TRY(SKUA_DRIVER_CALL(driver, cuMemGetAllocationGranularity, &granule, &properties,
                            CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  length = (length + granule - 1) / granule * granule;
  CUmemGenericAllocationHandle physical = 0;
  SKUA_TRY(SKUA_DRIVER_CALL(driver, cuMemCreate, &physical, length, &properties, 0));
  return open<VmmMapping>(resources, physical, length, *access);
}

}  // namespace skua::md::cuda
