#include "perftest/local_peer.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstring>
#include <system_error>

#include "perftest/options.h"

namespace skua::perftest {
namespace {

std::vector<std::string> changed_environment(const std::vector<std::string>& changes) {
  std::vector<std::string> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) variables.emplace_back(*variable);
  for (const std::string& change : changes) {
    const std::string prefix = change.substr(0, change.find('=')) + '=';
    std::erase_if(variables, [&](const std::string& variable) { return variable.starts_with(prefix); });
    if (change.starts_with(prefix)) variables.push_back(change);
  }
  return variables;
}

std::vector<char*> c_strings(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (std::size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

[[noreturn]] void throw_errno(const char* call) {
  throw std::system_error(errno, std::generic_category(), call);
}

}  // namespace

LocalPeer::LocalPeer(const std::vector<std::string>& environment, const std::vector<std::string>& arguments) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) throw_errno("socketpair");
  socket_ = FileDescriptor(ends[0]);
  const FileDescriptor far_end(ends[1]);

  std::array<char, PATH_MAX> program{};
  if (readlink("/proc/self/exe", program.data(), program.size() - 1) < 0) throw_errno("/proc/self/exe");
  std::vector<std::string> words = {program.data(), kPeerSocketFlag, std::to_string(far_end.get())};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<std::string> variables = changed_environment(environment);
  const std::vector<char*> argv = c_strings(words);
  const std::vector<char*> envp = c_strings(variables);

  pid_ = fork();
  if (pid_ < 0) throw_errno("fork");
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    fcntl(far_end.get(), F_SETFD, 0);
    execve(argv[0], argv.data(), envp.data());
    _exit(127);
  }
}

std::optional<std::string> LocalPeer::reap(unsigned seconds) const {
  constexpr unsigned kStepMs = 5;
  int status = 0;
  for (unsigned waited_ms = 0; waitpid(pid_, &status, WNOHANG) == 0; waited_ms += kStepMs) {
    if (waited_ms / 1000 >= seconds) {
      kill(pid_, SIGKILL);
      return "the peer did not exit, and was killed";
    }
    poll(nullptr, 0, kStepMs);
  }
  if (WIFSIGNALED(status)) {
    return fmt::format("the peer ended by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
  }
  if (WEXITSTATUS(status) != 0) return fmt::format("the peer exited with status {}", WEXITSTATUS(status));
  return std::nullopt;
}

}  // namespace skua::perftest
