// What UCP makes of the GPU memory domain. SKUA_TEST_WIRES names the wires (default: self and sm).
#include <ucp/api/ucp.h>

#include <stdexcept>

#include "base/ucx/plugin.h"
#include "gpu/cuda_application.h"
#include "gtest/md/gpu/gpu_fixture.h"
#include "md/gpu/domain.h"
#include "tl/copy/interface.h"

namespace skua::test {
namespace {

using bench::Buffer;
using bench::Memory;

void require(ucs_status_t status) {
  if (status != UCS_OK) throw std::runtime_error(ucs_status_string(status));
}

class Node {
 public:
  explicit Node(const std::string& copy_transports) {
    const char* wires = std::getenv("SKUA_TEST_WIRES");
    ucp_config_t* config = nullptr;
    require(ucp_config_read(nullptr, nullptr, &config));
    require(ucp_config_modify(config, "TLS",
                              fmt::format("{},{}", wires ? wires : "self,sm", copy_transports).c_str()));
    ucp_params_t parameters{};
    parameters.field_mask = UCP_PARAM_FIELD_FEATURES;
    parameters.features = UCP_FEATURE_TAG;
    require(ucp_init(&parameters, config, &context_));
    ucp_config_release(config);
    const ucp_worker_params_t defaults{};
    require(ucp_worker_create(context_, &defaults, &worker_));
  }
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node() {
    ucp_worker_destroy(worker_);
    ucp_cleanup(context_);
  }

  // To one peer only, which may be this node.
  void send(Node& peer, const Buffer& from, const Buffer& to) {
    if (endpoint_ == nullptr) connect(peer);
    const ucp_request_param_t plain{};
    for (void* request : {ucp_tag_recv_nbx(peer.worker_, to.data(), to.size(), 0, 0, &plain),
                          ucp_tag_send_nbx(endpoint_, from.data(), from.size(), 0, &plain)}) {
      if (!UCS_PTR_IS_PTR(request)) {
        require(UCS_PTR_STATUS(request));
        continue;
      }
      while (ucp_request_check_status(request) == UCS_INPROGRESS) {
        ucp_worker_progress(worker_);
        ucp_worker_progress(peer.worker_);
      }
      require(ucp_request_check_status(request));
      ucp_request_free(request);
    }
  }

 private:
  void connect(Node& peer) {
    ucp_address_t* address = nullptr;
    std::size_t length = 0;
    require(ucp_worker_get_address(peer.worker_, &address, &length));
    ucp_ep_params_t parameters{};
    parameters.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    parameters.address = address;
    require(ucp_ep_create(worker_, &parameters, &endpoint_));
    ucp_worker_release_address(peer.worker_, address);
  }

  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
};

void check_message(Node& sender, Node& receiver, Memory source, Memory destination, std::size_t length) {
  static std::uint64_t seed = 0;
  Buffer from(source, length);
  Buffer to(destination, length);
  from.write_pattern(++seed);
  sender.send(receiver, from, to);
  EXPECT_TRUE(intact(to.check_pattern(seed)))
      << name_of(source) << " to " << name_of(destination) << ", " << length;
}

using Ucp = GpuTest;

TEST_P(Ucp, AReusedAddressCarriesItsNewBytes) {
  Node sender(GetParam().plugin);
  Node receiver(GetParam().plugin);
  for (const Memory kind : GetParam().kinds) {
    for (int round = 0; round < 3; ++round) check_message(sender, receiver, kind, kind, 300'001);
  }
}

TEST_P(Ucp, AWorkerSendsToItself) {
  Node node(GetParam().plugin);
  for (const Memory source : {Memory::host, GetParam().plain}) {
    for (const Memory destination : {Memory::host, GetParam().plain}) {
      for (const std::size_t length : {1, 4097, 3'000'001})
        check_message(node, node, source, destination, length);
    }
  }
}

SKUA_FOR_EACH_VENDOR(Ucp);

// Another copy domain for CUDA memory, which like gdr_copy is the best at short copies or, like cuda_copy, at
// long.
template <bool kShort>
class RivalDomain : public md::GpuDomain {
 public:
  using GpuDomain::GpuDomain;

  static void load(const char* name) {
    static const ucx::Plugin plugin{
        .name = name,
        .domain_names = [] { return std::vector<std::string>{plugin.name}; },
        .open_domain = [](const std::string&, const Settings& settings,
                          const void*) -> Result<std::unique_ptr<ucx::Domain>> {
          return std::unique_ptr<ucx::Domain>(std::make_unique<RivalDomain>(md::cuda::kVendor, settings));
        }};
    require(ucx::load(plugin));
  }

  std::vector<ucx::TransportDevice> devices() const override { return {{"cuda", UCT_DEVICE_TYPE_ACC}}; }

  Result<std::unique_ptr<ucx::Interface>> open_interface(const ucx::InterfaceArguments& arguments) override {
    auto interface = tl::copy::Interface::open(arguments, true, watch_);
    static const auto query = (*interface)->ops.iface_query;
    (*interface)->ops.iface_query = [](uct_iface_h self, uct_iface_attr_t* attributes) {
      const ucs_status_t status = query(self, attributes);
      attributes->latency.c = kShort ? 1e-6 : 8e-6;
      attributes->bandwidth.shared = kShort ? 7e9 : 22e9;
      return status;
    };
    return interface;
  }

 private:
  tl::copy::StockPeerWatch watch_{nullptr};
};

using CudaUcp = GpuTest;

TEST_P(CudaUcp, WorksBesideTwoOtherCopyDomains) {
  RivalDomain<true>::load("short_cpy");
  RivalDomain<false>::load("long_cpy");
  Node sender("skua_cuda,skua_rocm,short_cpy,long_cpy");
  Node receiver("skua_cuda,skua_rocm,short_cpy,long_cpy");
  for (const std::size_t length : {8, 3'000'001})
    check_message(sender, receiver, Memory::cuda, Memory::cuda, length);
}

[[noreturn]] void exit_with_contexts_after_host_traffic() {
  Node node("skua_cuda");
  check_message(node, node, Memory::host, Memory::host, 3'000'001);
  const CudaApplication cuda;
  int contexts = 0;
  for (int device = 0; device < bench::device_count(Memory::cuda); ++device) {
    unsigned flags = 0;
    int active = 0;
    cuda.require(cuda.cuDevicePrimaryCtxGetState(device, &flags, &active));
    contexts += active;
  }
  std::_Exit(contexts);
}

TEST_P(CudaUcp, CreatesNoContextOnAnUnusedGpu) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // in a new process
  EXPECT_EXIT(exit_with_contexts_after_host_traffic(), testing::ExitedWithCode(0), "");
}

SKUA_FOR_CUDA(CudaUcp);

}  // namespace
}  // namespace skua::test
