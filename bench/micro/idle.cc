// A progress call of skua_shm that finds nothing to do, against the number of peers that have exchanged a
// message with the worker. The peers are workers of this process, and stand still meanwhile.
#include <chrono>
#include <deque>

#include "micro/harness.h"
#include "transport/side.h"

namespace skua::micro {
namespace {

using bench::Side;
using Clock = std::chrono::steady_clock;

constexpr const char* kTransport = "skua_shm";
constexpr const char* kDevice = "memory";
constexpr std::chrono::seconds kConnectingLimit{60};
constexpr std::chrono::milliseconds kTick{10};  // of the coarsest kernel clock

class IdleProgress {
 public:
  explicit IdleProgress(int peers)
      : domain_(bench::find_domain(kTransport, kDevice)), measured_(domain_.get(), kTransport, kDevice) {
    for (int i = 0; i < peers; ++i) {
      Side& peer = peers_.emplace_back(domain_.get(), kTransport, kDevice);
      connect(measured_, peer);
      connect(peer, measured_);
      unsent_.insert(unsent_.end(), {measured_.endpoints.back(), peer.endpoints.back()});
    }
    exchange();
    // A ring is polled until the worker has seen the clock tick twice without a message.
    for (int round = 0; round < 5; ++round) {
      for (const auto end = Clock::now() + kTick; Clock::now() < end;) uct_worker_progress(measured_.worker);
    }
  }

  void operator()(State& state) const {
    for (auto _ : state) expect(uct_worker_progress(measured_.worker) == 0, "the worker was not idle");
  }

 private:
  void exchange() {
    const auto deadline = Clock::now() + kConnectingLimit;
    for (long received = 0; received < 2 * std::ssize(peers_);) {
      expect(Clock::now() < deadline, "the peers did not connect");
      std::erase_if(unsent_, [](uct_ep_h endpoint) {
        const ucs_status_t status = bench::send_short(endpoint);
        if (status != UCS_ERR_NO_RESOURCE) bench::require(status, "sending");
        return status == UCS_OK;
      });
      uct_worker_progress(measured_.worker);
      received = measured_.received;
      for (Side& peer : peers_) {
        uct_worker_progress(peer.worker);
        received += peer.received;
      }
    }
  }

  bench::Domain domain_;
  Side measured_;
  std::deque<Side> peers_;
  std::vector<uct_ep_h> unsent_;
};

}  // namespace

void add_idle_benchmarks() {
  for (const int peers : {1, 32, 256})
    add_case<IdleProgress>(fmt::format("idle_progress/{}/peers:{}", kTransport, peers), peers);
}

}  // namespace skua::micro
