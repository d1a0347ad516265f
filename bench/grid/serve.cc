// A rank waits for a line from bench/compare, takes that sample with the others, and answers in one line:
//   WORK MEMORY SIZE COUNT BUSY SECONDS BUFFER_BYTES  ->  ok SECONDS_A_STEP COUNT STEPS KERNEL_SPEED
//   COUNTER...
#include <dlfcn.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <map>
#include <optional>
#include <sstream>
#include <system_error>
#include <utility>

#include "grid/work.h"
#include "memory/compute_load.h"

namespace skua::bench {
namespace {

using Counters = std::array<std::uint64_t, 10>;

// Null if the process has not loaded the library.
void* loaded_symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr ? dlsym(handle, name) : nullptr;
}

// Two CPUs for each rank, as a core with its hyperthreads, and away from CPU 0 where there is room.
void bind_to_cpus(int rank, int ranks) {
  cpu_set_t set;
  std::vector<int> cpus;
  if (sched_getaffinity(0, sizeof set, &set) != 0 || CPU_COUNT(&set) < 2 * ranks) return;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  const int first = 2 * rank + (CPU_COUNT(&set) >= 2 * ranks + 2 ? 2 : 0);
  CPU_ZERO(&set);
  CPU_SET(cpus[first], &set);
  CPU_SET(cpus[first + 1], &set);
  sched_setaffinity(0, sizeof set, &set);
}

class Channel {
 public:
  explicit Channel(const std::string& path) : socket_(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) {
    sockaddr_un address{AF_UNIX, {}};
    path.copy(address.sun_path, sizeof address.sun_path - 1);
    if (connect(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0)
      throw std::system_error(errno, std::generic_category(), path);
  }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() { close(socket_); }

  void write(const std::string& line) const { send(socket_, line.data(), line.size(), MSG_NOSIGNAL); }

  // Empty at the end.
  std::string read() const {
    std::array<char, 256> line{};
    const ssize_t length = TEMP_FAILURE_RETRY(recv(socket_, line.data(), line.size(), 0));
    return {line.data(), static_cast<std::size_t>(std::max<ssize_t>(length, 0))};
  }

 private:
  int socket_;
};

struct Request {
  explicit Request(const std::string& line) {
    std::istringstream words(line);
    std::string work;
    std::string kind;
    words >> work >> kind >> size >> count >> busy >> seconds >> buffer_bytes;
    const std::optional<Memory> named = memory_named(kind);
    if (!words || !named) throw std::invalid_argument("no request: " + line);
    pattern = pattern_named(work);
    memory = *named;
  }

  Pattern pattern{};
  Memory memory{};
  std::size_t size = 0;
  std::size_t count = 0;
  bool busy = false;
  double seconds = 0;
  std::size_t buffer_bytes = 0;
};

// How many messages make a step, and how many steps a sample.
struct Pace {
  // No first use of a buffer or a connection takes this long, so such a step needs no second look.
  static constexpr double kVerySlowSeconds = 0.6;
  // Pools and mappings come over the first steps, of which a slow cell's sample has but one or two.
  static constexpr std::size_t kWarmSteps = 16;
  static constexpr double kWarmSamples = 8;

  // Whether an attempt counts as a sample. If not, it was the warm-up, and the next is sized by it.
  // A window or a request is cut short where a part of it outlasts two samples: at that speed each
  // message costs the same, however many there are.
  bool accepts(const Request& request, double seconds, std::size_t taken) {
    const double step = seconds / taken;
    const bool was_warm = std::exchange(warm, true) || step > kVerySlowSeconds;
    if (count < request.count && step < 2 * request.seconds) {
      count = std::min(request.count, count * (step < request.seconds / 8 ? 8 : 2));
      warm = false;
      return false;
    }
    steps = std::clamp<std::size_t>(std::lround(request.seconds / step), 1, 16 * taken);
    steps_so_far += taken;
    seconds_so_far += seconds;
    return was_warm && seconds > request.seconds / 2 &&
           (steps_so_far > kWarmSteps || seconds_so_far > kWarmSamples * request.seconds);
  }

  std::size_t count;
  std::size_t steps = 1;
  bool warm = false;
  std::size_t steps_so_far = 0;
  double seconds_so_far = 0;
};

class Sampler {
 public:
  Sampler(Work& work, Team& team, Kernel* kernel) : work_(work), team_(team), kernel_(kernel) {}

  std::string sample(const std::string& line) {
    const Request request(line);
    provide_payload(request);
    const bool loading = request.busy && team_.rank() == 0;
    if (loading && !load_) load_ = start_compute_load(0, Kernels::occupying);
    if (loading) load_->resume();
    // A halo keeps its six messages. The others start with one, in case that is slow already.
    Pace& pace =
        paces_.try_emplace(line, Pace{request.pattern == Pattern::halo ? request.count : 1}).first->second;
    for (;;) {
      Step step(request.pattern, request.size, pace.count, team_);
      const std::size_t steps = pace.steps;
      if (steps >= 4) time(step, steps / 4, 0);
      if (loading) load_->restart_clock();
      const Counters before = counters();
      const double seconds = time(step, steps, (1 + attempts_++ % Payload::kShifts) * Payload::kShiftUnit);
      const Counters after = counters();
      if (!pace.accepts(request, seconds, steps)) continue;

      std::ostringstream answer;
      answer << "ok " << seconds / steps << ' ' << step.messages.size() << ' ' << steps << ' '
             << (loading ? load_->relative_speed() : 0);
      for (std::size_t i = 0; i < after.size(); ++i) answer << ' ' << after[i] - before[i];
      if (loading) load_->pause();
      work_.check(step, *payload_);
      team_.barrier();
      return answer.str();
    }
  }

  void release_payload() {
    if (payload_) work_.detach();
    team_.barrier();
    payload_.reset();
  }

 private:
  Counters counters() const {
    Counters values{};
    if (read_counters_ != nullptr) read_counters_(values.data(), values.size());
    return values;
  }

  void provide_payload(const Request& request) {
    if (payload_ && payload_->source.memory() == request.memory &&
        payload_->destination.size() == request.buffer_bytes) {
      return;
    }
    release_payload();
    payload_ = std::make_unique<Payload>(request.memory, request.buffer_bytes,
                                         is_host(request.memory) ? nullptr : kernel_);
    work_.attach(*payload_, team_);
  }

  // On the slowest rank. Only the last step has the shift.
  double time(Step& step, std::size_t steps, std::size_t last_shift) {
    team_.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (std::size_t i = 1; i <= steps; ++i) {
      step.shift = i == steps ? last_shift : 0;
      work_.run(step, *payload_);
    }
    return team_.max(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }

  Work& work_;
  Team& team_;
  Kernel* kernel_;
  void (*read_counters_)(std::uint64_t*, std::size_t) = reinterpret_cast<decltype(read_counters_)>(
      loaded_symbol("libskuacore.so.0", "skua_core_read_counters"));
  std::unique_ptr<Payload> payload_;
  std::unique_ptr<ComputeLoad> load_;
  std::map<std::string, Pace> paces_;
  std::size_t attempts_ = 0;
};

std::string greeting(const Work& work) {
  const auto ucx =
      reinterpret_cast<const char* (*)()>(loaded_symbol("libucp.so.0", "ucp_get_version_string"));
  const bool with_skua = loaded_symbol("libskuacore.so.0", "skua_core_read_counters") != nullptr;
  return std::string(with_skua ? "ok skua " : "ok stock ") + (ucx != nullptr ? ucx() : "none") + ' ' +
         work.version();
}

}  // namespace

int serve(const Placement& placement, const std::function<std::unique_ptr<Work>()>& start) {
  // These outlive a failure: taking them apart could wait for the other ranks.
  std::optional<Channel> channel;
  std::unique_ptr<Kernel> kernel;
  std::unique_ptr<Work> work;
  std::optional<Team> team;
  std::optional<Sampler> sampler;
  try {
    channel.emplace(placement.folder + "/socket");
    bind_to_cpus(placement.rank, placement.ranks);
    if (placement.gpu != "none") select_device(Memory::cuda, 0);
    work = start();
    if (placement.gpu == "cuda-kernels") kernel = load_kernel();
    team.emplace(placement.folder + "/team", placement.rank, placement.ranks, [&] { work->progress(); });
    work->connect(*team, kernel.get());
    team->barrier();
    sampler.emplace(*work, *team, kernel.get());
    channel->write(greeting(*work));
    for (std::string line = channel->read(); !line.empty(); line = channel->read())
      channel->write(sampler->sample(line));
    sampler->release_payload();
    work->disconnect();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rank %d: %s\n", placement.rank, error.what());
    if (channel) channel->write(error.what());
    _exit(1);
  }
}

}  // namespace skua::bench
