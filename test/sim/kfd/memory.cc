// Buffer objects, their sharing, and each GPU's page table.
#include "sim/core/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <map>

#include "sim/core/dmabuf.h"
#include "sim/kfd/driver.h"

namespace skua::sim::kfd {
namespace {

constexpr int kMaxGpus = 8;

struct Handle {
  std::shared_ptr<Buffer> buffer;
  std::uint64_t address;  // on each GPU that maps it
  std::uint32_t mapped_on = 0;
};

struct Range {
  std::shared_ptr<Buffer> buffer;
  std::span<std::byte> bytes;
};

struct Memory {
  std::map<std::uint64_t, Handle> handles;
  std::uint64_t last_handle = 0;
  std::array<std::map<std::uint64_t, Range, std::greater<>>, kMaxGpus> page_tables;
  std::map<std::uint64_t, std::uint64_t, std::greater<>> shared;  // start and end of what SVM lets GPUs reach
};

Memory& memory() { return of_process<Memory>(); }

std::shared_ptr<Buffer> map_file(int file, int gpu, std::uint32_t flags) {
  struct stat status {};
  if (fstat(file, &status) != 0) return nullptr;
  auto buffer = std::make_shared<Buffer>();
  buffer->file = file;
  buffer->size = status.st_size;
  buffer->gpu = gpu;
  buffer->flags = flags;
  void* bytes = mmap(nullptr, buffer->size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (bytes == MAP_FAILED) return nullptr;
  buffer->bytes = static_cast<std::byte*>(bytes);
  return buffer;
}

// The file's name tells an importer what it is. The seals mark it as a dma-buf for the simulated NIC.
std::shared_ptr<Buffer> create_buffer(std::size_t size, int gpu, std::uint32_t flags) {
  const std::string name = "skua-kfd " + std::to_string(gpu) + " " + std::to_string(flags);
  const int file = memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (file < 0) return nullptr;
  if (ftruncate(file, size) == 0 && fcntl(file, F_ADD_SEALS, kDmabufSeals) == 0)
    return map_file(file, gpu, flags);
  close(file);
  return nullptr;
}

std::string descriptor_path(const std::string& process, int file) {
  return "/proc/" + process + "/fd/" + std::to_string(file);
}

template <class Args, class Visit>
int for_each_gpu(Args& args, Visit visit) {
  const auto handle = memory().handles.find(args.handle);
  if (handle == memory().handles.end()) return EINVAL;
  const auto* ids = reinterpret_cast<const std::uint32_t*>(args.device_ids_array_ptr);
  for (; args.n_success < args.n_devices; ++args.n_success) {
    if (const int error = visit(handle->second, gpu_of(ids[args.n_success]))) return error;
  }
  return 0;
}

}  // namespace

Buffer::~Buffer() {
  if (file < 0) return;
  if (bytes != nullptr) munmap(bytes, size);
  close(file);
}

std::shared_ptr<Buffer> buffer_of(int dmabuf) {
  std::array<char, 64> name{};
  int gpu = 0;
  std::uint32_t flags = 0;
  if (readlink(descriptor_path("self", dmabuf).c_str(), name.data(), name.size() - 1) < 0 ||
      std::sscanf(name.data(), "/memfd:skua-kfd %d %u", &gpu, &flags) != 2) {  // NOLINT(cert-err34-c)
    return nullptr;
  }
  return map_file(fcntl(dmabuf, F_DUPFD_CLOEXEC, 0), gpu, flags);
}

std::uint64_t add_handle(std::shared_ptr<Buffer> buffer, std::uint64_t address) {
  memory().handles[++memory().last_handle] = {std::move(buffer), address};
  return memory().last_handle;
}

std::shared_ptr<Buffer> find_handle(std::uint64_t handle) {
  const auto found = memory().handles.find(handle);
  return found == memory().handles.end() ? nullptr : found->second.buffer;
}

int free_handle(std::uint64_t handle) {
  const auto found = memory().handles.find(handle);
  if (found == memory().handles.end()) return EINVAL;
  if (found->second.mapped_on != 0) return EBUSY;
  memory().handles.erase(found);
  return 0;
}

int map_range(int gpu, std::uint64_t address, std::size_t size, const std::shared_ptr<Buffer>& buffer,
              std::size_t offset) {
  const bool in_vram = (buffer->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM) != 0;
  if (offset + size > buffer->size || (in_vram && !are_peers(gpu, buffer->gpu))) return EINVAL;
  memory().page_tables[gpu][address] = {buffer, {buffer->bytes + offset, size}};
  return 0;
}

void unmap_range(int gpu, std::uint64_t address) { memory().page_tables[gpu].erase(address); }

std::span<std::byte> translate(int gpu, std::uint64_t address) {
  const auto& table = memory().page_tables[gpu];
  if (const auto range = table.lower_bound(address);
      range != table.end() && address - range->first < range->second.bytes.size()) {
    return range->second.bytes.subspan(address - range->first);
  }
  for (auto range = memory().shared.lower_bound(address); range != memory().shared.end(); ++range) {
    if (address < range->second) return {reinterpret_cast<std::byte*>(address), range->second - address};
  }
  std::array<char, 80> text{};
  std::snprintf(text.data(), text.size(), "memory access fault by AMD GPU %d at %#lx", gpu, address);
  crash(text.data());
}

int allocate(kfd_ioctl_alloc_memory_of_gpu_args& args) {
  if (args.size > kMemorySize) return ENOMEM;
  const int gpu = gpu_of(args.gpu_id);
  const bool in_vram = (args.flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM) != 0;
  if (in_vram && (args.flags & KFD_IOC_ALLOC_MEM_FLAGS_PUBLIC) != 0 && !model().large_bar) return EINVAL;
  std::shared_ptr<Buffer> buffer;
  if ((args.flags & KFD_IOC_ALLOC_MEM_FLAGS_USERPTR) != 0) {
    buffer = std::make_shared<Buffer>();
    buffer->bytes = reinterpret_cast<std::byte*>(args.mmap_offset);
    buffer->size = args.size;
  } else {
    buffer = create_buffer(round_up(args.size, page_size()), gpu, args.flags);
    if (!buffer) return ENOMEM;
  }
  args.handle = add_handle(std::move(buffer), args.va_addr);
  args.mmap_offset = mmap_offset_of(args.handle);
  return 0;
}

int map(kfd_ioctl_map_memory_to_gpu_args& args) {
  return for_each_gpu(args, [](Handle& handle, int gpu) {
    const int error = map_range(gpu, handle.address, handle.buffer->size, handle.buffer, 0);
    if (error == 0) handle.mapped_on |= 1U << gpu;
    return error;
  });
}

int unmap(kfd_ioctl_unmap_memory_from_gpu_args& args) {
  return for_each_gpu(args, [](Handle& handle, int gpu) {
    unmap_range(gpu, handle.address);
    handle.mapped_on &= ~(1U << gpu);
    return 0;
  });
}

int share_virtual_memory(kfd_ioctl_svm_args& args) {
  if (!model().instinct) return EPERM;
  if (args.op != KFD_IOCTL_SVM_OP_SET_ATTR) return 0;
  std::uint64_t& end = memory().shared[args.start_addr];
  end = std::max<std::uint64_t>(end, args.start_addr + args.size);
  return 0;
}

int export_dmabuf(kfd_ioctl_export_dmabuf_args& args) {
  const auto buffer = find_handle(args.handle);
  if (!buffer || buffer->file < 0 || !has_dmabuf(buffer->gpu)) return EINVAL;
  const int file = fcntl(buffer->file, F_DUPFD_CLOEXEC, 0);
  args.dmabuf_fd = file;
  return file < 0 ? EMFILE : 0;
}

int describe_dmabuf(kfd_ioctl_get_dmabuf_info_args& args) {
  const auto buffer = buffer_of(static_cast<int>(args.dmabuf_fd));
  if (!buffer) return EINVAL;
  args.size = buffer->size;
  args.gpu_id = id_of(buffer->gpu);
  args.flags = buffer->flags;
  args.metadata_size = 0;
  return 0;
}

int import_dmabuf(kfd_ioctl_import_dmabuf_args& args) {
  auto buffer = buffer_of(static_cast<int>(args.dmabuf_fd));
  if (!buffer) return EINVAL;
  args.handle = add_handle(std::move(buffer), args.va_addr);
  return 0;
}

int export_ipc(IpcExport& args) {
  const auto buffer = find_handle(args.handle);
  struct stat status {};
  if (!buffer || fstat(buffer->file, &status) != 0) return EINVAL;
  args.share[0] = getpid();
  args.share[1] = buffer->file;
  args.share[2] = status.st_ino;
  args.share[3] = args.flags;
  return 0;
}

int import_ipc(IpcImport& args) {
  const std::string path = descriptor_path(std::to_string(args.share[0]), static_cast<int>(args.share[1]));
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || static_cast<std::uint32_t>(status.st_ino) != args.share[2])
    return EINVAL;
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  auto buffer = buffer_of(file);
  close(file);
  if (!buffer) return EINVAL;
  args.handle = add_handle(std::move(buffer), args.va_addr);
  args.mmap_offset = mmap_offset_of(args.handle);
  args.flags = args.share[3];
  return 0;
}

}  // namespace skua::sim::kfd
