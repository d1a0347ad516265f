#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "memory/buffer.h"
#include "perftest/route_bytes.h"

// What the two sides of the benchmark agree on, and what comes out.
namespace skua::perftest {

using bench::Memory;

enum class Operation : std::uint8_t { tag, am, put, get };

struct Test {
  std::string_view name;
  Operation operation;
  bool ping_pong;
  std::uint64_t window;  // ucx_perftest's default
};

inline constexpr std::array<Test, 7> kTests = {{
    {"tag_lat", Operation::tag, true, 1},
    {"tag_bw", Operation::tag, false, 32},
    {"ucp_am_lat", Operation::am, true, 1},
    {"ucp_am_bw", Operation::am, false, 32},
    {"ucp_put_lat", Operation::put, true, 1},
    {"ucp_put_bw", Operation::put, false, 32},
    {"ucp_get", Operation::get, false, 1},
}};

inline constexpr std::uint64_t kMaxSize = std::uint64_t{1} << 40;
inline constexpr std::uint64_t kMaxWindow = 65536;

// One side's buffers. A get reads the server's `receive` buffer into the client's `send` buffer.
struct Placement {
  Memory send = Memory::host;
  Memory receive = Memory::host;
  int device = 0;
};

// What holds for a whole connection.
struct Connection {
  std::uint64_t features = 0;  // UCP_FEATURE_*
  bool server_sends = false;   // otherwise the server creates no endpoint
  bool sleep = false;
  bool peer_failure_mode = false;
};

// One test at one size.
struct Case {
  const Test* test = nullptr;
  std::uint64_t size = 0;
  std::uint64_t offset = 0;
  std::uint64_t window = 1;
  std::uint64_t seed = 0;
  bool verify = false;
};

struct Outcome {
  std::uint64_t iterations = 0;
  double seconds = 0;
  double median_seconds = 0;  // of one iteration
  std::uint64_t max_rss_kib = 0;
  RouteBytes bytes{};
  double compute_speed = 0;  // of the kernels beside the transfers, against their speed alone
};

}  // namespace skua::perftest
