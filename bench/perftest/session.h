#pragma once

#include <optional>

#include "memory/compute_load.h"
#include "perftest/exchange.h"
#include "perftest/options.h"
#include "perftest/report.h"

namespace skua::perftest {

// One side of a run. The client chooses each case and each round, and the server follows. After an
// exception operations may be in flight, so the process must end without destroying the session.
class Session {
 public:
  Session(Options& options, Control& control, Watchdog& watchdog)
      : options_(options), control_(control), watchdog_(watchdog) {}

  void lead(Report& report);
  void follow();

  // The case that is under way, for an error message; or empty.
  const std::string& activity() const { return activity_; }

 private:
  void open_link(const Connection& connection, const Placement& placement);
  void begin(const Case& setup, const Placement& placement);
  void end();
  Outcome lead_round(std::uint64_t iterations, const Meter::Progress& progress = {});
  std::uint64_t warm_up();
  void follow_rounds();

  Options& options_;
  Control& control_;
  Watchdog& watchdog_;
  std::unique_ptr<bench::ComputeLoad> load_;
  std::optional<Link> link_;
  std::optional<Exchange> exchange_;
  std::string activity_;
};

}  // namespace skua::perftest
