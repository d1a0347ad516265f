#include <fcntl.h>
#include <fmt/core.h>
#include <sched.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <mutex>
#include <system_error>

#include "perftest/local_peer.h"
#include "perftest/session.h"

namespace skua::perftest {
namespace {

constexpr unsigned kExitSeconds = 3;

int results_fd = STDOUT_FILENO;

// UCX logs to standard output, even from its constructors, which run before main.
void reserve_stdout_for_json(int argc, char** argv, char**) {
  for (int i = 1; i < argc && results_fd == STDOUT_FILENO; ++i) {
    if (std::strcmp(argv[i], "--json") != 0) continue;
    results_fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    dup2(STDERR_FILENO, STDOUT_FILENO);
  }
}
[[gnu::used, gnu::section(".preinit_array")]] const auto kBeforeLibraries = &reserve_stdout_for_json;

void run_on(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  cpu_set_t set{};
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot run on the CPUs of -c");
  }
}

class Program {
 public:
  explicit Program(Options options) : options_(std::move(options)), control_(reach_peer()) {}

  int run() {
    run_on(options_.cpus);
    std::FILE* results = results_fd == STDOUT_FILENO ? stdout : fdopen(results_fd, "w");
    if (results == nullptr) throw std::runtime_error("standard output is closed");
    Report report(options_, results);
    Watchdog watchdog(control_.fd(), options_.timeout, [this](const std::string& why) { fail(why); });
    Session session(options_, control_, watchdog);
    try {
      options_.is_client() ? session.lead(report) : session.follow();
    } catch (const PeerFailure& error) {
      fail(error.what());
    } catch (const std::exception& error) {
      fail(session.activity().empty() ? error.what() : session.activity() + ": " + error.what());
    }
    if (const auto ending = peer_ ? peer_->reap(options_.timeout) : std::nullopt) {
      throw std::runtime_error(*ending);
    }
    return 0;
  }

 private:
  Control reach_peer() {
    if (options_.peer_socket >= 0) return Control(FileDescriptor(options_.peer_socket));
    if (!options_.host.empty()) return Control::connect_to(options_.host, options_.port);
    if (!options_.local) return Control::accept_one(options_.port);

    std::vector<std::string> arguments = {"--timeout", std::to_string(options_.timeout)};
    if (!options_.cpus.empty())
      arguments.insert(arguments.end(), {"-c", std::to_string(options_.cpus.back())});
    if (options_.cpus.size() > 1) options_.cpus.pop_back();
    return Control(peer_.emplace(options_.peer_environment, arguments).take_socket());
  }

  // From either thread. With operations in flight nothing can be torn down in order.
  [[noreturn]] void fail(const std::string& why) {
    failing_.lock();
    std::fflush(stdout);
    std::string text = why;
    try {
      control_.send({Kind::failure, {}, why});
    } catch (const std::exception& last_words) {
      if (text != last_words.what() && !text.starts_with("the peer"))
        text += fmt::format("; {}", last_words.what());
    }
    shutdown(control_.fd(), SHUT_WR);

    // The two sides of a --local run share standard error, so the client speaks for both.
    const auto ending = peer_ ? peer_->reap(kExitSeconds) : std::nullopt;
    if (ending && !ending->ends_with("status 1")) text += "; " + *ending;
    if (options_.peer_socket < 0) fmt::print(stderr, "skua_perftest: {}\n", text);
    _exit(1);
  }

  Options options_;
  std::optional<LocalPeer> peer_;
  Control control_;
  std::mutex failing_;
};

}  // namespace
}  // namespace skua::perftest

int main(int argc, char** argv) {
  try {
    return skua::perftest::Program(skua::perftest::parse_options(argc, argv)).run();
  } catch (const std::exception& error) {
    fmt::print(stderr, "skua_perftest: {}\n", error.what());
    return 1;
  }
}
