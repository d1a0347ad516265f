#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "base/file_descriptor.h"
#include "base/result.h"

namespace skua {

// A mapping of a memfd. It has no name, so it takes no room in /dev/shm and goes with its last user.
class SharedMemory {
 public:
  // Zeroed, and taking memory only as it is touched.
  static Result<SharedMemory> create(const char* label, std::size_t size);

  // A peer's, which must have a size within the limits and be unable to shrink under us.
  static Result<SharedMemory> attach(const FileDescriptor& fd, std::size_t least, std::size_t most);

  SharedMemory(SharedMemory&& other) noexcept
      : fd_(std::move(other.fd_)), bytes_(std::exchange(other.bytes_, {})) {}
  SharedMemory& operator=(SharedMemory&&) = delete;
  ~SharedMemory();

  std::span<std::byte> bytes() const { return bytes_; }

  // Of memory that was created here, until close_fd().
  int fd() const { return fd_.get(); }
  void close_fd() { fd_.reset(); }

 private:
  SharedMemory() = default;
  static Result<SharedMemory> map(int fd, std::size_t size);

  FileDescriptor fd_;
  std::span<std::byte> bytes_;
};

}  // namespace skua
