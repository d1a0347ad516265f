#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/ucx/interface.h"
#include "tl/shm/socket.h"

namespace skua::shm {

// Where a worker's peers find it, and how it finds them. Each worker listens on an abstract socket, which
// only its own network namespace sees. With UCX_SKUA_SHM_DIR it also listens on a socket in that folder.
class Listener {
 public:
  Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  // A `folder` that cannot be used is logged, and left out.
  Result<> listen(std::uint64_t worker, const std::string& folder);

  const Location& location() const { return location_; }

  // One of these is readable while accept() has a connection to give.
  std::vector<int> fds() const;

  // These two fail with EAGAIN where a later try may work. An accepted socket may be another user's.
  Result<Socket> accept() const;
  Result<Socket> connect(std::uint64_t worker) const;

  // Where the peer is on this host and out of reach all the same, the cause and the fix are logged once:
  // as a warning if this process has a GPU or `wanted` is set.
  Result<> reaches(const ucx::PeerAddress& peer, bool wanted) const;

 private:
  class Folder;

  std::optional<std::string> obstacle_to(const Location& peer, std::optional<std::uint64_t> worker) const;

  Location location_;
  Socket abstract_;
  std::unique_ptr<Folder> folder_;
};

}  // namespace skua::shm
