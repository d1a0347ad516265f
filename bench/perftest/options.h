#pragma once

#include <optional>
#include <string>
#include <vector>

#include "perftest/plan.h"

namespace skua::perftest {

// How a --local run tells its second process where the client is.
inline constexpr const char* kPeerSocketFlag = "--peer-socket";

struct Options {
  std::string host;
  std::uint16_t port = 13337;
  bool local = false;
  int peer_socket = -1;
  std::vector<std::string> peer_environment;  // NAME=VALUE, or NAME to remove it
  std::vector<int> cpus;

  std::vector<const Test*> tests;
  std::vector<std::uint64_t> sizes;
  std::uint64_t offset = 0;
  std::uint64_t iterations = 0;  // 0: as many as fit in `duration`
  std::uint64_t warmup = 10000;
  std::uint64_t window = 0;  // 0: the test's own
  double duration = 1;
  unsigned timeout = 120;
  std::uint64_t seed = 0;

  Placement placement;
  Placement peer_placement;
  bool memory_given = false;
  bool peer_memory_given = false;

  bool sleep = false;
  bool peer_failure_mode = false;
  bool verify = false;
  bool compute = false;
  bool json = false;

  bool is_client() const { return local || !host.empty(); }
};

// Exits after --help and --version, and with status 2 after a usage error.
Options parse_options(int argc, char** argv);

}  // namespace skua::perftest
