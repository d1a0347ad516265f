#include <sys/mman.h>
#include <ucm/api/ucm.h>

#include "gtest/support/log_capture.h"
#include "gtest/tl/wire/remote_rank.h"
#include "gtest/tl/wire/uct_pair.h"
#include "sim/control.h"

// A target frees memory under its peer's operations. UCP's cache keeps the region past ucp_mem_unmap, so skua
// hears of nothing but the free.
namespace skua::test {
namespace {

using Clock = std::chrono::steady_clock;

enum class Verb : std::uint8_t { put, get, add };

constexpr RankOptions kWithAtomics{.features = UCP_FEATURE_AMO64, .errors = UCP_ERR_HANDLING_MODE_NONE};
constexpr std::size_t kSlices = 4;

class Freeing : public testing::Test {
 protected:
  void SetUp() override {
    if (!on_shm()) GTEST_SKIP() << "a NIC fails the whole endpoint";
  }
  void TearDown() override {
    for (const char* expected : {"refused a", "error during flush", "staging instead of zero-copy"})
      LogCapture::claim(expected);
  }

  static void* start(Verb verb, Rank& own, const Rank::Peer& peer, Guarded& buffer, std::size_t slice) {
    const std::size_t length = buffer.size() / kSlices;
    const std::size_t at = slice % kSlices * length;
    if (verb == Verb::put) return own.put(peer, buffer.data() + at, length, at);
    if (verb == Verb::get) return own.get(peer, buffer.data() + at, length, at);
    static const std::uint64_t one = 1;
    ucp_request_param_t word{};
    word.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
    word.datatype = ucp_dt_make_contig(sizeof one);
    return ucp_atomic_op_nbx(peer.endpoint, UCP_ATOMIC_OP_ADD, &one, 1, peer.buffer + at, peer.key, &word);
  }

  // Calls `replace` when the operations have run for `time`. The target's responder thread serves them.
  void interrupt(Verb verb, Rank& own, Rank& target, Guarded& buffer, void* exposed, Clock::duration time,
                 const std::function<void()>& replace) const {
    own.companions = {&target};
    Rank::Peer& peer = own.connect(target.card(exposed, buffer.size()));
    ASSERT_EQ(own.wait(start(verb, own, peer, buffer, 0)), UCS_OK);
    ASSERT_EQ(own.wait(own.flush(peer)), UCS_OK);
    own.companions = {};

    const int usual = sim != nullptr ? sim->exchange_delay(4000) : 0;
    std::vector<void*> requests;
    while (requests.size() < (verb == Verb::add ? 100 : 2 * kSlices))
      requests.push_back(start(verb, own, peer, buffer, requests.size()));
    const Clock::time_point moment = Clock::now() + time;
    own.until([&] { return Clock::now() > moment; });
    target.unmap_all();
    replace();

    own.companions = {&target};
    requests.push_back(own.flush(peer));
    for (void* request : requests) {
      const ucs_status_t status = own.wait(request);
      EXPECT_TRUE(status == UCS_OK || status == UCS_ERR_INVALID_ADDR) << ucs_status_string(status);
    }
    if (sim != nullptr) sim->exchange_delay(usual);
    own.close(peer, false);
    own.companions = {};
  }

  LogCapture log;
  sim::Control* sim = sim::control();
};

// The parameters: the target's memory, and the routes.
class FreeingOnGpu : public Freeing, public testing::WithParamInterface<std::tuple<Memory, const char*>> {
 protected:
  void SetUp() override {
    if (bench::device_count(memory) == 0) GTEST_SKIP() << "no such GPU";
    Freeing::SetUp();
  }

  const Memory memory = std::get<0>(GetParam());
  const ScopedEnvironment routes{"UCX_SKUA_ROUTES", std::get<1>(GetParam())};
};

TEST_P(FreeingOnGpu, HarmsNeitherTheTargetNorItsNextBuffer) {
  // Where copies cannot be delayed, they must be long.
  const std::size_t length = sim == nullptr               ? 128 * kMiB
                             : memory == Memory::rocm_vmm ? 32 * kMiB
                                                          : 256 * kKiB;
  const Clock::duration step = sim != nullptr ? 1500us : 100us;
  Guarded buffer(memory, length);
  buffer.write(1);
  Rank own(kWithAtomics);
  Rank target(kWithAtomics);
  for (const Verb verb : {Verb::put, Verb::get, Verb::add}) {
    for (int steps = 1; steps <= 4; steps *= 2) {
      std::optional<bench::Buffer> exposed(std::in_place, memory, length);
      interrupt(verb, own, target, buffer, exposed->data(), steps * step, [&] {
        exposed.reset();
        exposed.emplace(memory, length).fill(std::byte{7});
      });
      ASSERT_FALSE(exposed->check_fill(std::byte{7}, 0, length));
    }
  }
}

// Small allocations share a block of the driver's.
TEST_P(FreeingOnGpu, SparesTheKeysOfItsNeighbours) {
  Guarded buffer(memory, 1000);
  std::optional<Guarded> before(std::in_place, memory, 1000);
  Guarded exposed(memory, 1000);
  std::optional<Guarded> after(std::in_place, memory, 1000);
  Rank own;
  Rank target;
  own.companions = {&target};
  const Rank::Peer& peer = own.connect(target.card(exposed));
  for (const std::uint64_t seed : {1, 2}) {
    buffer.write(seed);
    ASSERT_EQ(own.wait(own.put(peer, buffer.data(), buffer.size())), UCS_OK);
    ASSERT_EQ(own.wait(own.flush(peer)), UCS_OK);
    EXPECT_TRUE(exposed.holds(seed));
    before.reset();
    after.reset();
  }
}

template <class... Memories>
auto by_each_route(Memories... memories) {
  return testing::Combine(testing::Values(memories...),
                          testing::Values("staged", "relay,staged", "ipc,staged"));
}

std::string case_name(const testing::TestParamInfo<FreeingOnGpu::ParamType>& which) {
  const std::string routes = std::get<1>(which.param);
  std::string name(name_of(std::get<0>(which.param)));
  std::ranges::replace(name, '-', '_');
  return name + "_by_" + routes.substr(0, routes.find(','));
}

INSTANTIATE_TEST_SUITE_P(, FreeingOnGpu,
                         by_each_route(Memory::cuda, Memory::cuda_vmm, Memory::cuda_pool, Memory::rocm),
                         case_name);
// The simulated HIP has no such memory.
INSTANTIATE_TEST_SUITE_P(OnRocr, FreeingOnGpu, by_each_route(Memory::rocm_vmm), case_name);

TEST_F(Freeing, HostMemoryOutlastsTheCopiesOfTheResponderThread) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "UCX's hooks do not see this munmap()";
#endif
  constexpr std::size_t kLength = 8 * kMiB;
  Guarded buffer(Memory::host, kLength);
  Rank own(kWithAtomics);
  Rank target(kWithAtomics);
  for (int round = 0; round < 40; ++round) {
    void* exposed = mmap(nullptr, kLength, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(exposed, MAP_FAILED);
    interrupt(round % 2 == 0 ? Verb::put : Verb::get, own, target, buffer, exposed, round * 100us,
              [&] { munmap(exposed, kLength); });
  }
}

// Where no hook sees the free, UCP joins the old region and the new one, which then starts in nobody's
// memory.
TEST_F(Freeing, AnotherVendorsBufferMayOverlapTheFreedOne) {
  if (sim == nullptr || bench::device_count(Memory::cuda) == 0 || bench::device_count(Memory::rocm) == 0)
    GTEST_SKIP() << "it needs both simulated drivers, which share their addresses";
  const ScopedEnvironment routes("UCX_SKUA_ROUTES", "staged");
  Guarded buffer(Memory::host, 8 * kMiB);
  Rank own;
  Rank target;
  own.companions = {&target};
  target.companions = {&own};
  std::optional<Guarded> old(std::in_place, Memory::cuda, 8 * kMiB);
  const std::uint64_t start = old->address();
  void* sending = target.send(target.connect(own.card(buffer)), old->data(), old->size());
  ASSERT_EQ(own.wait(own.receive(buffer.data(), buffer.size())), UCS_OK);
  ASSERT_EQ(target.wait(sending), UCS_OK);
  old.reset();
  old.emplace(Memory::rocm, 3 * kMiB);
  const Guarded exposed(Memory::rocm, 8 * kMiB);
  old.reset();
  ASSERT_TRUE(start < exposed.address() && exposed.address() < start + 8 * kMiB);
  const Rank::Peer& peer = own.connect(target.card(exposed));
  buffer.write(1);
  ASSERT_EQ(own.wait(own.put(peer, buffer.data(), buffer.size())), UCS_OK);
  ASSERT_EQ(own.wait(own.flush(peer)), UCS_OK);
  EXPECT_TRUE(exposed.holds(1));
  own.companions = target.companions = {};
}

// A function can be patched only once, and UCP has no cache without UCX's hooks. Only a process's first test
// can tell, since UCX installs them on demand.
TEST_F(Freeing, AMappingBelowUcpLeavesUcxItsOwnHooks) {
  UctPair ends;
  ends.a.add(ends.buffer(gpu_memory(), 100));
  const ucm_event_callback_t ignore = [](ucm_event_type_t, ucm_event_t*, void*) {};
  ASSERT_EQ(ucm_set_event_handler(UCM_EVENT_MEM_TYPE_FREE, 0, ignore, nullptr), UCS_OK);
  ucm_unset_event_handler(UCM_EVENT_MEM_TYPE_FREE, ignore, nullptr);
}

TEST_F(Freeing, APeersCopyThroughItsMappingEndsFirstOrFails) {
  if (sim == nullptr) GTEST_SKIP() << "it slows the simulated GPU";
  const ScopedEnvironment routes("UCX_SKUA_ROUTES", "ipc");
  Guarded buffer(gpu_memory(), kMiB);
  Rank own;
  // The target waits for the first copy, and loses patience with the second.
  for (const int delay_us : {100'000, 2'000'000}) {
    RemoteRank other(gpu_memory(), kMiB);
    const Rank::Peer& peer = own.connect(other.card());
    ASSERT_EQ(own.wait(own.get(peer, buffer.data(), buffer.size())), UCS_OK);
    const int usual = sim->exchange_delay(delay_us);
    void* get = own.get(peer, buffer.data(), buffer.size());
    own.until([] { return false; }, 5ms);
    ASSERT_EQ(other.ask(own, {RemoteRank::Verb::renew_under_mapping}), UCS_OK);
    sim->exchange_delay(usual);
    for (int calls = 0; calls < 10; ++calls) own.progress();  // the responder thread may have seen it end
    if (const ucs_status_t before_the_free = Rank::collect(get); before_the_free == UCS_INPROGRESS) {
      EXPECT_EQ(own.wait(get), UCS_ERR_INVALID_ADDR) << delay_us;
    }
  }
  LogCapture::claim(wire_name());
}

}  // namespace
}  // namespace skua::test
