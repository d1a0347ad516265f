#include "base/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>

namespace skua {

Result<SharedMemory> SharedMemory::create(const char* label, std::size_t size) {
  FileDescriptor fd(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd) return system_failure("memfd_create", errno);
  if (ftruncate(fd.get(), static_cast<off_t>(size)) != 0) return system_failure("ftruncate", errno);
  if (fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0)
    return system_failure("F_ADD_SEALS", errno);
  auto memory = map(fd.get(), size);
  if (memory) memory->fd_ = std::move(fd);
  return memory;
}

Result<SharedMemory> SharedMemory::attach(const FileDescriptor& fd, std::size_t least, std::size_t most) {
  struct stat status {};
  const int seals = fcntl(fd.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(fd.get(), &status) != 0) {
    return fail(UCS_ERR_INVALID_PARAM, "the peer's shared memory is no sealed memfd");
  }
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size < least || size > most || size % 4096 != 0) {
    return fail(UCS_ERR_INVALID_PARAM, "the peer's shared memory has the wrong size, {} bytes", size);
  }
  return map(fd.get(), size);
}

Result<SharedMemory> SharedMemory::map(int fd, std::size_t size) {
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (address == MAP_FAILED) return system_failure("mmap", errno);
  SharedMemory memory;
  memory.bytes_ = {static_cast<std::byte*>(address), size};
  return memory;
}

SharedMemory::~SharedMemory() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

}  // namespace skua
