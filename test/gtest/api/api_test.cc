// libskua through its installed interface, on the simulated GPUs. The Nic tests need Soft-RoCE.
#include <gtest/gtest.h>
#include <ucp/api/ucp.h>

#include <array>
#include <cstdlib>
#include <string>
#include <thread>

#include "api/skua.h"
#include "memory/buffer.h"
#include "sim/control.h"

namespace skua {
namespace {

using bench::Buffer;
using bench::Memory;

constexpr std::size_t kSize = 1 << 20;

struct Answer {
  skua_status_t status = SKUA_OK;
  skua_route_t route = SKUA_ROUTE_HOST;
  std::string why;
};

Answer ask(const Buffer& buffer, const char* nic = nullptr) {
  Answer answer;
  std::array<char, 2048> why{};
  answer.status = skua_query_route(buffer.data(), buffer.size(), nic, &answer.route, why.data(), why.size());
  answer.why = why.data();
  return answer;
}

std::uint64_t counter(skua_counter_t which) {
  std::array<std::uint64_t, SKUA_COUNTER_COUNT> values{};
  EXPECT_EQ(skua_read_counters(values.data(), values.size()), SKUA_OK);
  return values[which];
}

// As under ThreadSanitizer, which they crash.
bool lacks_mmap_hooks() {
  const char* mode = std::getenv("UCX_MEM_MMAP_HOOK_MODE");
  return mode != nullptr && std::string(mode) == "none";
}

// Two workers, joined by one of skua's wires. One that sent to itself would only copy.
class Loop {
 public:
  explicit Loop(const std::string& wire) {
    setenv("UCX_TLS", (wire + ",skua_cuda,skua_rocm").c_str(), 1);
    ucp_params_t params{};
    params.field_mask = UCP_PARAM_FIELD_FEATURES;
    params.features = UCP_FEATURE_TAG;
    require(ucp_init(&params, nullptr, &context_));
    const ucp_worker_params_t worker_params{};
    require(ucp_worker_create(context_, &worker_params, &worker_));
    require(ucp_worker_create(context_, &worker_params, &receiver_));
    ucp_address_t* address = nullptr;
    std::size_t length = 0;
    require(ucp_worker_get_address(receiver_, &address, &length));
    ucp_ep_params_t endpoint_params{};
    endpoint_params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    endpoint_params.address = address;
    require(ucp_ep_create(worker_, &endpoint_params, &endpoint_));
    ucp_worker_release_address(receiver_, address);
  }

  ~Loop() {
    wait(ucp_ep_close_nbx(endpoint_, &kPlain));
    ucp_worker_destroy(worker_);
    ucp_worker_destroy(receiver_);
    ucp_cleanup(context_);
  }

  void send(Buffer& from, const Buffer& to) {
    from.write_pattern(++seed_);
    void* receive = ucp_tag_recv_nbx(receiver_, to.data(), to.size(), 0, 0, &kPlain);
    wait(ucp_tag_send_nbx(endpoint_, from.data(), from.size(), 0, &kPlain));
    wait(receive);
    EXPECT_FALSE(to.check_pattern(seed_));
  }

 private:
  static constexpr ucp_request_param_t kPlain{};

  static void require(ucs_status_t status) {
    if (status != UCS_OK) throw std::runtime_error(ucs_status_string(status));
  }

  void wait(void* request) {
    ASSERT_FALSE(UCS_PTR_IS_ERR(request));
    if (request == nullptr) return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS) {
      ucp_worker_progress(worker_);
      ucp_worker_progress(receiver_);
    }
    EXPECT_EQ(ucp_request_check_status(request), UCS_OK);
    ucp_request_free(request);
  }

  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  ucp_worker_h receiver_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  std::uint64_t seed_ = 0;
};

TEST(Api, ClassifiesEachKindOfMemoryFromAnyThread) {
  const std::pair<Memory, skua_memory_type_t> kinds[] = {
      {Memory::host, SKUA_MEMORY_HOST},        {Memory::cuda_pinned, SKUA_MEMORY_HOST},
      {Memory::rocm_pinned, SKUA_MEMORY_HOST}, {Memory::cuda, SKUA_MEMORY_CUDA},
      {Memory::cuda_vmm, SKUA_MEMORY_CUDA},    {Memory::cuda_pool, SKUA_MEMORY_CUDA},
      {Memory::rocm, SKUA_MEMORY_ROCM},        {Memory::cuda_managed, SKUA_MEMORY_CUDA_MANAGED}};
  for (const auto& kind : kinds) {
    SCOPED_TRACE(name_of(kind.first));
    const Buffer buffer(kind.first, kSize, 1);
    auto type = SKUA_MEMORY_ROCM_MANAGED;
    int device = 99;
    std::thread([&] { EXPECT_EQ(skua_query_memory(buffer.data() + 77, &type, &device), SKUA_OK); }).join();
    EXPECT_EQ(type, kind.second);
    EXPECT_EQ(device, kind.second == SKUA_MEMORY_HOST ? -1 : 1);
  }
}

TEST(Api, RefusesBadArguments) {
  const Buffer buffer(Memory::cuda, kSize);
  skua_route_t route{};
  EXPECT_EQ(skua_query_memory(buffer.data(), nullptr, nullptr), SKUA_ERROR_ARGUMENT);
  EXPECT_EQ(skua_query_route(nullptr, 1, nullptr, &route, nullptr, 0), SKUA_ERROR_ARGUMENT);
  for (const std::size_t length : {std::size_t{0}, 64 * kSize, SIZE_MAX}) {
    EXPECT_EQ(skua_query_route(buffer.data(), length, nullptr, &route, nullptr, 0), SKUA_ERROR_ARGUMENT);
  }
  EXPECT_EQ(skua_query_route(buffer.data(), 1, nullptr, nullptr, nullptr, 0), SKUA_ERROR_ARGUMENT);
  EXPECT_EQ(skua_query_route(buffer.data(), 1, nullptr, &route, nullptr, 8), SKUA_ERROR_ARGUMENT);
  EXPECT_EQ(ask(buffer, "absent0").status, SKUA_ERROR_NO_NIC);
  EXPECT_EQ(skua_read_counters(nullptr, 1), SKUA_ERROR_ARGUMENT);
  EXPECT_EQ(skua_drop_registrations(nullptr, 1), SKUA_ERROR_ARGUMENT);
}

TEST(Api, WithoutANicStagesAndSaysWhy) {
  const Answer host = ask(Buffer(Memory::host, kSize));
  EXPECT_EQ(std::tie(host.status, host.route, host.why), std::tuple(SKUA_OK, SKUA_ROUTE_HOST, ""));

  const Buffer buffer(Memory::rocm, kSize);
  std::string why = "########";
  skua_route_t route{};
  EXPECT_EQ(skua_query_route(buffer.data(), kSize, nullptr, &route, why.data(), 7), SKUA_OK);
  EXPECT_STREQ(skua_route_name(route), "staged");
  EXPECT_STREQ(skua_route_name(SKUA_ROUTE_IPC), "ipc");
  EXPECT_STREQ(skua_route_name(SKUA_ROUTE_RELAY), "relay");
  EXPECT_EQ(why, std::string("no-nic\0#", 8));

  setenv("UCX_SKUA_ROUTES", "dmabuf", 1);
  EXPECT_EQ(ask(buffer).status, SKUA_ERROR_NO_ROUTE);
  unsetenv("UCX_SKUA_ROUTES");
}

TEST(Api, CountsWhatAWireCarries) {
  Buffer from(Memory::cuda, kSize);
  const Buffer to(Memory::rocm, kSize);
  const std::uint64_t before = counter(SKUA_COUNTER_STAGED_BYTES);
  Loop("skua_shm").send(from, to);
  EXPECT_EQ(counter(SKUA_COUNTER_STAGED_BYTES) - before, kSize);

  std::vector<std::uint64_t> values(SKUA_COUNTER_COUNT + 2, 7);
  EXPECT_EQ(skua_read_counters(values.data(), values.size() - 1), SKUA_OK);
  EXPECT_EQ(values[SKUA_COUNTER_COUNT], 0U);
  EXPECT_EQ(values.back(), 7U);
}

// If UCP took the buffer for host memory afterwards, the last transfer would crash.
TEST(Api, ADroppedBufferIsRegisteredAgainAndStillWorks) {
  if (lacks_mmap_hooks()) GTEST_SKIP() << "without UCX's mmap hooks, UCP caches no registrations";
  Loop loop("skua_shm");
  Buffer from(Memory::cuda, kSize);
  const Buffer to(Memory::cuda, kSize);
  loop.send(from, to);
  const std::uint64_t registrations = counter(SKUA_COUNTER_REGISTRATIONS);
  loop.send(from, to);
  EXPECT_EQ(counter(SKUA_COUNTER_REGISTRATIONS), registrations);
  EXPECT_EQ(skua_drop_registrations(from.data(), kSize), SKUA_OK);
  EXPECT_EQ(skua_drop_registrations(to.data(), kSize), SKUA_OK);
  loop.send(from, to);
  EXPECT_GT(counter(SKUA_COUNTER_REGISTRATIONS), registrations);
}

TEST(Nic, TheAnswerIsTheRouteThatTransfersTake) {
  Loop loop("skua_rc");
  Buffer direct(Memory::cuda, kSize);
  const Buffer to(Memory::cuda, kSize);
  for (const char* nic : std::initializer_list<const char*>{nullptr, "rxe0", "rxe1:1"}) {
    const Answer answer = ask(direct, nic);
    EXPECT_EQ(std::tie(answer.status, answer.route, answer.why), std::tuple(SKUA_OK, SKUA_ROUTE_DMABUF, ""));
  }
  const std::uint64_t before = counter(SKUA_COUNTER_DMABUF_BYTES);
  loop.send(direct, to);
  EXPECT_EQ(counter(SKUA_COUNTER_DMABUF_BYTES) - before, kSize);

  const Answer managed = ask(Buffer(Memory::cuda_managed, kSize));
  EXPECT_EQ(managed.route, SKUA_ROUTE_STAGED);
  EXPECT_NE(managed.why.find("managed"), std::string::npos) << managed.why;
}

TEST(Nic, DroppingGivesTheRegistrationsBack) {
  if (lacks_mmap_hooks()) GTEST_SKIP() << "without UCX's mmap hooks, UCP caches no registrations";
  Loop loop("skua_rc");
  Buffer from(Memory::cuda, kSize);
  const Buffer to(Memory::cuda, kSize);
  loop.send(from, to);
  const long held = sim::control()->live("ibv_mr");
  EXPECT_EQ(skua_drop_registrations(from.data(), kSize), SKUA_OK);
  EXPECT_EQ(skua_drop_registrations(to.data(), kSize), SKUA_OK);

  // UCP lets go when it next registers something.
  Buffer next_from(Memory::cuda, kSize);
  const Buffer next_to(Memory::cuda, kSize);
  loop.send(next_from, next_to);
  EXPECT_GT(sim::control()->live("ibv_mr"), held);
  EXPECT_EQ(skua_drop_registrations(nullptr, 0), SKUA_OK);
  EXPECT_EQ(sim::control()->live("ibv_mr"), held);
}

}  // namespace
}  // namespace skua
