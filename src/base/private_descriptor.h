#pragma once

#include "base/file_descriptor.h"

namespace skua {

// A descriptor that a forked child holds only a dud for. So the child neither keeps its parent's
// connections open after the parent has died, nor disturbs them when it cleans up.
class PrivateDescriptor {
 public:
  PrivateDescriptor() = default;
  explicit PrivateDescriptor(int fd);
  PrivateDescriptor(PrivateDescriptor&&) noexcept = default;
  PrivateDescriptor& operator=(PrivateDescriptor&&) noexcept = default;
  ~PrivateDescriptor() { reset(); }

  explicit operator bool() const { return bool(fd_); }
  int get() const { return fd_.get(); }
  void reset();

 private:
  FileDescriptor fd_;
};

}  // namespace skua
