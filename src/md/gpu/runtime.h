#pragma once

#include <ucs/memory/memory_type.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/file_descriptor.h"
#include "base/result.h"

// Everything that skua asks of a GPU vendor. A Runtime may be called from any thread, whatever its
// current context, and leaves that as it found it.
namespace skua::md {

// Names a GPU, or a partition of one, in every process of a host, whichever GPUs each may see.
using DeviceId = std::array<std::uint8_t, 16>;

// What a driver says of one GPU. An empty optional is a question that it did not answer.
struct Device {
  std::string name;
  std::string pci_address;  // as in sysfs: "0000:03:00.0"
  std::optional<bool> exports_dmabuf;
  std::optional<bool> supports_rdma;
  bool rdma_writes_need_flush = true;  // a kernel may miss a NIC's writes until the NIC reads them back
  DeviceId id{};
  bool unified_memory = false;  // it has no memory but the host's, as an MI300A
  bool is_time_sliced = false;  // processes that share it run their kernels in turns
};

enum class MemoryKind : std::uint8_t { device, vmm, pool, managed };

class Runtime;

// One allocation of GPU memory; under VMM, one mapped chunk of possibly many.
struct Allocation {
  Runtime* runtime = nullptr;
  std::uintptr_t base = 0;
  std::size_t length = 0;
  std::uint64_t id = 0;       // never reused, never 0
  std::uint64_t context = 0;  // equal for allocations that one CopyQueue can serve
  int device = 0;             // index into Runtime::devices()
  MemoryKind kind = MemoryKind::device;
  bool rdma_capable = false;       // may be exported, or handed to a peer-memory client
  void* context_handle = nullptr;  // the vendor's own
  bool shareable = false;          // of a kind that export_memory() takes
};

// What another process of the host needs to map an allocation.
struct SharedHandle {
  std::array<std::byte, 128> bytes{};  // the vendor's own
  FileDescriptor descriptor;           // where the vendor shares through one
};

// GPU memory that processes share, mapped here until the object goes. The destructor may wait for kernels.
class Mapping {
 public:
  virtual ~Mapping() = default;

  std::uintptr_t address = 0;  // of the allocation's first byte
};

// An exported range. The descriptor is closed, in the vendor's way, with the object.
class Dmabuf {
 public:
  virtual ~Dmabuf() = default;

  int fd = -1;
  std::uint64_t offset = 0;  // of the first byte that was asked for
};

// Host memory that copy engines can reach, until the object goes.
class PinnedRange {
 public:
  virtual ~PinnedRange() = default;

  std::uintptr_t gpu_address = 0;  // of its first byte, as the GPU sees it
};

enum class Direction : std::uint8_t { to_host, to_device };

struct Copy {
  std::byte* host;  // inside a PinnedRange
  std::uintptr_t host_on_gpu;
  std::uintptr_t device;
  std::size_t length;  // not 0
};

// Asynchronous copies in one direction, for one thread at a time. The destructor waits for them.
class CopyQueue {
 public:
  static constexpr std::size_t kMaxBatch = 64;     // copies in a batch
  static constexpr std::size_t kMaxInFlight = 32;  // unfinished batches

  virtual ~CopyQueue() = default;

  // The most copies in a batch: kMaxBatch or more. It may grow.
  virtual std::size_t max_batch() const { return kMaxBatch; }

  // Starts a batch, whose copies run in any order. After an error none of them is running, and the
  // batch does not count.
  virtual Result<> submit(std::span<const Copy> batch) = 0;

  // A batch that moves nothing of the caller's, and waits on the GPU as any other would.
  virtual bool takes_probes() const { return false; }
  virtual bool submit_probe() { return false; }

  // How many batches have finished since the queue was made, counted in order, with all their bytes in
  // place. Cheap enough to spin on. An error ends every unfinished batch, and the queue.
  virtual Result<std::uint64_t> finished() = 0;
};

using FreeListener = void (*)(const Allocation& allocation);

class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual std::string driver_version() const = 0;
  virtual std::span<const Device> devices() const = 0;

  // Empty for host memory, pinned or not, and for other vendors' memory.
  virtual std::optional<Allocation> classify(const void* address) = 0;

  // The id of the allocation that now holds `address`, or 0. Cheaper than classify().
  virtual std::uint64_t allocation_id(const void* address) = 0;

  // A `device` below 0 is the calling thread's own. `kind` is device or managed.
  virtual Result<void*> allocate(int device, MemoryKind kind, std::size_t length) = 0;
  virtual Result<> free(void* address) = 0;

  // Whether managed memory differs from host memory here, and can be allocated.
  virtual bool has_managed_memory() const { return true; }

  // Has `listener` called before the memory of any allocation that classify() has seen is released.
  // False where the driver does not tell.
  virtual bool report_frees_to(FreeListener /*listener*/) { return false; }

  // From now on ucx::watch_gpu_frees() hears of all frees, if that can be had. Where UCX has no hooks for
  // this vendor, the first call installs some, which may take 150 ms.
  virtual void hook_frees() {}

  // Must precede RDMA on either zero-copy route. It makes the application's synchronous copies really so.
  virtual Result<> prepare_for_rdma(const Allocation& allocation) = 0;

  // Lets kernels see what a NIC has written, on GPUs where a read behind the write is not enough.
  virtual void flush_rdma_writes() {}

  // Whether one dma-buf can hold several VMM chunks.
  virtual bool exports_across_chunks() const { return true; }

  // The range starts in `allocation`, which is rdma_capable. Under VMM it may span further chunks.
  virtual Result<std::unique_ptr<Dmabuf>> export_dmabuf(const Allocation& allocation, std::uintptr_t address,
                                                        std::size_t length) = 0;

  // The same, mapped over PCIe where the GPU has a faster link to the processor too. Only a NIC's Data Direct
  // function can use it; others may register it, and then fail each access.
  virtual Result<std::unique_ptr<Dmabuf>> export_pcie_dmabuf(const Allocation& /*allocation*/,
                                                             std::uintptr_t /*address*/,
                                                             std::size_t /*length*/) {
    return fail(UCS_ERR_UNSUPPORTED, "this vendor's driver exports no dma-buf for it");
  }

  // Pins whole pages for copies to and from `user`'s context. A range may be pinned for several.
  virtual Result<std::unique_ptr<PinnedRange>> pin(const Allocation& user, void* host,
                                                   std::size_t length) = 0;

  virtual Result<std::unique_ptr<CopyQueue>> create_queue(const Allocation& user, Direction direction) = 0;

  // A queue between two ranges of GPU memory. A Copy's `host_on_gpu` is its source, and `host` is null.
  // Made with one allocation at both ends, it serves all memory of that context, and its Mappings.
  virtual Result<std::unique_ptr<CopyQueue>> create_device_queue(const Allocation& /*destination*/,
                                                                 const Allocation& /*source*/) {
    return fail(UCS_ERR_UNSUPPORTED, "this driver copies to and from the host only");
  }

  // For a shareable allocation. The handle serves any number of importers while the allocation lives.
  virtual Result<SharedHandle> export_memory(const Allocation& /*allocation*/) {
    return fail(UCS_ERR_UNSUPPORTED, "this driver shares no memory between processes");
  }

  // Maps the `length` bytes of another process's allocation for copies in `user`'s context.
  // UCS_ERR_BUSY: an older Mapping is in the way, and the call can succeed once that has gone.
  virtual Result<std::unique_ptr<Mapping>> import_memory(const Allocation& /*user*/,
                                                         const SharedHandle& /*handle*/,
                                                         std::size_t /*length*/) {
    return fail(UCS_ERR_UNSUPPORTED, "this driver shares no memory between processes");
  }

  // Whether `device` can map memory of the GPU `peer`, or why not. For a GPU that this process cannot
  // see the answer is yes, since only an import can tell.
  virtual Result<> check_peer_access(int /*device*/, const DeviceId& /*peer*/) { return {}; }

  // Memory in `user`'s context that export_memory() takes, until the object goes.
  virtual Result<std::unique_ptr<Mapping>> allocate_shareable(const Allocation& /*user*/,
                                                              std::size_t /*length*/) {
    return fail(UCS_ERR_UNSUPPORTED, "this driver shares no memory between processes");
  }

  // Copies between any host memory and a range that starts in `allocation`, and waits for the bytes.
  virtual Result<> copy(const Allocation& allocation, Direction direction, void* host, std::uintptr_t device,
                        std::size_t length) = 0;
};

// What is known of a vendor even where its driver is absent.
struct Vendor {
  const char* name;  // "cuda"
  ucs_memory_type_t device_type;
  ucs_memory_type_t managed_type;
  // Loads the driver. The error says why there is no GPU to use.
  Result<std::unique_ptr<Runtime>> (*open)();
  // The device name of UCX's own copy transport. Sharing it keeps UCP to one copy lane for both.
  const char* copy_device = name;
  // Whether our copies have been measured to beat that transport's, and so should be chosen over it.
  bool outranks_stock = false;
  // Where set: whether the host has a GPU whose driver the application has yet to start. Until then the
  // process has no memory of this vendor, and skua opens the driver only to allocate some.
  bool (*is_dormant)() = nullptr;
  // Where set: sees to it that UCP asks about this vendor's memory, whatever hooks UCX has.
  void (*watch_allocations)() = nullptr;
};

}  // namespace skua::md
