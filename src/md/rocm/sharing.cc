#include "md/rocm/sharing.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "md/rocm/chunks.h"

namespace skua::md::rocm {
namespace {

// What SharedHandle::bytes hold.
struct Description {
  std::uint64_t by_ipc_handle;
  std::uint64_t offset;  // in the dma-buf
  hsa_amd_ipc_memory_t ipc_handle;
};
static_assert(sizeof(Description) <= sizeof(SharedHandle::bytes));

SharedHandle pack(const Description& description, FileDescriptor descriptor) {
  SharedHandle handle{.descriptor = std::move(descriptor)};
  std::memcpy(handle.bytes.data(), &description, sizeof description);
  return handle;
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

class AttachedMemory : public Mapping {
 public:
  explicit AttachedMemory(const Driver& driver) : driver_(driver) {}
  AttachedMemory(const AttachedMemory&) = delete;
  AttachedMemory& operator=(const AttachedMemory&) = delete;
  ~AttachedMemory() override {
    if (start_ != nullptr && !driver_.process.inherited()) driver_.hsa_amd_ipc_memory_detach(start_);
  }

  // Gives the length that is mapped.
  Result<std::size_t> open(hsa_agent_t gpu, const hsa_amd_ipc_memory_t& handle, std::size_t length) {
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_ipc_memory_attach, &handle, length, 1, &gpu, &start_));
    address = reinterpret_cast<std::uintptr_t>(start_);
    return driver_.pointer_info(start_).sizeInBytes;
  }

 private:
  const Driver& driver_;
  void* start_ = nullptr;
};

// VMM maps any dma-buf of amdgpu. So does hsa_amd_interop_map_buffer, but its unmapping leaves the range in
// ROCr's table, where it would hide part of a later allocation.
class MappedDmabuf : public Mapping {
 public:
  explicit MappedDmabuf(const Driver& driver) : driver_(driver) {}
  MappedDmabuf(const MappedDmabuf&) = delete;
  MappedDmabuf& operator=(const MappedDmabuf&) = delete;
  ~MappedDmabuf() override {
    if (driver_.process.inherited()) return;
    const std::lock_guard lock(vmm_handles_mutex);
    if (mapped_) driver_.hsa_amd_vmem_unmap(start_, size_);
    if (start_ != nullptr) driver_.hsa_amd_vmem_address_free(start_, size_);
    if (memory_.handle != 0) driver_.hsa_amd_vmem_handle_release(memory_);
  }

  Result<std::size_t> open(hsa_agent_t gpu, int dmabuf) {
    const off_t size = lseek(dmabuf, 0, SEEK_END);
    if (size < 0) return system_failure("measuring a peer's dma-buf", errno);
    size_ = size;
    std::unique_lock lock(vmm_handles_mutex);
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_vmem_import_shareable_handle, dmabuf, &memory_));
    SKUA_TRY(check_access(gpu));
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_vmem_address_reserve, &start_, size_, 0, 0));
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_vmem_map, start_, size_, 0, memory_, 0));
    lock.unlock();
    mapped_ = true;
    const hsa_amd_memory_access_desc_t access{HSA_ACCESS_PERMISSION_RW, gpu};
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_vmem_set_access, start_, size_, &access, 1));
    address = reinterpret_cast<std::uintptr_t>(start_);
    return size_;
  }

 private:
  // For a GPU without peer access amdgpu would move the owner's buffer to host memory.
  Result<> check_access(hsa_agent_t gpu) const {
    hsa_amd_memory_pool_t pool{};
    hsa_amd_memory_type_t type{};
    hsa_amd_memory_pool_access_t access{};
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_vmem_get_alloc_properties_from_handle, memory_, &pool, &type));
    SKUA_TRY(SKUA_DRIVER_CALL(driver_, hsa_amd_agent_memory_pool_get_info, gpu, pool,
                              HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS, &access));
    if (access != HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED) return {};
    return fail(UCS_ERR_UNSUPPORTED, "this AMD GPU has no peer access to the one that holds the memory");
  }

  const Driver& driver_;
  hsa_amd_vmem_alloc_handle_t memory_{};
  void* start_ = nullptr;
  std::size_t size_ = 0;
  bool mapped_ = false;
};

template <class Import, class... Handle>
Result<std::unique_ptr<Mapping>> map_shared(const Driver& driver, std::uint64_t offset, std::size_t length,
                                            const Handle&... handle) {
  auto mapping = std::make_unique<Import>(driver);
  const auto size = mapping->open(handle...);
  SKUA_TRY(size);
  // A copy beyond the mapping would be a GPU fault, which ends the process.
  if (offset > *size || length > *size - offset)
    return fail(UCS_ERR_INVALID_PARAM, "the peer shared less GPU memory than the {} bytes that it named",
                length);
  mapping->address += offset;
  return std::unique_ptr<Mapping>(std::move(mapping));
}

}  // namespace

Result<std::unique_ptr<Dmabuf>> export_range(const Driver& driver, const Allocation& allocation,
                                             std::uintptr_t address, std::size_t length) {
  auto exported = std::make_unique<ExportedRange>(driver);
  int descriptor = -1;
  if (allocation.kind != MemoryKind::vmm) {
    SKUA_TRY(SKUA_DRIVER_CALL(driver, hsa_amd_portable_export_dmabuf, reinterpret_cast<void*>(address),
                              length, &descriptor, &exported->offset));
  } else {
    exported->offset = address - allocation.base;
    if (exported->offset + length > allocation.length)
      return fail(UCS_ERR_UNSUPPORTED,
                  "the range spans VMM chunks, and ROCm exports each as a dma-buf of its own");
    const ChunkHandle chunk(driver, allocation.base);
    if (!chunk) return fail(UCS_ERR_INVALID_ADDR, "the VMM chunk is no longer mapped");
    const std::lock_guard lock(vmm_handles_mutex);
    SKUA_TRY(SKUA_DRIVER_CALL(driver, hsa_amd_vmem_export_shareable_handle, &descriptor, chunk.handle, 0));
  }
  exported->fd = descriptor;
  return std::unique_ptr<Dmabuf>(std::move(exported));
}

// The release that brought this call has all the others.
bool can_share(const Driver& driver) { return driver.hsa_amd_vmem_import_shareable_handle != nullptr; }

Result<SharedHandle> share_by_dmabuf(const Driver& driver, const Allocation& allocation) {
  const auto exported = export_range(driver, allocation, allocation.base, allocation.length);
  SKUA_TRY(exported);
  FileDescriptor descriptor(fcntl((*exported)->fd, F_DUPFD_CLOEXEC, 0));
  if (!descriptor) return system_failure("duplicating a dma-buf", errno);
  return pack({0, (*exported)->offset, {}}, std::move(descriptor));
}

Result<SharedHandle> share_by_ipc_handle(const Driver& driver, const Allocation& allocation) {
  Description description{1, 0, {}};
  SKUA_TRY(SKUA_DRIVER_CALL(driver, hsa_amd_ipc_memory_create, reinterpret_cast<void*>(allocation.base),
                            allocation.length, &description.ipc_handle));
  return pack(description, {});
}

Result<std::unique_ptr<Mapping>> import_shared(const Driver& driver, hsa_agent_t gpu,
                                               const SharedHandle& handle, std::size_t length) {
  if (!can_share(driver))
    return fail(UCS_ERR_UNSUPPORTED, "this ROCm runtime shares no memory between processes");
  Description description{};
  std::memcpy(&description, handle.bytes.data(), sizeof description);
  if (description.by_ipc_handle != 0)
    return map_shared<AttachedMemory>(driver, 0, length, gpu, description.ipc_handle, length);
  return map_shared<MappedDmabuf>(driver, description.offset, length, gpu, handle.descriptor.get());
}

}  // namespace skua::md::rocm
