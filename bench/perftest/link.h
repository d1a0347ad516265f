#pragma once

#include <ucp/api/ucp.h>

#include <chrono>
#include <deque>
#include <memory>
#include <span>

#include "perftest/control.h"
#include "perftest/plan.h"
#include "perftest/watchdog.h"

namespace skua::perftest {

using Clock = std::chrono::steady_clock;

template <class Handle, auto release>
using Owned =
    std::unique_ptr<std::remove_pointer_t<Handle>, std::integral_constant<decltype(release), release>>;

// Throws unless `status` is UCS_OK.
void require(ucs_status_t status, const char* call);

// An operation that UCP has accepted.
struct Request {
  const char* call = nullptr;
  ucs_status_ptr_t handle = nullptr;  // null once it has finished
};

// A UCP worker connected to the peer's. It progresses the worker in every wait, and throws when an
// operation or the peer fails.
class Link {
 public:
  Link(Control& control, Watchdog& watchdog, const Connection& connection, bool is_client);

  bool is_client() const { return is_client_; }
  ucp_context_h context() const { return context_.get(); }
  ucp_ep_h endpoint() const { return endpoint_; }

  // As ucx_perftest does, tells UCP to choose its protocols for bandwidth and not for latency.
  void expect_stream(bool stream);

  // Messages are numbered, and received in that order.
  Request send(Operation operation, std::span<const std::byte> from, const std::uint64_t& number);
  Request receive(Operation operation, std::span<std::byte> to, std::uint64_t number);
  Request put(std::span<const std::byte> from, std::uint64_t address, ucp_rkey_h key);
  Request get(std::span<std::byte> to, std::uint64_t address, ucp_rkey_h key);
  void finish(Request& request);
  void flush();

  void tell(const Message& message = {}) { control_.send(message); }
  Message await_any();
  Message await(Kind kind = Kind::step);

  // Without `may_sleep` it polls even under -E sleep, for what raises no event.
  template <class Condition>
  void wait_until(Condition done, bool may_sleep = true) {
    idle_polls_ = 0;
    resting_ = false;
    while (!done()) progress(may_sleep);
    watchdog_.beat();
  }

  // Both sides call it.
  void disconnect();

 private:
  struct Arrival {
    std::uint64_t number;
    void* descriptor;
    std::size_t length;
  };

  static ucs_status_t on_message(void* link, const void* header, std::size_t header_length, void* data,
                                 std::size_t length, const ucp_am_recv_param_t* param);
  void create_worker(std::uint64_t features);
  void connect(const std::string& address);
  void progress(bool may_sleep);
  void rest();
  void sleep_on_worker();

  Control& control_;
  Watchdog& watchdog_;
  Connection connection_;
  bool is_client_;
  Owned<ucp_context_h, ucp_cleanup> context_;
  Owned<ucp_worker_h, ucp_worker_destroy> worker_;
  ucp_ep_h endpoint_ = nullptr;
  ucs_status_t endpoint_status_ = UCS_OK;
  ucp_request_param_t parameters_{};
  std::deque<Arrival> arrivals_;
  std::uint64_t idle_polls_ = 0;
  Clock::time_point idle_since_;
  bool resting_ = false;
  bool awaiting_peer_ = false;
};

}  // namespace skua::perftest
