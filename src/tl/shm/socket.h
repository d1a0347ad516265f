#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "base/private_descriptor.h"
#include "tl/shm/format.h"

namespace skua::shm {

// A Unix socket that never blocks. It passes the shared memory, wakes a sleeper, and by hanging up tells of a
// death. Its name is a path, or "@" and a name in the abstract namespace.
class Socket {
 public:
  struct Received {
    Notice notice;
    std::vector<FileDescriptor> descriptors;
  };

  Socket() = default;
  static Result<Socket> listen(const std::string& name);

  // Whether the socket that made this file has closed. A live one notices nothing.
  static bool is_abandoned(const std::string& name);

  // These two fail with EAGAIN where a later try may work. An accepted socket may be another user's.
  static Result<Socket> connect(const std::string& name);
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
