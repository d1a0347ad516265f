#include "perftest/session.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/resource.h>

#include <algorithm>
#include <climits>

namespace skua::perftest {
namespace {

constexpr double kWarmupSeconds = 0.1;

std::uint64_t max_rss_kib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}

Connection connection_for(const Options& options) {
  Connection connection{.sleep = options.sleep, .peer_failure_mode = options.peer_failure_mode};
  for (const Test* test : options.tests) {
    connection.features |= test->operation == Operation::tag  ? UCP_FEATURE_TAG
                           : test->operation == Operation::am ? UCP_FEATURE_AM
                                                              : UCP_FEATURE_RMA;
    connection.server_sends |= test->ping_pong;
  }
  return connection;
}

template <class... Values>
std::vector<std::uint64_t> words(Values... values) {
  return {static_cast<std::uint64_t>(values)...};
}

Message hello(const Connection& connection, const Placement& placement, bool insist) {
  return {Kind::hello,
          words(connection.features, connection.server_sends, connection.sleep, connection.peer_failure_mode,
                placement.send, placement.receive, placement.device, insist)};
}

Connection connection_in(const Message& hello) {
  return {hello.word(0), hello.word(1) != 0, hello.word(2) != 0, hello.word(3) != 0};
}

Placement placement_in(const Message& hello) {
  const std::uint64_t last_memory = bench::memory_names().size() - 1;
  return {static_cast<Memory>(hello.word(4, last_memory)), static_cast<Memory>(hello.word(5, last_memory)),
          static_cast<int>(hello.word(6, INT_MAX))};
}

bool insists(const Message& hello) { return hello.word(7) != 0; }

Message begin_case(const Case& setup) {
  return {Kind::begin_case, words(setup.test - kTests.data(), setup.size, setup.offset, setup.window,
                                  setup.seed, setup.verify)};
}

Case case_in(const Message& message) {
  return {&kTests[message.word(0, kTests.size() - 1)],
          message.word(1, kMaxSize),
          message.word(2, kMaxSize),
          std::max<std::uint64_t>(1, message.word(3, kMaxWindow)),
          message.word(4),
          message.word(5) != 0};
}

Message await_hello(Control& control) {
  for (;;) {
    if (auto message = control.try_receive()) {
      if (message->kind != Kind::hello) throw std::runtime_error("the peer is out of step");
      return *message;
    }
    pollfd peer{control.fd(), POLLIN, 0};
    poll(&peer, 1, -1);
  }
}

}  // namespace

// Like an application, it picks its GPU before it starts UCX.
void Session::open_link(const Connection& connection, const Placement& placement) {
  for (const Memory memory : {placement.send, placement.receive}) {
    try {
      bench::select_device(memory, placement.device);
    } catch (const std::exception& error) {
      throw std::runtime_error(
          fmt::format("cannot use {} memory on GPU {}: {}", name_of(memory), placement.device, error.what()));
    }
  }
  link_.emplace(control_, watchdog_, connection, options_.is_client());
}

void Session::begin(const Case& setup, const Placement& placement) {
  activity_ = describe(setup);
  if (setup.verify) activity_ += fmt::format(", seed {}", setup.seed);
  exchange_.emplace(*link_, setup, placement);
}

void Session::end() {
  exchange_->finish();
  exchange_.reset();
  activity_.clear();
}

void Session::lead(Report& report) {
  const Connection connection = connection_for(options_);
  control_.send(hello(connection, options_.peer_placement, options_.peer_memory_given));
  options_.peer_placement = placement_in(await_hello(control_));
  open_link(connection, options_.placement);
  if (options_.compute) load_ = bench::start_compute_load(options_.placement.device);

  std::uint64_t seed = options_.seed;
  for (const Test* test : options_.tests) {
    for (const std::uint64_t size : options_.sizes) {
      const std::uint64_t window = options_.window != 0 ? options_.window : test->window;
      const Case setup{test, size, options_.offset, window, seed++, options_.verify};
      link_->tell(begin_case(setup));
      begin(setup, options_.placement);
      const std::uint64_t iterations = warm_up();
      const Outcome outcome = lead_round(iterations, [&](std::uint64_t done, double seconds) {
        report.progress(setup, done, iterations, seconds);
      });
      link_->tell({Kind::end});
      end();
      report.add(setup, outcome);
    }
  }
  link_->tell({Kind::end});
  link_->disconnect();
}

// Gives the number of iterations to measure. Without -n that takes a warm-up, whatever -w says.
std::uint64_t Session::warm_up() {
  const bool needs_pace = options_.iterations == 0;
  const std::uint64_t most = needs_pace ? std::max<std::uint64_t>(options_.warmup, 100) : options_.warmup;
  double seconds = 0;
  double pace = 0;
  for (std::uint64_t done = 0; done < most && (seconds < kWarmupSeconds || (needs_pace && done < 2));) {
    const Outcome outcome = lead_round(std::min(done + 1, most - done));
    done += outcome.iterations;
    seconds += outcome.seconds;
    pace = std::max(pace, outcome.iterations / outcome.seconds);
  }
  return needs_pace ? std::max<std::uint64_t>(1, pace * options_.duration) : options_.iterations;
}

Outcome Session::lead_round(std::uint64_t iterations, const Meter::Progress& progress) {
  const RouteBytes before = bytes_so_far();
  Meter meter(iterations, progress);
  link_->tell({Kind::round, {iterations}});
  if (load_) load_->restart_clock();
  exchange_->run(iterations, meter);
  Outcome outcome = meter.stop();
  if (load_) outcome.compute_speed = load_->relative_speed();

  outcome.bytes = bytes_since(before);
  const Message peer = link_->await(Kind::usage);
  for (std::size_t i = 0; i < outcome.bytes.size(); ++i) outcome.bytes[i] += peer.word(i);
  outcome.max_rss_kib = std::max(max_rss_kib(), peer.word(outcome.bytes.size()));
  return outcome;
}

void Session::follow() {
  const Message request = await_hello(control_);
  const Connection connection = connection_in(request);
  const Placement placement =
      options_.memory_given && !insists(request) ? options_.placement : placement_in(request);
  control_.send(hello(connection, placement, true));
  open_link(connection, placement);

  for (Message next = link_->await_any(); next.kind == Kind::begin_case; next = link_->await_any()) {
    begin(case_in(next), placement);
    follow_rounds();
    end();
  }
  link_->disconnect();
}

void Session::follow_rounds() {
  for (Message next = link_->await_any(); next.kind == Kind::round; next = link_->await_any()) {
    const RouteBytes before = bytes_so_far();
    Meter unread(next.word(0));
    exchange_->run(next.word(0), unread);
    const RouteBytes bytes = bytes_since(before);
    Message usage{Kind::usage, {bytes.begin(), bytes.end()}};
    usage.words.push_back(max_rss_kib());
    link_->tell(usage);
  }
}

}  // namespace skua::perftest
