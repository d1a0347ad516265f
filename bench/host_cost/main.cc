// Times an 8-byte tagged host message over UCX's shared memory, in a process that may hold GPU memory. A
// message that names its memory type is never classified, so beside it shows what classifying costs.
#include <ucp/api/ucp.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <optional>
#include <stdexcept>
#include <vector>

#include "memory/buffer.h"
#include "transport/side.h"

namespace {

using namespace skua::bench;
using Clock = std::chrono::steady_clock;

constexpr int kRounds = 2000;  // each a typed batch and an untyped one
constexpr int kRoundTripsInBatch = 100;
constexpr std::chrono::seconds kPatience{10};

bool is_typed(int batch) { return batch % 2 == 0; }

class Peer {
 public:
  Peer() {
    ucp_params_t features{};
    features.field_mask = UCP_PARAM_FIELD_FEATURES;
    features.features = UCP_FEATURE_TAG;
    require(ucp_init(&features, nullptr, &context_), "ucp_init");
    ucp_worker_params_t in_turn{};
    in_turn.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    in_turn.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    require(ucp_worker_create(context_, &in_turn, &worker_), "creating a worker");
  }
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer() {
    ucp_worker_destroy(worker_);
    ucp_cleanup(context_);
  }

  void connect(const Peer& other) {
    ucp_address_t* address = nullptr;
    std::size_t length = 0;
    require(ucp_worker_get_address(other.worker_, &address, &length), "getting an address");
    ucp_ep_params_t wanted{};
    wanted.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    wanted.address = address;
    require(ucp_ep_create(worker_, &wanted, &endpoint_), "creating an endpoint");
    ucp_worker_release_address(other.worker_, address);
  }

  void name_type(bool typed) {
    param_.op_attr_mask = typed ? UCP_OP_ATTR_FIELD_MEMORY_TYPE : 0;
    param_.memory_type = UCS_MEMORY_TYPE_HOST;
  }

  void send() {
    ++sent_;
    wait(ucp_tag_send_nbx(endpoint_, &sent_, sizeof sent_, 0, &param_));
  }

  void receive() {
    const std::uint64_t expected = received_ + 1;
    wait(ucp_tag_recv_nbx(worker_, &received_, sizeof received_, 0, ~ucp_tag_t{0}, &param_));
    if (received_ != expected) throw std::runtime_error("a message arrived with other bytes");
  }

 private:
  void wait(void* request) {
    if (!UCS_PTR_IS_PTR(request)) return require(UCS_PTR_STATUS(request), "a message");
    std::optional<Clock::time_point> since;
    for (unsigned turn = 1; ucp_request_check_status(request) == UCS_INPROGRESS; ++turn) {
      ucp_worker_progress(worker_);
      if (turn % 65536 != 0) continue;  // the clock costs as much as a message
      if (!since) since = Clock::now();
      if (Clock::now() - *since > kPatience) throw std::runtime_error("the other worker is silent");
    }
    ucp_request_free(request);
  }

  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  ucp_request_param_t param_{};
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
};

// Prints the medians of half a round trip.
template <typename RoundTrip>
void measure(const char* name, int rounds, RoundTrip round_trip) {
  std::array<std::vector<double>, 2> times;
  for (int batch = 0; batch < 2 * rounds; ++batch) {
    const auto start = Clock::now();
    for (int i = 0; i < kRoundTripsInBatch; ++i) round_trip(is_typed(batch));
    const std::chrono::duration<double, std::nano> took = Clock::now() - start;
    times.at(is_typed(batch) ? 0 : 1).push_back(took.count() / kRoundTripsInBatch / 2);
  }
  for (auto& sorted : times) std::ranges::sort(sorted);
  const double typed = times[0][rounds / 2];
  const double untyped = times[1][rounds / 2];
  std::printf("%s: typed %.1f ns, untyped %.1f ns, %.3fx\n", name, typed, untyped, untyped / typed);
}

void answer(Peer& peer, bool typed) {
  peer.name_type(typed);
  peer.receive();
  peer.send();
}

}  // namespace

int main(int argc, char** argv) try {
  const auto memory = argc == 2 || argc == 3 ? memory_named(argv[1]) : std::nullopt;
  const long asked = argc == 3 ? std::strtol(argv[2], nullptr, 10) : kRounds;
  if (!memory || asked < 1 || asked > 1000000)
    throw std::runtime_error("usage: skua_host_cost MEMORY_TO_HOLD [ROUNDS]");
  const int rounds = static_cast<int>(asked);
  Peer first;
  Peer second;
  first.connect(second);
  second.connect(first);
  const Buffer held(*memory, 4096);

  measure("one thread", rounds, [&](bool typed) {
    first.name_type(typed);
    first.send();
    answer(second, typed);
    first.receive();
  });

  auto answering = std::async(std::launch::async, [&] {
    for (int i = 0; i < 2 * rounds * kRoundTripsInBatch; ++i)
      answer(second, is_typed(i / kRoundTripsInBatch));
  });
  measure("two threads", rounds, [&](bool typed) {
    first.name_type(typed);
    first.send();
    first.receive();
  });
  answering.get();
} catch (const std::exception& failure) {
  std::fprintf(stderr, "skua_host_cost: %s\n", failure.what());
  return 1;
}
