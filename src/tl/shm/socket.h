#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <vector>

#include "base/private_descriptor.h"
#include "tl/shm/format.h"

namespace skua::shm {

// Equal in the processes that can connect: same boot, same network namespace, same user.
std::uint64_t neighbourhood();

// A Unix socket in the abstract namespace, which leaves no file behind. It never blocks. It passes the
// shared memory, wakes a sleeper, and by hanging up tells of a death.
class Socket {
 public:
  struct Received {
    Notice notice;
    std::vector<FileDescriptor> descriptors;
  };

  Socket() = default;
  static Result<Socket> listen(std::uint64_t worker);

  // These two fail with EAGAIN where a later try may work. An accepted socket may be another user's.
  static Result<Socket> connect(std::uint64_t worker);
  Result<Socket> accept() const;
  bool is_same_user() const;

  Result<> send(const Notice& notice, std::initializer_list<int> descriptors = {}) const;

  // Empty where nothing has come. A hang-up is UCS_ERR_CONNECTION_RESET.
  Result<std::optional<Received>> receive() const;

  explicit operator bool() const { return bool(fd_); }
  int fd() const { return fd_.get(); }

 private:
  explicit Socket(int fd) : fd_(fd) {}
  static Result<Socket> open();

  PrivateDescriptor fd_;
};

}  // namespace skua::shm
