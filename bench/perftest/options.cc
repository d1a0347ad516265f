#include "perftest/options.h"

#include <fmt/ranges.h>
#include <sched.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <random>
#include <stdexcept>

#include "config.h"

namespace skua::perftest {
namespace {

constexpr int kUsageError = 2;
constexpr std::uint64_t kMaxCount = std::uint64_t{1} << 48;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

std::optional<std::uint64_t> whole_number(std::string_view text) {
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

std::uint64_t parse_number(const std::string& text, std::uint64_t least, std::uint64_t most) {
  const auto value = whole_number(text);
  if (value && *value >= least && *value <= most) return *value;
  throw std::invalid_argument(fmt::format("'{}' is not a whole number from {} to {}", text, least, most));
}

std::uint64_t parse_size(const std::string& text) {
  const std::size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
  const auto value = whole_number(std::string_view(text).substr(0, digits));
  const std::string unit = CLI::detail::to_lower(text.substr(digits));
  int shift = 0;
  for (const std::string prefix : {"", "k", "m", "g"}) {
    const bool matches = unit == prefix || unit == prefix + "b" || (shift != 0 && unit == prefix + "ib");
    if (matches && value && *value <= kMaxSize >> shift) return *value << shift;
    shift += 10;
  }
  throw std::invalid_argument(fmt::format("'{}' is not a size such as 8, 64K or 10M, up to 1024G", text));
}

std::vector<std::uint64_t> parse_sizes(const std::string& text) {
  std::vector<std::uint64_t> sizes;
  for (const std::string& item : split(text, ',')) {
    const std::size_t colon = item.find(':');
    const std::uint64_t first = parse_size(item.substr(0, colon));
    const std::uint64_t last = colon == std::string::npos ? first : parse_size(item.substr(colon + 1));
    if (first > last) throw std::invalid_argument(fmt::format("the sweep '{}' ends below its start", item));
    for (std::uint64_t size = first; size <= last; size = std::max<std::uint64_t>(1, 2 * size)) {
      sizes.push_back(size);
    }
  }
  return sizes;
}

std::string test_names() {
  std::string names;
  for (const Test& test : kTests) names += fmt::format("{}, ", test.name);
  return names + "all";
}

std::vector<const Test*> parse_tests(const std::string& text) {
  std::vector<const Test*> tests;
  for (const std::string& name : split(text, ',')) {
    const std::size_t before = tests.size();
    for (const Test& test : kTests) {
      if (name == test.name || name == "all") tests.push_back(&test);
    }
    if (tests.size() == before) {
      throw std::invalid_argument(fmt::format("no test is called '{}'; choose from {}", name, test_names()));
    }
  }
  return tests;
}

std::string memory_names() { return fmt::format("{}", fmt::join(bench::memory_names(), ", ")); }

Memory parse_memory(const std::string& name) {
  if (const auto memory = bench::memory_named(name)) return *memory;
  throw std::invalid_argument(fmt::format("no memory is called '{}'; choose from {}", name, memory_names()));
}

// "A" stands for "A,A".
std::pair<std::string, std::string> parse_pair(const std::string& text) {
  const auto parts = split(text, ',');
  if (parts.size() > 2) throw std::invalid_argument(fmt::format("'{}' has more than two values", text));
  return {parts.front(), parts.back()};
}

void parse_placement(const std::string& text, Placement& placement) {
  const auto [send, receive] = parse_pair(text);
  placement.send = parse_memory(send);
  placement.receive = parse_memory(receive);
}

class Parser {
 public:
  Parser() {
    options_.sizes = {8};
    options_.seed = std::random_device()();
    app_.set_version_flag("--version", "skua_perftest " PACKAGE_VERSION);
    app_.footer("Without HOST or --local it waits for one client. See skua_perftest(1).");
    add_connection_flags();
    add_case_flags();
    add_run_flags();
  }

  Options parse(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
      if (options_.is_client() && options_.tests.empty()) {
        throw CLI::ValidationError("-t", "name a test: " + test_names());
      }
    } catch (const CLI::ParseError& error) {
      std::exit(app_.exit(error) == 0 ? 0 : kUsageError);
    }
    if (!options_.peer_memory_given) {
      options_.peer_placement.send = options_.placement.send;
      options_.peer_placement.receive = options_.placement.receive;
    }
    return options_;
  }

 private:
  using Text = const std::string&;

  CLI::Option* value(Text flag, Text type, Text help, const std::function<void(Text)>& take) {
    const auto checked = [flag, take](Text text) {
      try {
        take(text);
      } catch (const std::invalid_argument& error) {
        throw CLI::ValidationError(flag, error.what());
      }
    };
    return app_.add_option_function<std::string>(flag, checked, help)->type_name(type)->take_last();
  }

  template <class Number>
  CLI::Option* number(Text flag, Number& target, std::uint64_t least, std::uint64_t most, Text help) {
    return value(flag, "N", help, [=, &target](Text text) { target = parse_number(text, least, most); });
  }

  void add_connection_flags() {
    auto* host = app_.add_option("HOST", options_.host, "The server's name or address");
    auto* local = app_.add_flag("--local", options_.local, "Start both sides on this host")->excludes(host);
    number("-p", options_.port, 1, UINT16_MAX, "TCP port of the control connection (13337)");
    number(kPeerSocketFlag, options_.peer_socket, 0, INT_MAX, "")->group("");
    app_.add_option("--peer-env", options_.peer_environment, "Set, or without a value remove, in the peer")
        ->type_name("NAME[=VALUE]")
        ->allow_extra_args(false)
        ->needs(local);
    value("-c", "CPU,...", "Run on these CPUs; with --local, the peer takes the last", [this](Text text) {
      for (Text cpu : split(text, ',')) options_.cpus.push_back(parse_number(cpu, 0, CPU_SETSIZE - 1));
    });
    value("-E", "poll|sleep", "How to wait for completions (poll)", [this](Text text) {
      if (text != "poll" && text != "sleep") throw std::invalid_argument("choose from poll, sleep");
      options_.sleep = text == "sleep";
    });
    app_.add_flag("-e", options_.peer_failure_mode, "Create endpoints in UCP's peer-failure mode");
    number("--timeout", options_.timeout, 1, 1000000, "Fail after N seconds with no completion (120)");
  }

  void add_case_flags() {
    value("-t", "TEST,...", test_names(), [this](Text text) { options_.tests = parse_tests(text); });
    value("-s", "SIZE[:SIZE],...", "Message sizes; A:B doubles from A up to B (8)",
          [this](Text text) { options_.sizes = parse_sizes(text); });
    value("-m", "SEND[,RECEIVE]", memory_names() + " (host)", [this](Text text) {
      parse_placement(text, options_.placement);
      options_.memory_given = true;
    });
    value("--peer-mem", "SEND[,RECEIVE]", "The other side's memory (as -m)", [this](Text text) {
      parse_placement(text, options_.peer_placement);
      options_.peer_memory_given = true;
    });
    value("--device", "N[,PEER]", "Which GPU each side allocates on (0)", [this](Text text) {
      const auto [own, peer] = parse_pair(text);
      options_.placement.device = parse_number(own, 0, INT_MAX);
      options_.peer_placement.device = parse_number(peer, 0, INT_MAX);
    });
    value("--offset", "SIZE", "Start each message this far past a page boundary (0)",
          [this](Text text) { options_.offset = parse_size(text); });
  }

  void add_run_flags() {
    number("-n", options_.iterations, 1, kMaxCount, "Iterations (as many as fit in --duration)");
    number("-w", options_.warmup, 0, kMaxCount, "Warm-up iterations, cut short after 0.1 s (10000)");
    number("-O", options_.window, 0, kMaxWindow, "Operations in flight (32 in bandwidth tests, else 1)");
    value("--duration", "SECONDS", "Time for each test and size without -n (1)", [this](Text text) {
      const char* end = text.data() + text.size();
      double& seconds = options_.duration;
      if (std::from_chars(text.data(), end, seconds).ptr != end || !(seconds > 0 && seconds <= 1e7)) {
        throw std::invalid_argument(fmt::format("'{}' is not a positive number of seconds", text));
      }
    });
    app_.add_flag("--verify", options_.verify, "Send fresh data in each message and check every byte");
    number("--seed", options_.seed, 0, UINT64_MAX, "Seed of the data (random)");
    app_.add_flag("--compute", options_.compute, "Keep the client's NVIDIA GPU busy with kernels meanwhile");
    app_.add_flag("--json", options_.json, "Print one JSON object for each test and size");
  }

  CLI::App app_{"Measures and verifies UCP transfers of host and GPU memory.", "skua_perftest"};
  Options options_;
};

}  // namespace

Options parse_options(int argc, char** argv) { return Parser().parse(argc, argv); }

}  // namespace skua::perftest
