#include "perftest/report.h"

#include <fmt/core.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <nlohmann/json.hpp>
#include <system_error>

namespace skua::perftest {
namespace {

constexpr const char* kRow = "{:<12} {:>10} {:>10} {:>12} {:>10} {:>12} {:>8}  {}\n";
constexpr double kLogInterval = 5;

struct Rates {
  double latency_us;
  double messages_per_s;
  double gb_per_s;
  double rss_mib;
};

// An iteration of a ping-pong is two messages, one after the other.
Rates rates_of(const Case& setup, const Outcome& outcome) {
  const double hops = setup.test->ping_pong ? 2 : 1;
  const double messages_per_s = hops * outcome.iterations / outcome.seconds;
  return {outcome.median_seconds / hops * 1e6, messages_per_s, messages_per_s * setup.size / 1e9,
          outcome.max_rss_kib / 1024.0};
}

std::string size_text(std::uint64_t size) {
  const char* unit = "B";
  for (const char* larger : {"KiB", "MiB", "GiB"}) {
    if (size == 0 || size % 1024 != 0) break;
    size /= 1024;
    unit = larger;
  }
  return fmt::format("{} {}", size, unit);
}

std::string routes_text(const RouteBytes& bytes) {
  double total = 0;
  for (const std::uint64_t count : bytes) total += count;
  std::string text;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    if (bytes[i] == 0) continue;
    text += fmt::format("{}{} {:.3g}%", text.empty() ? "" : ", ", name_of(static_cast<Route>(i)),
                        100 * (bytes[i] / total));
  }
  return text.empty() ? "-" : text;
}

std::string memory_text(const Placement& placement) {
  if (placement.send == placement.receive) return std::string(name_of(placement.send));
  return fmt::format("{},{}", name_of(placement.send), name_of(placement.receive));
}

double six_digits(double value) { return std::stod(fmt::format("{:.6g}", value)); }

std::string json_line(const Case& setup, const Outcome& outcome, bool compute) {
  const Rates rates = rates_of(setup, outcome);
  nlohmann::ordered_json line;
  line["test"] = setup.test->name;
  line["size"] = setup.size;
  line["iterations"] = outcome.iterations;
  line["latency_us_p50"] = six_digits(rates.latency_us);
  line["bandwidth_gb_s"] = six_digits(rates.gb_per_s);
  line["messages_per_s"] = six_digits(rates.messages_per_s);
  line["verified"] = setup.verify;
  line["max_rss_mib"] = six_digits(rates.rss_mib);
  for (std::size_t i = 0; i < outcome.bytes.size(); ++i)
    line["bytes"][name_of(static_cast<Route>(i))] = outcome.bytes[i];
  if (compute) line["compute_speed"] = six_digits(outcome.compute_speed);
  return line.dump() + '\n';
}

std::string table_row(const Case& setup, const Outcome& outcome, bool compute) {
  std::string remarks = routes_text(outcome.bytes);
  if (compute) remarks += fmt::format("; kernels at {:.0f}%", 100 * outcome.compute_speed);
  const Rates rates = rates_of(setup, outcome);
  return fmt::format(kRow, setup.test->name, size_text(setup.size), outcome.iterations,
                     fmt::format("{:.2f}", rates.latency_us), fmt::format("{:.4f}", rates.gb_per_s),
                     fmt::format("{:.{}f}", rates.messages_per_s, rates.messages_per_s < 100 ? 2 : 0),
                     std::lround(rates.rss_mib), remarks);
}

}  // namespace

std::string describe(const Case& setup) {
  return fmt::format("{}, {}", setup.test->name, size_text(setup.size));
}

void Report::progress(const Case& setup, std::uint64_t done, std::uint64_t iterations, double seconds) {
  const std::string text =
      fmt::format("{}: {} of {} iterations, {:.3f} GB/s, {:.0f} s left", describe(setup), done, iterations,
                  rates_of(setup, {.iterations = done, .seconds = seconds}).gb_per_s,
                  seconds / done * (iterations - done));
  if (isatty(STDERR_FILENO) != 0) {
    fmt::print(stderr, "\033[K{}\r", text);
    progress_on_screen_ = true;
  } else if (seconds >= last_logged_ + kLogInterval) {
    fmt::print(stderr, "{}\n", text);
    last_logged_ = seconds;
  }
}

void Report::print_heading() {
  fmt::print(output_, "UCX {}, {} memory here and {} at the peer{}\n", ucp_get_version_string(),
             memory_text(options_.placement), memory_text(options_.peer_placement),
             options_.verify ? "; every byte checked, and the times include that" : "");
  fmt::print(output_, kRow, "test", "size", "iterations", "median us", "GB/s", "messages/s", "RSS MiB",
             "skua's routes");
}

void Report::add(const Case& setup, const Outcome& outcome) {
  if (std::exchange(progress_on_screen_, false)) fmt::print(stderr, "\033[K");
  last_logged_ = 0;
  if (!options_.json && !std::exchange(heading_printed_, true)) print_heading();
  fmt::print(output_, "{}", (options_.json ? json_line : table_row)(setup, outcome, options_.compute));
  if (std::fflush(output_) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot write results");
}

}  // namespace skua::perftest
