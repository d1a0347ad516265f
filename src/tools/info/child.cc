#include "tools/info/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <thread>

#include "base/file_descriptor.h"
#include "tools/info/manifest.h"

namespace skua::info {
namespace {

using namespace std::chrono_literals;

// A message is a step, a newline, a manifest and a NUL. The last one has no step.
[[noreturn]] void be_child(Answers& answers, int pipe, const std::function<void(const Announce&)>& work) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  // UCX's handlers print a backtrace, or wait for a debugger.
  for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) std::signal(number, SIG_DFL);

  const Announce announce = [&](const std::string& step) {
    if (dprintf(pipe, "%s\n%s%c", step.c_str(), to_text({{}, answers, {}}).c_str(), 0) < 0) _exit(1);
  };
  try {
    work(announce);
    announce("");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "skua_info: %s\n", error.what());
  }
  std::fflush(stdout);
  _exit(0);
}

enum class Ending : std::uint8_t { finished, closed, timed_out };

Ending listen(int pipe, std::chrono::milliseconds limit, Answers& answers, std::string& step) {
  std::string pending;
  for (;;) {
    pollfd watched{pipe, POLLIN, 0};
    if (TEMP_FAILURE_RETRY(poll(&watched, 1, static_cast<int>(limit.count()))) == 0) return Ending::timed_out;
    char buffer[16384];
    const ssize_t count = TEMP_FAILURE_RETRY(read(pipe, buffer, sizeof buffer));
    if (count <= 0) return Ending::closed;
    pending.append(buffer, count);
    for (std::size_t end = 0; (end = pending.find('\0')) != std::string::npos; pending.erase(0, end + 1)) {
      const std::string_view message(pending.data(), end);
      step = message.substr(0, message.find('\n'));
      if (auto manifest = parse_manifest(message.substr(step.size()))) answers = std::move(manifest->answers);
      if (step.empty()) return Ending::finished;
    }
  }
}

// A process that is stuck inside a driver outlives even SIGKILL, so the wait is bounded.
std::optional<int> reap(pid_t child) {
  for (int tries = 0; tries < 2000; ++tries) {
    int status = 0;
    if (const pid_t reaped = waitpid(child, &status, WNOHANG); reaped != 0)
      return reaped > 0 ? std::optional(status) : std::nullopt;
    std::this_thread::sleep_for(1ms);
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> in_child(Answers& answers, std::chrono::seconds limit,
                                    const std::function<void(const Announce&)>& work) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return system_failure("pipe", errno).message;
  const FileDescriptor from_child(ends[0]);
  FileDescriptor to_parent(ends[1]);
  std::signal(SIGCHLD, SIG_DFL);
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child < 0) return system_failure("fork", errno).message;
  if (child == 0) be_child(answers, to_parent.get(), work);
  to_parent.reset();

  std::string step = "starting a child process";
  const Ending ending = listen(from_child.get(), limit, answers, step);
  if (ending == Ending::timed_out) kill(child, SIGKILL);
  const auto status = reap(child);
  if (ending == Ending::finished) return std::nullopt;
  if (ending == Ending::timed_out) return fmt::format("{} hung for {} s", step, limit.count());
  if (status && WIFSIGNALED(*status))
    return fmt::format("{} crashed ({})", step, strsignal(WTERMSIG(*status)));
  return fmt::format("{} ended the process", step);
}

}  // namespace skua::info
