#include "gtest/tl/wire/remote_rank.h"

#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>

// A child that exits with its parent's worker open has objects that only UCX's own mappings point to.
static bool forked = false;
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): LeakSanitizer asks by this name
extern "C" int __lsan_is_turned_off() { return static_cast<int>(forked); }

namespace skua::test {
namespace {

constexpr const char* kFlag = "--remote-rank";
constexpr int kChannel = STDIN_FILENO;

class Servant {
 public:
  Servant(Memory memory, std::size_t length)
      : memory_(memory), buffer_(std::make_unique<Guarded>(memory, length)) {}

  void run() {
    const Card card = rank_.card(*buffer_);
    ::send(kChannel, &card, sizeof card, MSG_NOSIGNAL);
    for (RemoteRank::Order order{};;) {
      if (order.verb != RemoteRank::Verb::go_away) sleep_until_ordered();
      if (recv(kChannel, &order, sizeof order, 0) != sizeof order) return;
      const ucs_status_t status = carry_out(order);
      ::send(kChannel, &status, sizeof status, MSG_NOSIGNAL);
      while (order.verb == RemoteRank::Verb::block) {
        if (rank_.progress() == 0) ucp_worker_wait(rank_.worker);
      }
    }
  }

 private:
  void sleep_until_ordered() {
    pollfd events[] = {{kChannel, POLLIN, 0}, {-1, POLLIN, 0}};
    require(ucp_worker_get_efd(rank_.worker, &events[1].fd), "ucp_worker_get_efd");
    while (events[0].revents == 0) {
      const bool idle = rank_.progress() == 0 && ucp_worker_arm(rank_.worker) == UCS_OK;
      if (!idle) std::this_thread::yield();
      poll(events, 2, idle ? -1 : 0);
    }
  }

  ucs_status_t carry_out(const RemoteRank::Order& order) {
    using enum RemoteRank::Verb;
    switch (order.verb) {
      case connect:
        peers_.push_back(&rank_.connect(order.card));
        break;
      case write:
        buffer_->write(order.seed, order.at, order.length);
        break;
      case check:
        return buffer_->holds(order.seed, order.at, order.length) ? UCS_OK : UCS_ERR_IO_ERROR;
      case send:
        return rank_.wait(rank_.send(*peers_.back(), buffer_->data(), order.length));
      case receive:
        return rank_.wait(rank_.receive(buffer_->data(), order.length));
      case scatter:
        return put_to_all(order);
      case fork:
        return have_children();
      case run_dry:
        while (dup(kChannel) >= 0) continue;
        break;
      case renew:
        rank_.unmap_all();
        [[fallthrough]];
      case renew_under_mapping: {
        const std::size_t length = buffer_->size();
        buffer_.reset();
        buffer_ = std::make_unique<Guarded>(memory_, length);
        break;
      }
      case is_blank:
        return buffer_->is_blank() ? UCS_OK : UCS_ERR_IO_ERROR;
      case go_away:
      case block:
        break;
    }
    return UCS_OK;
  }

  ucs_status_t put_to_all(const RemoteRank::Order& order) {
    buffer_->write(order.seed, order.at, order.length);
    std::vector<void*> requests;
    for (const Rank::Peer* peer : peers_) {
      requests.push_back(rank_.put(*peer, buffer_->data() + order.at, order.length, order.at));
      requests.push_back(rank_.flush(*peer));
    }
    ucs_status_t worst = UCS_OK;
    for (void* request : requests) {
      if (const ucs_status_t status = rank_.wait(request); status != UCS_OK) worst = status;
    }
    return worst;
  }

  ucs_status_t have_children() {
    const pid_t tidy = ::fork();
    if (tidy == 0) {
      forked = true;
      std::exit(0);
    }
    int status = -1;
    waitpid(tidy, &status, 0);
    if (::fork() == 0) {
      pollfd hang_up{kChannel, 0, 0};
      poll(&hang_up, 1, 60'000);
      _exit(0);
    }
    return status == 0 ? UCS_OK : UCS_ERR_IO_ERROR;
  }

  Memory memory_;
  std::unique_ptr<Guarded> buffer_;
  Rank rank_;
  std::vector<Rank::Peer*> peers_;
};

}  // namespace

RemoteRank::RemoteRank(Memory memory, std::size_t length) {
  int ends[2];
  require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0 ? UCS_OK : UCS_ERR_IO_ERROR,
          "socketpair");
  channel_ = FileDescriptor(ends[0]);
  const FileDescriptor theirs(ends[1]);
  std::string words[] = {"/proc/self/exe", kFlag, std::string(name_of(memory)), std::to_string(length)};
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), kChannel);
  const int error = posix_spawn(&pid_, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  require(error == 0 ? UCS_OK : UCS_ERR_IO_ERROR, "posix_spawn");
}

RemoteRank::~RemoteRank() {
  signal(SIGKILL);
  waitpid(pid_, nullptr, 0);
}

const Card& RemoteRank::card() {
  if (!card_ && recv(channel_.get(), &card_.emplace(), sizeof(Card), 0) != sizeof(Card)) {
    throw std::runtime_error("the remote rank did not start");
  }
  return *card_;
}

void RemoteRank::tell(const Order& order) const {
  ::send(channel_.get(), &order, sizeof order, MSG_NOSIGNAL);
}

ucs_status_t RemoteRank::outcome(Rank& own) const {
  ucs_status_t status = UCS_ERR_TIMED_OUT;
  own.until([&] { return recv(channel_.get(), &status, sizeof status, MSG_DONTWAIT) >= 0; }, 40s);
  return status;
}

void RemoteRank::signal(int number) const {
  kill(pid_, number);
  siginfo_t changed{};
  if (number != SIGCONT) waitid(P_PID, pid_, &changed, WEXITED | WSTOPPED | WNOWAIT);
}

bool RemoteRank::is_one(int argc, char** argv) { return argc == 4 && std::string_view(argv[1]) == kFlag; }

int RemoteRank::serve(char** argv) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Servant(*bench::memory_named(argv[2]), std::stoull(argv[3])).run();
  return 0;
}

}  // namespace skua::test
