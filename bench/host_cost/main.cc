// Times an 8-byte tagged host message over UCX's shared memory, in a process that may hold GPU memory. Run
// with and without skua, it shows what telling host memory from a GPU's costs.
#include <ucp/api/ucp.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <vector>

#include "memory/buffer.h"
#include "transport/side.h"

namespace {

using namespace skua::bench;

constexpr int kBatches = 4000;
constexpr int kMessagesInBatch = 200;

// Two workers of one thread, so that the scheduler has no part in the figure.
class Exchange {
 public:
  explicit Exchange(bool names_type) {
    ucp_params_t features{};
    features.field_mask = UCP_PARAM_FIELD_FEATURES;
    features.features = UCP_FEATURE_TAG;
    require(ucp_init(&features, nullptr, &context_), "ucp_init");
    const ucp_worker_params_t plain{};
    require(ucp_worker_create(context_, &plain, &from_), "creating a worker");
    require(ucp_worker_create(context_, &plain, &to_), "creating a worker");
    ucp_address_t* address = nullptr;
    std::size_t length = 0;
    require(ucp_worker_get_address(to_, &address, &length), "getting an address");
    ucp_ep_params_t wanted{};
    wanted.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    wanted.address = address;
    require(ucp_ep_create(from_, &wanted, &endpoint_), "creating an endpoint");
    ucp_worker_release_address(to_, address);
    param_.op_attr_mask = names_type ? UCP_OP_ATTR_FIELD_MEMORY_TYPE : 0;
    param_.memory_type = UCS_MEMORY_TYPE_HOST;
  }
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() {
    ucp_worker_destroy(from_);
    ucp_worker_destroy(to_);
    ucp_cleanup(context_);
  }

  void operator()() {
    ++sent_;
    void* receive = ucp_tag_recv_nbx(to_, &received_, sizeof received_, 0, ~ucp_tag_t{0}, &param_);
    void* send = ucp_tag_send_nbx(endpoint_, &sent_, sizeof sent_, 0, &param_);
    if (!UCS_PTR_IS_PTR(receive) || UCS_PTR_IS_ERR(send)) throw std::runtime_error("UCP refused a message");
    if (send != nullptr) ucp_request_free(send);
    while (ucp_request_check_status(receive) == UCS_INPROGRESS) {
      if (ucp_worker_progress(to_) == 0) ucp_worker_progress(from_);
    }
    ucp_request_free(receive);
    if (received_ != sent_) throw std::runtime_error("a message arrived with other bytes");
  }

 private:
  ucp_context_h context_ = nullptr;
  ucp_worker_h from_ = nullptr;
  ucp_worker_h to_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  ucp_request_param_t param_{};
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
};

[[gnu::noinline]] double time_batch(Exchange& exchange) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kMessagesInBatch; ++i) exchange();
  const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
  return took.count() / kMessagesInBatch;
}

}  // namespace

int main(int argc, char** argv) try {
  const auto memory = argc == 2 || argc == 3 ? memory_named(argv[1]) : std::nullopt;
  if (!memory || (argc == 3 && std::string_view(argv[2]) != "typed"))
    throw std::runtime_error("usage: skua_host_cost MEMORY_TO_HOLD [typed]");
  Exchange exchange(argc == 3);
  const Buffer held(*memory, 4096);
  std::vector<double> times(kBatches);
  for (double& time : times) time = time_batch(exchange);
  std::ranges::sort(times);
  std::printf("best %.1f ns, median %.1f ns\n", times.front(), times[kBatches / 2]);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "skua_host_cost: %s\n", failure.what());
  return 1;
}
