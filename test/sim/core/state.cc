#include "sim/core/state.h"

#include <fnmatch.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "sim/core/dmabuf.h"
#include "sim/core/engine.h"

namespace skua::sim {
namespace {

constexpr const char* kAsync = "async";
constexpr int kMaxGpus = 8;
constexpr int kHang = -1;
constexpr int kCrash = -2;

struct Rule {
  std::string pattern;
  std::uint64_t first = 1;
  std::uint64_t last = UINT64_MAX;
  int error = 0;
  std::uint64_t matched = 0;
};

[[noreturn]] void refuse(const std::string& name, const std::string& value) {
  std::fprintf(stderr, "skua-sim: SKUA_SIM_%s cannot be '%s'; see docs/testing.md\n", name.c_str(),
               value.c_str());
  std::_Exit(125);
}

const char* variable(const std::string& name) {
  const char* value = std::getenv(("SKUA_SIM_" + name).c_str());
  return value != nullptr && *value != 0 ? value : nullptr;
}

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> items;
  for (std::size_t start = 0; start < list.size(); start += items.back().size() + 1) {
    items.push_back(list.substr(start, list.find(',', start) - start));
  }
  return items;
}

std::uint64_t parse_number(const std::string& name, const std::string& text, std::uint64_t most) {
  char* end = nullptr;
  std::uint64_t value = std::strtoull(text.c_str(), &end, 10);
  if (end == text.c_str()) refuse(name, text);
  const std::size_t unit = std::string("KMG").find(*end);
  if (unit != std::string::npos) value <<= 10 * (unit + 1), ++end;
  if (*end != 0 || value > most) refuse(name, text);
  return value;
}

template <class Number>
void read_number(const std::string& name, Number& setting, std::uint64_t most = INT32_MAX) {
  if (const char* text = variable(name)) setting = static_cast<Number>(parse_number(name, text, most));
}

void read_gpus(const std::string& name, std::uint32_t& mask) {
  const char* text = variable(name);
  for (const std::string& gpu : split(text != nullptr ? text : "")) {
    mask |= gpu == "all" ? ~0U : 1U << parse_number(name, gpu, kMaxGpus - 1);
  }
}

Rule parse_rule(std::string text) {
  Rule rule;
  if (const std::size_t equals = text.find('='); equals != std::string::npos) {
    const std::string code = text.substr(equals + 1);
    rule.error = code == "hang" ? kHang : code == "crash" ? kCrash : parse_number("FAIL", code, INT32_MAX);
    text.resize(equals);
  }
  if (const std::size_t colon = text.find(':'); colon != std::string::npos) {
    const bool onwards = text.back() == '+';
    if (onwards) text.pop_back();
    rule.first = parse_number("FAIL", text.substr(colon + 1), UINT64_MAX);
    if (rule.first == 0) refuse("FAIL", text);
    if (!onwards) rule.last = rule.first;
    text.resize(colon);
  }
  rule.pattern = text;
  return rule;
}

bool matches(const char* pattern, const char* function) {
  if (std::strcmp(function, kAsync) == 0) return std::strcmp(pattern, kAsync) == 0;
  const bool has_suffix = std::strncmp(function, "cu", 2) == 0;
  const std::string name(function, std::strcspn(function, has_suffix ? "_" : ""));
  return fnmatch(pattern, name.c_str(), 0) == 0;
}

class State final : public Control {
 public:
  State() {
    read_number("CUDA_GPUS", settings_.cuda_gpus, kMaxGpus);
    read_number("ROCM_GPUS", settings_.rocm_gpus, kMaxGpus);
    read_number("CUDA_VERSION", settings_.cuda_version);
    read_gpus("NO_GDR", settings_.no_gdr);
    read_gpus("NO_DMABUF", settings_.no_dmabuf);
    read_number("DELAY_US", settings_.delay_us);
    read_number("SEED", settings_.seed);
    read_gpus("NO_PEER_ACCESS", settings_.no_peer_access);
    read_number("NO_IMPORT", settings_.no_import, 1);
    read_number("GPU_BYTES", settings_.gpu_bytes, UINT64_MAX);
    read_number("SLICE_US", settings_.slice_us);
    read_number("NIC_DMABUF", settings_.nic_dmabuf, 1);
    read_number("PEERMEM", settings_.peermem, 1);
    read_number("BAR_BYTES", settings_.bar_bytes, UINT64_MAX);
    read_number("DROP_WRITES", settings_.drop_writes, 1);
    read_number("ACS", settings_.acs, 1);
    read_number("REPORT", reports_, 1);
    if (const char* rules = variable("FAIL")) fail(rules);
  }

  Settings& settings() override { return settings_; }

  void fail(const char* rules) override {
    const Lock lock;
    rules_.clear();
    for (const std::string& rule : split(rules)) rules_.push_back(parse_rule(rule));
    failures_ = 0;
    faults_were_set = true;
  }

  std::uint64_t failures() override {
    const Lock lock;
    return failures_;
  }

  std::uint64_t calls(const char* pattern) override {
    const Lock lock;
    std::uint64_t sum = 0;
    for (const auto& [function, count] : calls_) sum += matches(pattern, function) ? count : 0;
    return sum;
  }

  long live(const char* pattern) override {
    const Lock lock;
    forget_closed_dmabufs();
    long sum = 0;
    for (const auto& [kind, count] : live_by_kind) sum += fnmatch(pattern, kind.c_str(), 0) == 0 ? count : 0;
    return sum;
  }

  const char* describe_live() override {
    const Lock lock;
    forget_closed_dmabufs();
    description_.clear();
    for (const auto& [kind, count] : live_by_kind) {
      if (count != 0) description_ += (description_.empty() ? "" : " ") + kind + "=" + std::to_string(count);
    }
    return description_.c_str();
  }

  int exchange_delay(int delay_us) override {
    const Lock lock;
    return std::exchange(settings_.delay_us, delay_us);
  }

  void hold_copies(bool hold) override {
    const Lock lock;
    hold_work(hold);
  }

  void run_kernel(bool running) override {
    const Lock lock;
    run_application_kernel(running);
  }

  int injected_error(const char* function, int usual_error) {
    const Lock lock;
    ++calls_[function];
    int error = 0;
    for (Rule& rule : rules_) {
      if (!matches(rule.pattern.c_str(), function)) continue;
      ++rule.matched;
      if (rule.matched < rule.first || rule.matched > rule.last) continue;
      error = rule.error != 0 ? rule.error : usual_error;
    }
    if (error != 0) ++failures_;
    if (error != 0 && reports_) std::fprintf(stderr, "skua-sim: failing %s\n", function);
    if (error == kCrash) std::raise(SIGSEGV);
    while (error == kHang) pause();
    return error;
  }

  void report() {
    if (!reports_) return;
    std::fprintf(stderr, "skua-sim: calls=%lu failures=%lu live=[%s]\n", calls("*"), failures(),
                 describe_live());
  }

  std::atomic<bool> faults_were_set = false;
  std::map<std::string, long> live_by_kind;

 private:
  Settings settings_;
  bool reports_ = false;
  std::vector<Rule> rules_;
  std::uint64_t failures_ = 0;
  std::map<const char*, std::uint64_t> calls_;
  std::string description_;
};

int forks = 0;

void after_fork_in_child() {
  new (&mutex()) std::recursive_mutex;  // its owner is a thread of the parent
  ++forks;
  abandon_work();
}

[[gnu::constructor]] void watch_forks() {
  pthread_atfork([] { mutex().lock(); }, [] { mutex().unlock(); }, after_fork_in_child);
}

[[gnu::destructor]] void report_at_exit() { immortal<State>().report(); }

}  // namespace

std::recursive_mutex& mutex() {
  static constinit std::recursive_mutex the_mutex;
  return the_mutex;
}

Settings& settings() { return immortal<State>().settings(); }

int fork_depth() { return forks; }

int injected_error(const char* function, int usual_error) {
  return immortal<State>().injected_error(function, usual_error);
}

const std::atomic<bool>& faults_were_set() { return immortal<State>().faults_were_set; }

void count_live(const char* kind, long change) {
  const Lock lock;
  immortal<State>().live_by_kind[kind] += change;
}

void crash(const char* what) {
  std::fprintf(stderr, "skua-sim: %s\n", what);
  std::abort();
}

extern "C" Control* skua_sim_control() { return &immortal<State>(); }

}  // namespace skua::sim
