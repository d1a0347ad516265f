#include "tl/shm/socket.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cerrno>
#include <cstring>

namespace skua::shm {
namespace {

constexpr std::size_t kMaxDescriptors = 4;

struct Address {
  explicit Address(const std::string& name)
      : length(offsetof(sockaddr_un, sun_path) + name.copy(address.sun_path, sizeof address.sun_path - 1)) {
    if (name.starts_with('@')) address.sun_path[0] = '\0';
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{AF_UNIX, {}};
  socklen_t length;
};

struct SocketMessage {
  SocketMessage(void* bytes, std::size_t length) : payload{bytes, length} {
    header.msg_iov = &payload;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = sizeof control;
  }

  iovec payload;
  alignas(cmsghdr) char control[CMSG_SPACE(kMaxDescriptors * sizeof(int))]{};
  msghdr header{};
};

Error peer_is_gone() { return fail(UCS_ERR_CONNECTION_RESET, "the peer has gone"); }

std::vector<FileDescriptor> descriptors_in(msghdr& header) {
  std::vector<FileDescriptor> descriptors;
  const cmsghdr* control = CMSG_FIRSTHDR(&header);
  if (control == nullptr || control->cmsg_level != SOL_SOCKET || control->cmsg_type != SCM_RIGHTS) return {};
  for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= control->cmsg_len; at += sizeof(int)) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(control) + at, sizeof fd);
    descriptors.emplace_back(fd);
  }
  return descriptors;
}

}  // namespace

Result<Socket> Socket::open() {
  Socket made(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!made) return system_failure("socket", errno);
  return made;
}

Result<Socket> Socket::listen(const std::string& name) {
  auto made = open();
  SKUA_TRY(made);
  const Address address(name);
  fchmod(made->fd(), S_IRUSR | S_IWUSR);  // bind gives this mode to the file
  if (bind(made->fd(), address.get(), address.length) != 0) return system_failure("bind", errno);
  if (::listen(made->fd(), SOMAXCONN) != 0) return system_failure("listen", errno);
  return made;
}

bool Socket::is_abandoned(const std::string& name) {
  // A live socket turns one of another type away with EPROTOTYPE.
  const FileDescriptor other(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const Address address(name);
  return other && ::connect(other.get(), address.get(), address.length) != 0 && errno == ECONNREFUSED;
}

Result<Socket> Socket::connect(const std::string& name) {
  auto made = open();
  SKUA_TRY(made);
  const Address address(name);
  if (::connect(made->fd(), address.get(), address.length) != 0) {
    return errno == ECONNREFUSED || errno == ENOENT ? peer_is_gone() : system_failure("connect", errno);
  }
  if (!made->is_same_user()) return fail(UCS_ERR_REJECTED, "the peer's socket belongs to another user");
  return made;
}

Result<Socket> Socket::accept() const {
  const int accepted = accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (accepted < 0) return system_failure("accept", errno);
  return Socket(accepted);
}

bool Socket::is_same_user() const {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

Result<> Socket::send(const Notice& notice, std::initializer_list<int> descriptors) const {
  auto bytes = encode(notice);
  SocketMessage message(bytes.data(), bytes.size());
  if (const std::size_t size = descriptors.size() * sizeof(int); size == 0) {
    message.header.msg_controllen = 0;
  } else {
    cmsghdr* control = CMSG_FIRSTHDR(&message.header);
    *control = {CMSG_LEN(size), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(control), descriptors.begin(), size);
    message.header.msg_controllen = CMSG_SPACE(size);
  }
  if (sendmsg(fd(), &message.header, MSG_NOSIGNAL) >= 0) return {};
  if (errno == EPIPE || errno == ECONNRESET) return peer_is_gone();
  // The user's descriptors in flight are limited, and come free as peers take them.
  return system_failure("sendmsg", errno == ETOOMANYREFS ? EAGAIN : errno);
}

Result<std::optional<Socket::Received>> Socket::receive() const {
  std::array<std::byte, Notice::kSize + 1> bytes{};
  SocketMessage message(bytes.data(), bytes.size());
  ssize_t length = recvmsg(fd(), &message.header, MSG_CMSG_CLOEXEC);
  // A peer that left something unread causes this once, ahead of what it sent.
  if (length < 0 && errno == ECONNRESET) length = recvmsg(fd(), &message.header, MSG_CMSG_CLOEXEC);
  if (length < 0 && (errno == EAGAIN || errno == EINTR)) return std::optional<Received>();
  if (length <= 0) return peer_is_gone();

  auto descriptors = descriptors_in(message.header);
  if ((message.header.msg_flags & MSG_CTRUNC) != 0) return system_failure("receiving descriptors", EMFILE);
  const auto notice = decode_notice(std::span(bytes).first(length));
  SKUA_TRY(notice);
  return std::optional(Received{*notice, std::move(descriptors)});
}

}  // namespace skua::shm
