// The calls of libc and libdrm through which ROCr reaches the kernel. The library is preloaded.
#include <amdgpu.h>
#include <amdgpu_drm.h>
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>
#include <xf86drm.h>

#include <array>
#include <atomic>
#include <cstdarg>
#include <cstring>

#include "sim/core/memory.h"
#include "sim/kfd/driver.h"

#define NEXT(function)                                                                  \
  ([] {                                                                                 \
    static std::atomic<void*> address;                                                  \
    if (address == nullptr) address = dlsym(RTLD_NEXT, #function);                      \
    return reinterpret_cast<decltype(&(function))>(static_cast<void*>(address.load())); \
  }())

struct amdgpu_device {
  int gpu;
  int fd;
};

struct amdgpu_bo {
  int gpu;
  std::uint64_t handle;
};

namespace skua::sim::kfd {
namespace {

constexpr std::string_view kTopology = "/sys/devices/virtual/kfd/kfd/topology/";
constexpr std::string_view kRenderNodes = "/dev/dri/renderD";
constexpr int kKfd = -1;
constexpr unsigned kIpcImport = AMDKFD_IOWR(0x80, IpcImport);
constexpr unsigned kIpcExport = AMDKFD_IOWR(0x81, IpcExport);

// A device node is an empty memory file, with a mode that no other has and that holds its GPU.
constexpr mode_t kNodeMode = S_IFREG | S_ISVTX | S_ISUID;

int open_node(int gpu) {
  const int file = memfd_create(gpu == kKfd ? "kfd" : "renderD", MFD_CLOEXEC);
  if (file >= 0) fchmod(file, kNodeMode | (gpu + 1));
  return file;
}

bool is_node(const struct stat& status) {
  return (status.st_mode & ~ACCESSPERMS) == kNodeMode && status.st_nlink == 0;
}

std::optional<int> node_of(int file) {
  struct stat status {};
  if (file < 0 || NEXT(fstat)(file, &status) != 0 || !is_node(status)) return std::nullopt;
  return static_cast<int>(status.st_mode & ACCESSPERMS) - 1;
}

std::optional<int> node_named(std::string_view path) {
  if (path == "/dev/kfd" && gpu_count() > 0) return kKfd;
  if (!path.starts_with(kRenderNodes)) return std::nullopt;
  const int gpu = std::stoi(std::string(path.substr(kRenderNodes.size()))) - kFirstRenderMinor;
  return gpu >= 0 && gpu < gpu_count() ? std::optional(gpu) : std::nullopt;
}

int get_version(kfd_ioctl_get_version_args& args) {
  args = {1, has_dmabuf(0) ? 17U : 11U};  // exports came with 1.12
  return 0;
}

int get_apertures(kfd_ioctl_get_process_apertures_new_args& args) {
  auto* apertures = reinterpret_cast<kfd_process_device_apertures*>(args.kfd_process_device_apertures_ptr);
  args.num_of_nodes = gpu_count();
  for (int gpu = 0; gpu < gpu_count(); ++gpu) {
    apertures[gpu] = {.lds_base = 1ULL << 48,
                      .lds_limit = 1ULL << 48 | UINT32_MAX,
                      .scratch_base = 2ULL << 48,
                      .scratch_limit = 2ULL << 48 | UINT32_MAX,
                      .gpuvm_base = 1 << 16,
                      .gpuvm_limit = (1ULL << 47) - 1,
                      .gpu_id = id_of(gpu),
                      .pad = 0};
  }
  return 0;
}

int get_clocks(kfd_ioctl_get_clock_counters_args& args) {
  args.gpu_clock_counter = args.cpu_clock_counter = args.system_clock_counter = clock_now();
  args.system_clock_freq = 1'000'000'000;
  return 0;
}

int get_available_memory(kfd_ioctl_get_available_memory_args& args) {
  args.available = kMemorySize;
  return 0;
}

int set_xnack_mode(kfd_ioctl_set_xnack_mode_args& args) {
  if (args.xnack_enabled > 0) return EPERM;
  args.xnack_enabled = 0;
  return 0;
}

int free_memory(kfd_ioctl_free_memory_of_gpu_args& args) { return free_handle(args.handle); }

template <auto kFunction>
int serve(void* args) {
  return [&]<class Args>(int (*function)(Args&)) { return function(*static_cast<Args*>(args)); }(kFunction);
}

int accept(void* /*args*/) { return 0; }

struct Request {
  unsigned long code;
  int (*serve)(void* args);
  const char* name = nullptr;  // of those that SKUA_SIM_FAIL can fail
};

constexpr Request kRequests[] = {
    {AMDKFD_IOC_GET_VERSION, serve<get_version>, "kfd_get_version"},
    {AMDKFD_IOC_GET_PROCESS_APERTURES_NEW, serve<get_apertures>},
    {AMDKFD_IOC_GET_CLOCK_COUNTERS, serve<get_clocks>},
    {AMDKFD_IOC_AVAILABLE_MEMORY, serve<get_available_memory>},
    {AMDKFD_IOC_SET_XNACK_MODE, serve<set_xnack_mode>},
    {AMDKFD_IOC_ALLOC_MEMORY_OF_GPU, serve<allocate>, "kfd_alloc_memory"},
    {AMDKFD_IOC_FREE_MEMORY_OF_GPU, serve<free_memory>},
    {AMDKFD_IOC_MAP_MEMORY_TO_GPU, serve<map>, "kfd_map_memory"},
    {AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU, serve<unmap>},
    {AMDKFD_IOC_SVM, serve<share_virtual_memory>, "kfd_svm"},
    {AMDKFD_IOC_EXPORT_DMABUF, serve<export_dmabuf>, "kfd_export_dmabuf"},
    {AMDKFD_IOC_GET_DMABUF_INFO, serve<describe_dmabuf>},
    {AMDKFD_IOC_IMPORT_DMABUF, serve<import_dmabuf>, "kfd_import_dmabuf"},
    {kIpcExport, serve<export_ipc>, "kfd_ipc_export"},
    {kIpcImport, serve<import_ipc>, "kfd_ipc_import"},
    {AMDKFD_IOC_CREATE_QUEUE, serve<create_queue>, "kfd_create_queue"},
    {AMDKFD_IOC_DESTROY_QUEUE, serve<destroy_queue>},
    {AMDKFD_IOC_CREATE_EVENT, serve<create_event>, "kfd_create_event"},
    {AMDKFD_IOC_DESTROY_EVENT, serve<destroy_event>},
    {AMDKFD_IOC_SET_EVENT, serve<set_event>},
    {AMDKFD_IOC_RESET_EVENT, serve<reset_event>},
    {AMDKFD_IOC_WAIT_EVENTS, serve<wait_for_events>},
    {AMDKFD_IOC_ACQUIRE_VM, accept},
    {AMDKFD_IOC_SET_MEMORY_POLICY, accept},
    {AMDKFD_IOC_SET_SCRATCH_BACKING_VA, accept},
    {AMDKFD_IOC_SET_TRAP_HANDLER, accept},
    {AMDKFD_IOC_SET_CU_MASK, accept},
    {AMDKFD_IOC_GET_TILE_CONFIG, accept},
    {AMDKFD_IOC_UPDATE_QUEUE, accept},
    {AMDKFD_IOC_RUNTIME_ENABLE, accept},
};

int serve_request(unsigned long code, void* args) {
  for (const Request& request : kRequests) {
    if (_IOC_NR(request.code) != _IOC_NR(code)) continue;
    if (const int error = request.name != nullptr ? injected_error(request.name, ENOMEM) : 0) return error;
    const std::lock_guard lock(mutex());
    return request.serve(args);
  }
  return ENOTTY;
}

// The listing of the topology's nodes.
thread_local DIR* listing = nullptr;
thread_local int listed = 0;

[[gnu::constructor]] void watch_forks() {
  pthread_atfork([] { mutex().lock(); }, [] { mutex().unlock(); }, [] { mutex().unlock(); });
}

}  // namespace

std::mutex& mutex() {
  static constinit std::mutex the_mutex;
  return the_mutex;
}

void* process_object(void*& object, int& owner, void* (*make)()) {
  if (object == nullptr || owner != fork_depth()) object = make();
  owner = fork_depth();
  return object;
}

}  // namespace skua::sim::kfd

using namespace skua::sim::kfd;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,cert-dcl50-cpp)
int open(const char* path, int flags, ...) {
  if (const auto node = node_named(path)) return open_node(*node);
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = va_arg(rest, mode_t);
  va_end(rest);
  return NEXT(open)(path, flags, mode);
}

int access(const char* path, int mode) noexcept { return node_named(path) ? 0 : NEXT(access)(path, mode); }

int fstat(int file, struct stat* status) noexcept {
  const int result = NEXT(fstat)(file, status);
  if (result != 0 || !is_node(*status)) return result;
  const int gpu = *node_of(file);
  status->st_mode = S_IFCHR | DEFFILEMODE;
  status->st_rdev = gpu == kKfd ? makedev(240, 0) : makedev(226, kFirstRenderMinor + gpu);
  return 0;
}

FILE* fopen(const char* path, const char* mode) {
  if (!std::string_view(path).starts_with(kTopology)) return NEXT(fopen)(path, mode);
  const auto text = topology_file(path + kTopology.size());
  errno = ENOENT;
  FILE* file = text ? fmemopen(nullptr, text->size() + 1, "w+") : nullptr;
  if (file == nullptr) return nullptr;
  std::fputs(text->c_str(), file);
  std::rewind(file);
  return file;
}

DIR* opendir(const char* path) {
  if (!std::string_view(path).starts_with(kTopology)) return NEXT(opendir)(path);
  listed = 0;
  return listing = NEXT(opendir)("/");
}

dirent* readdir(DIR* folder) {
  if (folder != listing) return NEXT(readdir)(folder);
  thread_local dirent entry{};
  std::snprintf(entry.d_name, sizeof entry.d_name, "%d", listed);
  if (listed++ <= gpu_count()) return &entry;
  listing = nullptr;
  return nullptr;
}

int ioctl(int file, unsigned long code, ...) noexcept {
  va_list rest;
  va_start(rest, code);
  void* args = va_arg(rest, void*);
  va_end(rest);
  if (_IOC_TYPE(code) != AMDKFD_IOCTL_BASE || node_of(file) != kKfd) return NEXT(ioctl)(file, code, args);
  const int error = serve_request(code, args);
  if (error == 0) return 0;
  errno = error;
  return -1;
}

// The mapping is made with the node first, so that UCX's hooks see the call as ROCr made it.
void* mmap(void* address, size_t length, int protection, int flags, int file, off_t offset) noexcept {
  void* start = NEXT(mmap)(address, length, protection, flags, file, offset);
  if (start == MAP_FAILED || (flags & MAP_ANONYMOUS) != 0 || !node_of(file)) return start;
  std::unique_lock lock(mutex());
  const auto buffer = find_handle(handle_at(offset));  // doorbells have none
  lock.unlock();
  return NEXT(mmap)(start, length, protection, flags | MAP_FIXED | (buffer ? 0 : MAP_ANONYMOUS),
                    buffer ? buffer->file : -1, 0);
}

int drmOpenRender(int minor) { return open_node(minor - kFirstRenderMinor); }
int drmClose(int file) { return close(file); }

int drmCommandWriteRead(int /*file*/, unsigned long command, void* data, unsigned long /*size*/) {
  if (command != DRM_AMDGPU_GEM_MMAP) return -EINVAL;
  auto& args = *static_cast<drm_amdgpu_gem_mmap*>(data);
  args.out.addr_ptr = mmap_offset_of(args.in.handle);
  return 0;
}

int amdgpu_device_initialize(int file, uint32_t* major, uint32_t* minor, amdgpu_device_handle* device) {
  const auto gpu = node_of(file);
  if (!gpu) return -EBADF;
  *major = 3;
  *minor = 59;
  *device = new amdgpu_device{*gpu, fcntl(file, F_DUPFD_CLOEXEC, 0)};
  return 0;
}

int amdgpu_device_deinitialize(amdgpu_device_handle device) {
  close(device->fd);
  delete device;
  return 0;
}

int amdgpu_device_get_fd(amdgpu_device_handle device) { return device->fd; }
const char* amdgpu_get_marketing_name(amdgpu_device_handle /*device*/) { return model().name; }

int amdgpu_query_gpu_info(amdgpu_device_handle /*device*/, amdgpu_gpu_info* info) {
  *info = {};
  info->family_id = model().instinct ? AMDGPU_FAMILY_AI : AMDGPU_FAMILY_GC_11_0_0;
  info->ids_flags = model().apu ? AMDGPU_IDS_FLAGS_FUSION : 0;
  info->gpu_counter_freq = 1'000'000;
  return 0;
}

int amdgpu_bo_import(amdgpu_device_handle device, amdgpu_bo_handle_type /*type*/, uint32_t dmabuf,
                     amdgpu_bo_import_result* result) {
  const auto buffer = buffer_of(static_cast<int>(dmabuf));
  if (!buffer) return -EINVAL;
  const std::lock_guard lock(mutex());
  *result = {new amdgpu_bo{device->gpu, add_handle(buffer, 0)}, buffer->size};
  return 0;
}

int amdgpu_bo_export(amdgpu_bo_handle object, amdgpu_bo_handle_type type, uint32_t* handle) {
  *handle = object->handle;
  return type == amdgpu_bo_handle_type_kms ? 0 : -EINVAL;
}

int amdgpu_bo_free(amdgpu_bo_handle object) {
  const std::unique_ptr<amdgpu_bo> owner(object);
  const std::lock_guard lock(mutex());
  return -free_handle(object->handle);
}

int amdgpu_bo_va_op(amdgpu_bo_handle object, uint64_t offset, uint64_t size, uint64_t address,
                    uint64_t /*flags*/, uint32_t operation) {
  const std::lock_guard lock(mutex());
  if (operation == AMDGPU_VA_OP_MAP)
    return -map_range(object->gpu, address, size, find_handle(object->handle), offset);
  unmap_range(object->gpu, address);
  return 0;
}

// ROCm 7 keeps a token for IPC in a buffer's metadata, which the stand-in does not model.
int amdgpu_bo_query_info(amdgpu_bo_handle /*object*/, amdgpu_bo_info* /*info*/) { return -EINVAL; }
int amdgpu_bo_set_metadata(amdgpu_bo_handle /*object*/, amdgpu_bo_metadata* /*metadata*/) { return -EINVAL; }
// NOLINTEND(readability-inconsistent-declaration-parameter-name,cert-dcl50-cpp)
