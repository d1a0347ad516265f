#include "tl/shm/listener.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <ucs/sys/uid.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <ctime>

#include "base/fork.h"
#include "base/log.h"
#include "md/gpu/vendors.h"

namespace skua::shm {
namespace {

// A socket's file appears a moment before the socket is bound to it.
constexpr std::time_t kLeastStaleSeconds = 10;

std::string abstract_name(std::uint64_t worker) { return fmt::format("@skua-shm-{:016x}", worker); }

std::span<const std::byte> bytes_at(const void* address, std::size_t length) {
  return {static_cast<const std::byte*>(address), length};
}

std::uint32_t network_namespace() {
  struct stat network {};
  if (stat("/proc/thread-self/ns/net", &network) != 0) stat("/proc/self/ns/net", &network);
  return network.st_ino;
}

}  // namespace

// The folder that containers share, and a worker's socket in it.
class Listener::Folder {
 public:
  Folder(std::string path, std::uint64_t host)
      : path_(std::move(path)), prefix_(fmt::format("skua-shm-{:016x}-", host)) {}
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    if (!own_file_.empty() && !mark_.inherited()) unlink(own_file_.c_str());
  }

  // Gives a number that names the folder in every container of the host, wherever it is mounted.
  Result<std::uint64_t> listen(std::uint64_t worker) {
    if (mkdir(path_.c_str(), 0777) != 0 && errno != EEXIST) return system_failure("mkdir", errno);
    fd_ = FileDescriptor(open(path_.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    struct stat status {};
    if (!fd_ || fstat(fd_.get(), &status) != 0) return system_failure("open", errno);
    remove_stale_sockets();
    auto socket = Socket::listen(file_of(worker));
    SKUA_TRY(socket);
    socket_ = std::move(*socket);
    own_file_ = file_of(worker);
    return std::max<std::uint64_t>(std::rotl(std::uint64_t{status.st_dev}, 40) ^ status.st_ino, 1);
  }

  const std::string& path() const { return path_; }
  const Socket& socket() const { return socket_; }
  std::string file_of(std::uint64_t worker) const { return file(fmt::format("{}{:016x}", prefix_, worker)); }

  // By the file's owner, since user namespaces give one user several numbers, and several users one.
  bool is_another_users(std::uint64_t worker) const {
    const std::string name = file_of(worker);
    struct stat status {};
    if (lstat(name.c_str(), &status) != 0) return false;
    return status.st_uid != geteuid() || faccessat(AT_FDCWD, name.c_str(), W_OK, AT_EACCESS) != 0;
  }

 private:
  // Through the descriptor, because a socket's path may have only 107 bytes.
  std::string file(std::string_view name) const {
    return fmt::format("/proc/self/fd/{}/{}", fd_.get(), name);
  }

  // Those of killed workers. On a network file system, another host's look dead too: hence the prefix.
  void remove_stale_sockets() const {
    const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(file("").c_str()), closedir);
    while (const dirent* entry = listing ? readdir(listing.get()) : nullptr) {
      if (!std::string_view(entry->d_name).starts_with(prefix_)) continue;
      const std::string name = file(entry->d_name);
      struct stat status {};
      if (lstat(name.c_str(), &status) != 0 || !S_ISSOCK(status.st_mode) || status.st_uid != geteuid())
        continue;
      if (std::time(nullptr) - status.st_mtime >= kLeastStaleSeconds && Socket::is_abandoned(name))
        unlink(name.c_str());
    }
  }

  std::string path_;
  std::string prefix_;
  FileDescriptor fd_;
  Socket socket_;
  std::string own_file_;
  ProcessMark mark_;
};

Listener::Listener() : location_{ucs_get_system_id(), network_namespace(), geteuid()} {}

Listener::~Listener() = default;

Result<> Listener::listen(std::uint64_t worker, const std::string& folder) {
  auto socket = Socket::listen(abstract_name(worker));
  SKUA_TRY(socket);
  abstract_ = std::move(*socket);
  if (folder.empty()) return {};

  auto shared = std::make_unique<Folder>(folder, location_.host);
  if (const auto name = shared->listen(worker)) {
    location_.folder = *name;
    folder_ = std::move(shared);
  } else if (log::first_time("UCX_SKUA_SHM_DIR=" + folder)) {
    log::warn(
        "UCX_SKUA_SHM_DIR={} cannot be used, so skua_shm joins no other container: {}; fix: name a "
        "folder on a local file system that this user may write to",
        folder, name.error().message);
  }
  return {};
}

std::vector<int> Listener::fds() const {
  if (folder_ == nullptr) return {abstract_.fd()};
  return {abstract_.fd(), folder_->socket().fd()};
}

Result<Socket> Listener::accept() const {
  if (folder_ != nullptr) {
    if (auto socket = folder_->socket().accept(); socket || socket.error().system_error != EAGAIN)
      return socket;
  }
  return abstract_.accept();
}

Result<Socket> Listener::connect(std::uint64_t worker) const {
  auto socket = Socket::connect(abstract_name(worker));
  if (socket || socket.error().status != UCS_ERR_CONNECTION_RESET || folder_ == nullptr) return socket;
  return Socket::connect(folder_->file_of(worker));
}

std::optional<std::string> Listener::obstacle_to(const Location& peer,
                                                 std::optional<std::uint64_t> worker) const {
  constexpr const char* kOtherUser =
      "it runs as another user; fix: run both as one user (Kubernetes: runAsUser)";
  const bool shares_folder = folder_ != nullptr && peer.folder == location_.folder;
  if (shares_folder && worker)
    return folder_->is_another_users(*worker) ? kOtherUser : std::optional<std::string>();
  if (peer.user != location_.user) return kOtherUser;
  if (shares_folder || peer.network == location_.network) return std::nullopt;
  const std::string lack = folder_ == nullptr ? "this process has no UCX_SKUA_SHM_DIR"
                           : peer.folder == 0
                               ? "it has no UCX_SKUA_SHM_DIR"
                               : fmt::format("its UCX_SKUA_SHM_DIR is not our {}", folder_->path());
  return fmt::format(
      "it is in another network namespace, and {}; fix: mount one folder of the host in both "
      "containers, and set UCX_SKUA_SHM_DIR to it in each",
      lack);
}

Result<> Listener::reaches(const ucx::PeerAddress& peer, bool wanted) const {
  if (peer.device == nullptr) return fail(UCS_ERR_INVALID_PARAM, "the peer's skua_shm address is missing");
  const auto location = decode_location(bytes_at(peer.device, peer.device_length.value_or(Location::kSize)));
  if (!location && log::first_time(location.error().message))
    log::warn("{}; fix: run one release of skua in all processes", location.error().message);
  SKUA_TRY(location);
  if (location->host != location_.host) return fail(UCS_ERR_UNREACHABLE, "another host");
  std::optional<std::uint64_t> worker;
  if (peer.interface != nullptr) {
    const auto name = decode_address(bytes_at(peer.interface, peer.interface_length.value_or(kAddressSize)));
    SKUA_TRY(name);
    worker = *name;
  }
  const auto obstacle = obstacle_to(*location, worker);
  if (!obstacle) return {};
  if (log::first_time(*obstacle)) {
    log::at(wanted || md::any_gpu() ? log::Level::warn : log::Level::diag,
            "skua_shm cannot join a peer on this host, so their bytes take a slower transport: {}",
            *obstacle);
  }
  return Error{UCS_ERR_UNREACHABLE, *obstacle};
}

}  // namespace skua::shm
