#pragma once

#include <linux/kfd_ioctl.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>

// Stands in for amdgpu and its KFD below AMD's real ROCr and HIP. Functions that serve an ioctl return 0 or
// an errno.
namespace skua::sim::kfd {

// Guards all of the driver's state.
std::mutex& mutex();

// An object that a forked child starts afresh, as it does with the kernel's driver. Never destroyed.
void* process_object(void*& object, int& owner, void* (*make)());
template <class T>
T& of_process() {
  static void* object = nullptr;
  static int owner = 0;
  return *static_cast<T*>(process_object(object, owner, []() -> void* { return new T(); }));
}

// topology.cc

struct Model {
  const char* key;  // in SKUA_SIM_AMD_GPU
  const char* name;
  int gfx_version;
  int device_id;
  bool large_bar;
  bool instinct;  // xGMI between GPUs, and shared virtual memory
  bool apu;
  bool partitioned;
};

constexpr int kFirstRenderMinor = 128;
constexpr int kComputeUnits = 8;

const Model& model();
int gpu_count();
inline std::uint32_t id_of(int gpu) { return 1000 + gpu; }
inline int gpu_of(std::uint32_t id) { return static_cast<int>(id) - 1000; }
bool are_peers(int gpu, int other);

// The text of a file, by its path below /sys/devices/virtual/kfd/kfd/topology/.
std::optional<std::string> topology_file(std::string_view path);

// memory.cc

// A buffer object. Its bytes lie in a memory file, which is its dma-buf too, or in the process's own pages.
struct Buffer {
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  std::byte* bytes = nullptr;
  std::size_t size = 0;
  int file = -1;
  int gpu = 0;
  std::uint32_t flags = 0;  // KFD_IOC_ALLOC_MEM_FLAGS_*
};

// What a descriptor exports, or null.
std::shared_ptr<Buffer> buffer_of(int dmabuf);

// Gives the buffer a handle, and with it an offset for mmap().
std::uint64_t add_handle(std::shared_ptr<Buffer> buffer, std::uint64_t address);
std::shared_ptr<Buffer> find_handle(std::uint64_t handle);
int free_handle(std::uint64_t handle);
inline std::uint64_t mmap_offset_of(std::uint64_t handle) { return handle << 16; }
inline std::uint64_t handle_at(std::uint64_t mmap_offset) { return mmap_offset >> 16; }

int map_range(int gpu, std::uint64_t address, std::size_t size, const std::shared_ptr<Buffer>& buffer,
              std::size_t offset);
void unmap_range(int gpu, std::uint64_t address);

// The bytes from `address` to the end of their mapping. A GPU's page fault ends the process, as ROCr does.
std::span<std::byte> translate(int gpu, std::uint64_t address);

// The IPC calls of amdgpu-dkms, which Linux's own driver and header lack.
struct IpcExport {
  std::uint64_t handle;
  std::uint32_t share[4];
  std::uint32_t gpu_id;
  std::uint32_t flags;
};
struct IpcImport {
  std::uint64_t handle;
  std::uint64_t va_addr;
  std::uint64_t mmap_offset;
  std::uint32_t share[4];
  std::uint32_t gpu_id;
  std::uint32_t flags;
};

int allocate(kfd_ioctl_alloc_memory_of_gpu_args& args);
int map(kfd_ioctl_map_memory_to_gpu_args& args);
int unmap(kfd_ioctl_unmap_memory_from_gpu_args& args);
int share_virtual_memory(kfd_ioctl_svm_args& args);
int export_dmabuf(kfd_ioctl_export_dmabuf_args& args);
int describe_dmabuf(kfd_ioctl_get_dmabuf_info_args& args);
int import_dmabuf(kfd_ioctl_import_dmabuf_args& args);
int export_ipc(IpcExport& args);
int import_ipc(IpcImport& args);

// queues.cc

std::uint64_t clock_now();
int create_queue(kfd_ioctl_create_queue_args& args);
int destroy_queue(kfd_ioctl_destroy_queue_args& args);
int create_event(kfd_ioctl_create_event_args& args);
int destroy_event(kfd_ioctl_destroy_event_args& args);
int set_event(kfd_ioctl_set_event_args& args);
int reset_event(kfd_ioctl_reset_event_args& args);
int wait_for_events(kfd_ioctl_wait_events_args& args);

}  // namespace skua::sim::kfd
