// Random jobs of three processes over UCP, with every byte held against a model. docs/testing.md has the
// variables that steer it. This process starts neither UCX nor a driver, so it can fork its ranks.
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <sstream>

#include "gtest/tl/model/actor.h"
#include "gtest/tl/model/judge.h"
#include "gtest/tl/model/script.h"

namespace skua::test::model {
namespace {

constexpr const char* kUsualMemories =
    "host,cuda,cuda-managed,cuda-vmm,cuda-vmm-nordma,cuda-vmm-fd,cuda-pool,cuda-pinned,rocm,rocm-managed,"
    "rocm-pinned";

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

std::vector<std::string> list_setting(const char* name, const char* otherwise) {
  std::istringstream text(setting(name, otherwise));
  std::vector<std::string> words;
  for (std::string word; std::getline(text, word, ',');) words.push_back(word);
  return words;
}

Script::Options read_options(std::uint64_t seed) {
  Script::Options options{{},
                          {},
                          std::stoull(setting("SKUA_MODEL_BYTES", "2000000")),
                          setting("SKUA_MODEL_ATOMICS", seed % 2 == 0 ? "1" : "0") == "1",
                          !on_shm(),
                          setting("UCX_SKUA_ROUTES", "staged").find("staged") == std::string::npos};
  if (options.most_bytes < 8192 || options.most_bytes > kMostBytes)
    throw std::out_of_range("SKUA_MODEL_BYTES");
  for (const std::string& name : list_setting("SKUA_MODEL_MEMORY", kUsualMemories))
    options.memories.push_back(bench::memory_named(name).value());
  const std::vector<std::string> faults = list_setting("SKUA_MODEL_FAULTS", "");
  for (std::size_t i = 0; i < Script::kFaultNames.size(); ++i) {
    if (faults.empty() ? i != 0 : std::ranges::count(faults, Script::kFaultNames[i]) != 0)
      options.faults.push_back(static_cast<Script::Fault>(i));
  }
  if (options.faults.size() < faults.size()) throw std::invalid_argument("SKUA_MODEL_FAULTS");
  return options;
}

class Job {
 public:
  Job(std::uint64_t seed, bool atomics) : seed_(seed), atomics_(atomics) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() {
    for (Process& process : processes_) {
      if (process.pid > 0) kill(process.pid, SIGKILL);
      reap(process);
    }
    munmap(&mailboxes, sizeof mailboxes);
  }

  // Leaves the outcomes in `round`, also when it throws.
  void run(Round& round) {
    std::array<std::size_t, kRanks> used{};
    std::vector<std::array<Cue, kRanks>> cues;
    std::string fault;
    for (const Phase& phase : round.phases) {
      auto& cue = cues.emplace_back();
      for (int rank = 0; rank < kRanks; ++rank) {
        cue[rank].first = used[rank];
        for (const Operation& operation : phase[rank])
          mailboxes[rank].operations.at(used[rank]++) = operation;
        cue[rank].end = used[rank];
        if (!phase[rank].empty()) tell(rank, cue[rank]);
      }
      for (int rank = 0; rank < kRanks && fault.empty(); ++rank) {
        if (!phase[rank].empty())
          fault = await(rank, std::ranges::count(phase[rank], Verb::die, &Operation::verb) != 0);
      }
      if (!fault.empty()) break;
    }
    for (std::size_t i = 0; i < cues.size(); ++i) {
      for (int rank = 0; rank < kRanks; ++rank) {
        std::vector<Operation>& list = round.phases[i][rank];
        std::copy_n(&mailboxes[rank].operations[cues[i][rank].first], list.size(), list.begin());
      }
    }
    if (!fault.empty()) throw std::runtime_error(fault);
  }

  // A sanitizer's findings end a rank with an error.
  void expect_clean_exits() {
    for (Process& process : processes_) {
      if (const int status = reap(process); status != 0)
        throw std::runtime_error("a rank left with status " + std::to_string(status));
    }
  }

  Mailboxes& mailboxes = *static_cast<Mailboxes*>(
      mmap(nullptr, sizeof(Mailboxes), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));

 private:
  struct Process {
    pid_t pid = -1;
    int channel = -1;
  };

  static int reap(Process& process) {
    int status = 0;
    if (process.pid > 0) waitpid(process.pid, &status, 0);
    if (process.pid > 0) close(process.channel);
    process = {};
    return status;
  }

  void tell(int rank, Cue cue) {
    if (processes_[rank].pid < 0) spawn(rank);
    send(processes_[rank].channel, &cue, sizeof cue, MSG_NOSIGNAL);
  }

  void spawn(int rank) {
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0 ? UCS_OK : UCS_ERR_IO_ERROR, "socketpair");
    std::fflush(nullptr);
    processes_[rank] = {fork(), ends[0]};
    if (processes_[rank].pid == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      setenv("SKUA_SIM_SEED", std::to_string(seed_ % 1'000'000 * kRanks + rank).c_str(), 1);
      try {
        act(rank, mailboxes, ends[1], {.polls = (seed_ + rank) % kRanks == 0, .atomics = atomics_});
      } catch (const std::exception& error) {
        std::fprintf(stderr, "rank %d: %s\n", rank, error.what());
        _exit(1);
      }
      std::exit(0);
    }
    close(ends[1]);
  }

  // Gives what went wrong, if anything. A rank that crashes may leave another waiting, or end it.
  std::string await(int rank, bool dies) {
    const int patience_ms =
        std::stoi(setting("SKUA_MODEL_PATIENCE", "40")) * std::stoi(setting("SKUA_SLOWNESS", "1")) * 1000;
    pollfd answer{processes_[rank].channel, POLLIN, 0};
    const bool answered = poll(&answer, 1, patience_ms) > 0;
    char byte = 0;
    if (answered && recv(answer.fd, &byte, 1, 0) == 1) return "";
    const int status = answered ? reap(processes_[rank]) : 0;
    if (dies && status == SIGKILL) return "";
    std::string fault = "rank " + std::to_string(rank) +
                        (answered ? " ended with status " + std::to_string(status) : " hangs");
    for (int other = 0; other < kRanks; ++other) {
      siginfo_t ended{};
      if (processes_[other].pid > 0)
        waitid(P_PID, processes_[other].pid, &ended, WEXITED | WNOHANG | WNOWAIT);
      if (ended.si_pid == 0) continue;
      fault += "; rank " + std::to_string(other) + " ended with signal or status " +
               std::to_string(ended.si_status);
    }
    return fault;
  }

  std::uint64_t seed_;
  bool atomics_;
  std::array<Process, kRanks> processes_;
};

class Model : public testing::Test {
 protected:
  Model() {
    setenv("UCX_TLS", (wire_name() + ",skua_cuda,skua_rocm").c_str(), 0);
    setenv("UCX_WARN_INVALID_CONFIG", "n", 0);
    setenv("UCX_KEEPALIVE_INTERVAL", "200ms", 0);
  }

  void play(std::uint64_t seed, int rounds) {
    const Script::Options options = read_options(seed);
    Script script(seed, options);
    Job job(seed, options.atomics);
    Judge judge({&job.mailboxes[0].evidence, &job.mailboxes[1].evidence, &job.mailboxes[2].evidence});
    std::map<std::pair<int, int>, std::string> areas;
    Round round;
    int number = 0;
    try {
      for (; number <= 2 * rounds + 1; ++number) {
        round = number == 0 ? script.start() : number % 2 == 1 ? script.traffic() : script.recovery();
        if (number > 2 * rounds) round = {"the end", {{{{{Verb::leave}}, {{Verb::leave}}, {{Verb::leave}}}}}};
        job.run(round);
        judge.judge(round);
        for_each_operation(round, [&](int rank, const Operation& operation) {
          if (operation.verb == Verb::allocate) areas[{rank, operation.area}] = describe(rank, operation);
          errors += static_cast<int>(operation.has_peer() && operation.status != UCS_OK);
          ++operations;
        });
      }
      job.expect_clean_exits();
    } catch (const std::exception& error) {
      for (const auto& [place, text] : areas) std::printf("  %s\n", text.c_str());
      for_each_operation(round, [](int rank, const Operation& operation) {
        std::printf("  %s\n", describe(rank, operation).c_str());
      });
      ADD_FAILURE() << "round " << (number + 1) / 2 << " (" << round.title << "): " << error.what()
                    << "\nReplay it with SKUA_MODEL_SEED=" << seed
                    << " SKUA_MODEL_JOBS=1 and the same other settings.";
    }
    for (const Mailbox& mailbox : job.mailboxes) {
      for (const auto& [route, index] : kCounters) carried[route] += mailbox.counters[index];
    }
  }

  template <class Visit>
  static void for_each_operation(const Round& round, Visit visit) {
    for (const Phase& phase : round.phases) {
      for (int rank = 0; rank < kRanks; ++rank) {
        for (const Operation& operation : phase[rank]) visit(rank, operation);
      }
    }
  }

  static constexpr std::pair<const char*, int> kCounters[] = {{"dmabuf", 0}, {"peermem", 1}, {"staged", 2},
                                                              {"host", 3},   {"ipc", 8},     {"relay", 9}};
  std::map<std::string, std::uint64_t> carried;
  int operations = 0;
  int errors = 0;
};

TEST_F(Model, EveryByteIsRightAndNoErrorIsLost) {
  const std::uint64_t first = std::stoull(setting("SKUA_MODEL_SEED", "1"));
  const std::uint64_t end = first + std::stoull(setting("SKUA_MODEL_JOBS", "2"));
  for (std::uint64_t seed = first; seed < end && !HasFailure(); ++seed)
    play(seed, std::stoi(setting("SKUA_MODEL_ROUNDS", "30")));
  std::printf("%d operations, %d with an error; bytes:", operations, errors);
  for (const auto& [route, bytes] : carried) std::printf(" %s=%lu", route.c_str(), bytes);
  std::printf("\n");
  if (HasFailure()) return;
  for (const std::string& route : list_setting("SKUA_MODEL_ROUTES", ""))
    EXPECT_GT(carried.at(route), 0) << route;
}

}  // namespace
}  // namespace skua::test::model
