#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/file_descriptor.h"

namespace skua::perftest {

// The second process of a --local run. It is this program started afresh, so that its environment can
// choose other libraries, and it never outlives its parent.
class LocalPeer {
 public:
  LocalPeer(const std::vector<std::string>& environment, const std::vector<std::string>& arguments);

  FileDescriptor take_socket() { return std::move(socket_); }

  // Waits for the process, and kills it after `seconds`. Says how it ended, unless with status 0.
  std::optional<std::string> reap(unsigned seconds) const;

 private:
  FileDescriptor socket_;
  pid_t pid_ = 0;
};

}  // namespace skua::perftest
