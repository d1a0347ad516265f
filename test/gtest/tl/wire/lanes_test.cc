#include <gmock/gmock.h>
#include <ucp/api/ucp_version.h>

#include <map>
#include <memory>
#include <numeric>

#include "gtest/support/log_capture.h"
#include "gtest/tl/wire/rank.h"
#include "perftest/route_bytes.h"

// Which of a context's transfers reach the wire, however the program has configured it.
namespace skua::test {
namespace {

using testing::HasSubstr;
using Changes = std::map<std::string, std::string>;

constexpr std::size_t kLaneLength = 300'001;
constexpr std::uint64_t kOneSided = UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64;
constexpr const char* kNamed = "skua_shm,skua_cuda,self";

auto make_context(const Changes& changes, std::uint64_t features) {
  ucp_config_t* read = nullptr;
  require(ucp_config_read(nullptr, nullptr, &read), "ucp_config_read");
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> config(read, ucp_config_release);
  for (const auto& [name, value] : changes)
    require(ucp_config_modify(read, name.c_str(), value.c_str()), "ucp_config_modify");
  ucp_params_t wanted{};
  wanted.field_mask = UCP_PARAM_FIELD_FEATURES;
  wanted.features = features;
  ucp_context_h context = nullptr;
  require(ucp_init(&wanted, read, &context), "ucp_init");
  return std::unique_ptr<ucp_context, decltype(&ucp_cleanup)>(context, ucp_cleanup);
}

// Two workers, each in a context of its own.
struct Pair {
  Pair(const Changes& here, const Changes& there, std::uint64_t features = kOneSided,
       ucp_err_handling_mode_t errors = UCP_ERR_HANDLING_MODE_PEER)
      : origin_context(make_context(here, features)),
        target_context(make_context(there, features)),
        origin({.context = origin_context.get(), .errors = errors}),
        target({.context = target_context.get()}) {
    origin.companions = {&target};
  }

  // What skua carries of one put and one get, both verified.
  std::uint64_t carried(Memory local, Memory remote) {
    Guarded& source = buffers.emplace_back(local, kLaneLength);
    Guarded& exposed = buffers.emplace_back(remote, kLaneLength);
    Guarded& fetched = buffers.emplace_back(local, kLaneLength);
    source.write(buffers.size());
    const Rank::Peer& peer = origin.connect(target.card(exposed));
    const auto before = perftest::bytes_so_far();
    EXPECT_EQ(origin.wait(origin.put(peer, source.data(), kLaneLength)), UCS_OK);
    EXPECT_EQ(origin.wait(origin.flush(peer)), UCS_OK);
    EXPECT_EQ(origin.wait(origin.get(peer, fetched.data(), kLaneLength)), UCS_OK);
    EXPECT_TRUE(exposed.holds(buffers.size()));
    EXPECT_TRUE(fetched.holds(buffers.size()));
    const auto bytes = perftest::bytes_since(before);
    return std::accumulate(bytes.begin(), bytes.end(), std::uint64_t{0});
  }

  // Adds to a word twice, and gives UCP's description of how the second addition went.
  std::string atomic_protocol(Memory remote, bool own = false) {
    Rank& owner = own ? origin : target;
    bench::Buffer word(remote, sizeof(std::uint64_t));
    word.fill(std::byte{0});
    const Rank::Peer& peer = origin.connect(owner.card(word.data(), word.size()));
    char protocol[256] = "";
    for (const std::uint64_t expected : {0, 7}) {
      const std::uint64_t operand = 7;
      std::uint64_t before = 1;
      ucp_request_param_t how{};
      how.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
      how.datatype = ucp_dt_make_contig(sizeof operand);
      how.reply_buffer = &before;
      void* request =
          ucp_atomic_op_nbx(peer.endpoint, UCP_ATOMIC_OP_ADD, &operand, 1, peer.buffer, peer.key, &how);
      ucp_request_attr_t wanted{};
      wanted.field_mask = UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE;
      wanted.debug_string = protocol;
      wanted.debug_string_size = sizeof protocol;
      if (UCS_PTR_IS_PTR(request)) require(ucp_request_query(request, &wanted), "ucp_request_query");
      EXPECT_EQ(origin.wait(request), UCS_OK);
      EXPECT_EQ(before, expected);
    }
    owner.unmap_all();
    return protocol;
  }

  std::list<Guarded> buffers;
  decltype(make_context({}, 0)) origin_context, target_context;
  Rank origin, target;
};

class Lanes : public testing::Test {
 protected:
  void SetUp() override {
    if (bench::device_count(Memory::cuda) == 0) GTEST_SKIP() << "no NVIDIA GPU";
  }

  LogCapture log;
  ScopedEnvironment transports{"UCX_TLS", on_shm() ? "all" : "^sm,skua_shm"};
};

// UCP's own messages, which would carry headers too, make another sum.
TEST_F(Lanes, AListFromTheProgramNamesTheWireAsTheEnvironmentDoes) {
  Pair pair({{"TLS", kNamed}}, {{"TLS", kNamed}});
  pair.carried(Memory::host, Memory::host);  // with the messages that connect
  EXPECT_EQ(pair.carried(Memory::cuda, Memory::host), 2 * kLaneLength);
  EXPECT_EQ(pair.carried(Memory::host, Memory::host), 2 * kLaneLength);
}

TEST_F(Lanes, AListFromTheProgramOutranksTheEnvironment) {
  const ScopedEnvironment named("UCX_TLS", kNamed);
  Pair pair({{"TLS", "all"}}, {{"TLS", "all"}});
  EXPECT_EQ(pair.carried(Memory::host, Memory::host), 0);
  EXPECT_EQ(pair.carried(Memory::cuda, Memory::cuda), 2 * kLaneLength);
}

TEST_F(Lanes, NixlsSettingsBringAllButHostToHost) {
  const Changes nixl{{"RNDV_THRESH", "inf"}, {"ADDRESS_VERSION", "v2"}, {"MAX_RMA_RAILS", "2"}};
  std::uint64_t features = kOneSided | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
#if UCP_API_MINOR >= 21
  features |= UCP_FEATURE_DEVICE;
#endif
  Pair pair(nixl, nixl, features);
  for (const Memory local : {Memory::host, Memory::cuda, Memory::cuda_pool}) {
    for (const Memory remote : {Memory::host, Memory::cuda, Memory::cuda_vmm}) {
      const bool host_only = local == Memory::host && remote == Memory::host;
      EXPECT_EQ(pair.carried(local, remote), host_only ? 0 : 2 * kLaneLength)
          << name_of(local) << " and " << name_of(remote);
    }
  }
}

TEST_F(Lanes, ARankThatNamesTheWireMeetsOneThatHasMerelyLoadedIt) {
  EXPECT_GE(Pair({{"TLS", kNamed}}, {}).carried(Memory::cuda, Memory::cuda), 2 * kLaneLength);
  EXPECT_GE(Pair({}, {{"TLS", kNamed}}).carried(Memory::cuda, Memory::cuda), 2 * kLaneLength);
}

TEST_F(Lanes, AtomicsOnGpuMemoryReachTheWireAndThoseOnHostMemoryDoNot) {
  Pair pair({}, {}, kOneSided, UCP_ERR_HANDLING_MODE_NONE);
  EXPECT_THAT(pair.atomic_protocol(Memory::cuda), HasSubstr(wire_name()));
  if (on_shm()) {
    EXPECT_THAT(pair.atomic_protocol(Memory::cuda, true), HasSubstr(wire_name()));
  }
  EXPECT_THAT(pair.atomic_protocol(Memory::host), AllOf(HasSubstr("amo"), Not(HasSubstr("skua"))));
}

TEST_F(Lanes, AtomicsOnGpuMemoryReachTheWireUnderSkuaRunAndWhenItIsNamed) {
  for (const Changes& changes : {Changes{{"SKUA_RUN", "y"}}, Changes{{"TLS", wire_name() + ",skua_cuda"}}}) {
    Pair pair(changes, changes, kOneSided, UCP_ERR_HANDLING_MODE_NONE);
    EXPECT_THAT(pair.atomic_protocol(Memory::cuda), HasSubstr(wire_name()));
  }
}

// The domain for GPU memory tells UCP that it allocates host memory, to get a lane for atomics.
TEST_F(Lanes, NoHostMemoryIsAskedOfTheWire) {
  const auto context = make_context({{"ALLOC_PRIO", "md:skua_shm,heap"}}, kOneSided);
  ucp_mem_map_params_t wanted{};
  wanted.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
  wanted.length = kLaneLength;
  wanted.flags = UCP_MEM_MAP_ALLOCATE;
  ucp_mem_h handle = nullptr;
  ASSERT_EQ(ucp_mem_map(context.get(), &wanted, &handle), UCS_OK);
  EXPECT_EQ(ucp_mem_unmap(context.get(), handle), UCS_OK);
}

}  // namespace
}  // namespace skua::test
