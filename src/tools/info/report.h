#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "md/route/path.h"
#include "tools/info/survey.h"

// The judgement of a survey. Nothing here looks at the host.
namespace skua::info {

enum class Confidence : std::uint8_t { inferred, registered, verified };
const char* name_of(Confidence confidence);

struct Pair {
  GpuEntry gpu;
  std::string nic;
  std::optional<Route> route;  // empty where no transfer would work
  Confidence confidence = Confidence::inferred;
  md::Distance distance = md::Distance::unknown;
  std::vector<md::Reason> reasons{};

  bool zero_copy() const { return route && route != Route::staged; }
  const char* route_name() const { return route ? name_of(*route) : "none"; }
};

// How one kind of memory travels between two GPUs, in two processes of the host.
struct MemoryRoute {
  std::string_view memory;
  std::optional<Route> route;  // empty where skua would not carry it
  Confidence confidence = Confidence::inferred;
  std::vector<md::Reason> reasons{};
  std::optional<IntraNodeTrial> untried{};  // the trial that would verify it

  const char* route_name() const { return route ? name_of(*route) : "none"; }
};

struct GpuPair {
  GpuEntry gpu;
  GpuEntry peer;  // may be the same
  std::vector<MemoryRoute> routes{};
};

struct Report {
  std::vector<Pair> pairs;
  std::vector<GpuPair> gpu_pairs;
  std::vector<md::Reason> problems;  // that are not one pair's
};

Report judge(const Survey& survey);

// Why skua_rc cannot use a port at all.
std::optional<md::Reason> judge_port(const Survey& survey, const NicPort& port);

std::vector<md::Reason> judge_ucx(const Survey& survey);

// The GPUs that are missing, left out or unusable.
std::vector<md::Reason> judge_gpus(const Survey& survey);

std::vector<GpuPair> judge_gpu_pairs(const Survey& survey);

md::Reason undecided(const Trial& trial);
md::Reason outranked(Route first, Route faster);
std::string fix_by_leaving_out(const Settings& settings, const std::vector<Route>& routes);

// Those that `to` lacks.
void add_reasons(std::vector<md::Reason>& to, const std::vector<md::Reason>& reasons);

// That of the GPU's surest zero-copy route; empty if it has none.
std::optional<Confidence> zero_copy_confidence(const Report& report, const GpuEntry& gpu);

// What stands between the host and a zero-copy route for each GPU; empty if nothing does.
std::vector<std::string> zero_copy_shortfalls(const Survey& survey, const Report& report);

}  // namespace skua::info
