// Sends short messages between two workers, for callgrind to count the instructions of the functions named
// counted_*. It sleeps before each progress call, to keep idle polls out.
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "transport/side.h"

namespace {

using namespace skua::bench;

constexpr int kWarmUp = 160;
constexpr useconds_t kNap = 10000;
constexpr int kMaxNaps = 5000;
constexpr ucp_request_param_t kPlain{};

std::uint64_t payload;

}  // namespace

extern "C" {
[[gnu::noipa]] ucs_status_t counted_send(uct_ep_h endpoint) { return send_short(endpoint); }
[[gnu::noipa]] unsigned counted_receive(uct_worker_h worker) { return uct_worker_progress(worker); }
[[gnu::noipa]] unsigned counted_sender_progress(uct_worker_h worker) { return uct_worker_progress(worker); }

[[gnu::noipa]] void* counted_tag_receive(ucp_worker_h worker) {
  return ucp_tag_recv_nbx(worker, &payload, sizeof payload, 0, ~ucp_tag_t{0}, &kPlain);
}
[[gnu::noipa]] void* counted_tag_send(ucp_ep_h endpoint) {
  return ucp_tag_send_nbx(endpoint, &payload, sizeof payload, 0, &kPlain);
}
[[gnu::noipa]] unsigned counted_progress(ucp_worker_h worker) { return ucp_worker_progress(worker); }
[[gnu::noipa]] void counted_free(void* request) { ucp_request_free(request); }
}

namespace {

// Each exchange gives how many progress calls found that the message had not come yet.
class UctExchange {
 public:
  UctExchange(const char* transport, const char* device)
      : domain_(find_domain(transport, device)),
        from_(domain_.get(), transport, device),
        to_(domain_.get(), transport, device) {
    connect(from_, to_);
  }

  int operator()(bool counted) {
    const long awaited = to_.received + 1;
    uct_ep_h endpoint = from_.endpoints.front();
    bool sent = false;
    for (int naps = 0; naps < kMaxNaps; ++naps) {
      const ucs_status_t status = sent ? UCS_OK : counted ? counted_send(endpoint) : send_short(endpoint);
      if (status != UCS_ERR_NO_RESOURCE) require(status, "sending");
      sent = status == UCS_OK;
      usleep(kNap);
      counted ? counted_receive(to_.worker) : uct_worker_progress(to_.worker);
      counted ? counted_sender_progress(from_.worker) : uct_worker_progress(from_.worker);
      if (to_.received == awaited) return naps;
    }
    throw std::runtime_error("a message did not arrive");
  }

 private:
  Domain domain_;
  Side from_;
  Side to_;
};

// An expected tagged message of 8 bytes, in each direction by turns, as in a ping-pong.
class UcpExchange {
 public:
  UcpExchange(const char* transport, const char* device) {
    // Stock rc_verbs connects through ud_verbs.
    setenv("UCX_TLS", transport == std::string("rc_verbs") ? "rc_v" : transport, 1);
    setenv("UCX_NET_DEVICES", device, 1);
    ucp_params_t features{};
    features.field_mask = UCP_PARAM_FIELD_FEATURES;
    features.features = UCP_FEATURE_TAG;
    ucp_context_h context = nullptr;
    require(ucp_init(&features, nullptr, &context), "ucp_init");
    const ucp_worker_params_t plain{};
    for (ucp_worker_h& worker : workers_)
      require(ucp_worker_create(context, &plain, &worker), "creating a worker");
    for (const int side : {0, 1}) {
      ucp_address_t* address = nullptr;
      std::size_t length = 0;
      require(ucp_worker_get_address(workers_[1 - side], &address, &length), "getting an address");
      ucp_ep_params_t wanted{};
      wanted.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
      wanted.address = address;
      require(ucp_ep_create(workers_[side], &wanted, &endpoints_[side]), "creating an endpoint");
    }
  }

  int operator()(bool counted) {
    side_ = 1 - side_;
    ucp_worker_h to = workers_[1 - side_];
    void* receive = counted ? counted_tag_receive(to)
                            : ucp_tag_recv_nbx(to, &payload, sizeof payload, 0, ~ucp_tag_t{0}, &kPlain);
    void* send = counted ? counted_tag_send(endpoints_[side_])
                         : ucp_tag_send_nbx(endpoints_[side_], &payload, sizeof payload, 0, &kPlain);
    if (!UCS_PTR_IS_PTR(receive) || UCS_PTR_IS_ERR(send)) throw std::runtime_error("UCP refused a message");
    if (send != nullptr) ucp_request_free(send);
    for (int naps = 0; naps < kMaxNaps; ++naps) {
      usleep(kNap);
      for (ucp_worker_h worker : workers_) counted ? counted_progress(worker) : ucp_worker_progress(worker);
      if (ucp_request_check_status(receive) == UCS_INPROGRESS) continue;
      counted ? counted_free(receive) : ucp_request_free(receive);
      return naps;
    }
    throw std::runtime_error("a message did not arrive");
  }

 private:
  ucp_worker_h workers_[2]{};
  ucp_ep_h endpoints_[2]{};
  int side_ = 0;
};

template <class Exchange>
[[noreturn]] void run(Exchange exchange, long messages) {
  for (int i = 0; i < kWarmUp; ++i) exchange(false);
  long idle = 0;
  for (long i = 0; i < messages; ++i) idle += exchange(true);
  std::printf("%ld\n", idle);
  std::fflush(stdout);
  _exit(0);
}

}  // namespace

int main(int argc, char** argv) try {
  const long messages = argc == 4 || argc == 5 ? std::strtol(argv[3], nullptr, 10) : 0;
  const std::string layer = argc == 5 ? argv[4] : "uct";
  if (messages <= 0 || (layer != "uct" && layer != "ucp"))
    throw std::runtime_error("usage: skua_messages TRANSPORT DEVICE COUNT [uct|ucp]");
  if (layer == "ucp") run(UcpExchange(argv[1], argv[2]), messages);
  run(UctExchange(argv[1], argv[2]), messages);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "skua_messages: %s\n", failure.what());
  return 1;
}
