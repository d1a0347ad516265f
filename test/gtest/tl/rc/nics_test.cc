#include <cstring>
#include <filesystem>

#include "gtest/tl/rc/bed.h"

// The limits and habits of real NICs, as the profiles model them.
namespace skua::test {
namespace {

class Nics : public RcTest {
 protected:
  // Each has a worker of its own on a's device.
  static std::list<UctSide> senders(std::size_t count) {
    std::list<UctSide> sides;
    while (sides.size() < count) sides.emplace_back(0);
    return sides;
  }

  // The status of its first message.
  static ucs_status_t greet(Ends& ends, UctSide& side) {
    uct_ep_h endpoint = side.connect(*ends.b);
    return ends.insist([&] {
      uct_worker_progress(side.worker);
      return uct_ep_am_short(endpoint, UctSide::kMessageId, 0, nullptr, 0);
    });
  }
};

TEST_F(Nics, MorePeersThanResponderSlotsCanAllRead) {
  set("SKUA_SIM_NIC", "ionic");
  set("UCX_SKUA_RC_RELAXED_ORDERING", "on");
  Ends ends;
  ends.b->on_message = [](std::span<const std::byte>) {};
  std::list<UctSide> others = senders(16);
  for (UctSide& side : others) ASSERT_EQ(greet(ends, side), UCS_OK);
  EXPECT_EQ(LogCapture::claim("responder slots"), 0);
  for (const Memory here : {Memory::host, Memory::rocm, Memory::cuda_pool}) {
    for (const Memory there : {Memory::host, Memory::rocm, Memory::cuda_pool})
      EXPECT_EQ(ends.round_trip(here, there), UCS_OK) << name_of(here) << " " << name_of(there);
  }
  EXPECT_EQ(LogCapture::claim("its 16 responder slots (max_res_rd_atom)"), 2);

  Guarded& local = ends.buffer(Memory::host, 100);
  Guarded& remote = ends.buffer(Memory::host, 100);
  const uct_iov_t into = ends.a.add(local, UCT_MD_MEM_ACCESS_LOCAL_WRITE).iov;
  const uct_rkey_t key = ends.b->add(remote).key;
  remote.write(1);
  EXPECT_EQ(ends.get(into, remote.address(), key), UCS_OK);
  EXPECT_TRUE(local.holds(1));
  EXPECT_EQ(ends.get(into, remote.address() + 1, key), UCS_ERR_CONNECTION_RESET);
  EXPECT_EQ(LogCapture::claim("the key is stale"), 1);
}

TEST_F(Nics, PastALimitTheMessageNamesItAndTheSetting) {
  const char* const cases[][4] = {
      {"bnxt_re", "SKUA_SIM_NIC_MAX_QP", "4", "at most 4 queue pairs (max_qp) for all processes"},
      {"irdma", "UCX_SKUA_RC_MAX_RECEIVE_BUFFERS", "32", "raise UCX_SKUA_RC_MAX_RECEIVE_BUFFERS"}};
  for (const auto& [nic, name, value, message] : cases) {
    const ScopedEnvironment profile("SKUA_SIM_NIC", nic);
    const ScopedEnvironment limit(name, value);
    Ends ends;
    UctSide other(0);
    ASSERT_EQ(ends.round_trip(), UCS_OK);
    // With the handshakes' queue pairs, rxe0 is now one short of its limit, and b has no buffers left.
    UctSide last(0);
    EXPECT_TRUE(UCS_STATUS_IS_ERR(greet(ends, other))) << nic;
    EXPECT_EQ(other.failures.size(), 1);
    EXPECT_EQ(LogCapture::claim(message), 1) << nic;
    LogCapture::claim("its log has the cause");
    EXPECT_EQ(ends.round_trip(), UCS_OK);
  }
}

TEST_F(Nics, AFlushOrAFencePushesRelaxedWritesThatAReadWouldPass) {
  set("SKUA_SIM_NIC", "mlx5");
  set("UCX_SKUA_RC_RELAXED_ORDERING", "on");
  Ends ends;
  Guarded& remote = ends.buffer(Memory::host, 8);
  const uct_rkey_t key = ends.b->add(remote).key;
  const auto put = [&](const char* text) {
    return ends.insist([&] { return uct_ep_put_short(ends.endpoint, text, 8, remote.address(), key); });
  };
  const auto holds = [&](const char* text) { return std::memcmp(remote.data(), text, 8) == 0; };
  // The profile itself: two writes with nothing between them change places.
  ASSERT_TRUE(put("first---") == UCS_OK && put("second--") == UCS_OK);
  EXPECT_TRUE(remote.is_blank());
  ASSERT_EQ(ends.flush(), UCS_OK);
  EXPECT_TRUE(holds("first---"));

  ASSERT_TRUE(put("third---") == UCS_OK && uct_ep_fence(ends.endpoint, 0) == UCS_OK &&
              put("fourth--") == UCS_OK);
  ASSERT_EQ(ends.flush(), UCS_OK);
  EXPECT_TRUE(holds("fourth--"));
}

TEST_F(Nics, PutsThatAnE810CountsNeedNothingOfTheTargetsApplication) {
  constexpr std::uint64_t kPuts = 200;  // many times its credits
  set("SKUA_SIM_NIC", "irdma");
  for (const char* has_thread : {"y", "n"}) {
    set("UCX_SKUA_RESPONDER_THREAD", has_thread);
    Ends ends;
    ends.b_is_stalled = true;
    Guarded& local = ends.buffer(Memory::host, kPuts * 8);
    Guarded& remote = ends.buffer(Memory::host, local.size());
    const uct_rkey_t key = ends.b->add(remote).key;
    local.write(1);
    for (std::size_t at = 0; at < local.size(); at += 8) {
      ASSERT_EQ(ends.insist([&] {
        return uct_ep_put_short(ends.endpoint, local.data() + at, 8, remote.address() + at, key);
      }),
                UCS_OK)
          << has_thread;
    }
    EXPECT_EQ(ends.flush(), UCS_OK);
    EXPECT_TRUE(remote.holds(1));
  }
}

TEST_F(Nics, ClosingLosesNoReceiveBufferQueuePairOrDescriptor) {
  set("SKUA_SIM_NIC", "mlx5");
  Ends ends;
  int received = 0;
  ends.b->on_message = [&](std::span<const std::byte>) { ++received; };
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const std::uint64_t undrained = sim.calls("undrained_qp");
  long at_first = 0;
  for (int round = 1; round <= 24; ++round) {
    ASSERT_EQ(ends.signal(), UCS_OK);
    ASSERT_EQ(ends.flush(), UCS_OK);
    ends.reconnect();
    // Every other round connects while the last connection is still going.
    if (round % 2 != 0) continue;
    ASSERT_TRUE(ends.until([&] { return received == round && sim.live("ibv_qp") == 2; })) << round;
    if (round == 2) at_first = descriptors();
  }
  EXPECT_EQ(descriptors(), at_first);
  EXPECT_EQ(sim.calls("undrained_qp"), undrained);
}

TEST_F(Nics, ASlowNeighbourHoldsUpNeitherTheWorkerNorOtherPeers) {
  Ends connected;
  Ends waiting;
  UctSide near(0);
  ASSERT_EQ(connected.round_trip(), UCS_OK);
  const std::uint64_t handles = sim.calls("ibv_create_ah");
  sim.fail("ibv_create_ah:1=110");
  EXPECT_EQ(waiting.round_trip(), UCS_OK);
  EXPECT_EQ(sim.failures(), 1);
  for (int round = 0; round < 3; ++round) {
    waiting.reconnect();
    ASSERT_TRUE(waiting.until([&] { return sim.live("ibv_qp") == 5 + 2; }));
    EXPECT_EQ(waiting.round_trip(), UCS_OK);
  }
  EXPECT_EQ(sim.calls("ibv_create_ah") - handles, 3);

  // Nobody answers for this address, and the kernel waits a second before it says so.
  near.device_address.at(9) = std::byte{99};
  uct_ep_h nowhere = waiting.a.connect(near);
  EXPECT_EQ(uct_ep_am_short(nowhere, UctSide::kMessageId, 0, nullptr, 0), UCS_ERR_NO_RESOURCE);
  connected.reconnect();
  EXPECT_EQ(connected.round_trip(), UCS_OK);
  EXPECT_TRUE(waiting.a.failures.empty());
}

TEST_F(Nics, AConnectX8HasItsSpeedAndTwoPathsAndItsManagementDeviceIsLeftOut) {
  set("SKUA_SIM_NIC", "mlx5-cx8");
  Ends ends;
  EXPECT_NEAR(ends.a.attributes.bandwidth.shared * 8, 800e9, 50e9);
  EXPECT_EQ(ends.a.attributes.dev_num_paths, 2);
  EXPECT_EQ(ends.a.attributes.max_num_eps, 131072 / 2);
  // The last device is rxe1, and not smi0.
  EXPECT_EQ(UctSide(9).device_address, ends.b->device_address);
  for (const unsigned path : {0, 1, 0, 1}) {
    ends.endpoint = ends.a.connect(*ends.b, path);
    EXPECT_EQ(ends.round_trip(), UCS_OK);
  }
  EXPECT_EQ(sim.live("ibv_qp"), 2 + 2 * 2);
}

// SKUA_INCAST sets the number of senders.
TEST_F(Nics, IncastFromManyWorkersArrivesInOrderWithinTheBoundOnBuffers) {
  constexpr std::uint64_t kEach = 40;
  const char* wanted = std::getenv("SKUA_INCAST");
  set("UCX_SKUA_RC_TIMEOUT", "60s");
  set("UCX_SKUA_RC_RECEIVE_BUFFERS", "16");
  set("UCX_SKUA_RC_MAX_RECEIVE_BUFFERS", "16");
  std::list<UctSide> sides = senders(wanted != nullptr ? std::stoul(wanted) : 12);
  set("UCX_SKUA_RC_RECEIVE_BUFFERS", "64");
  set("UCX_SKUA_RC_MAX_RECEIVE_BUFFERS", wanted != nullptr ? "auto" : "128");
  UctSide target(1);
  std::vector<std::uint64_t> sent(sides.size());
  std::vector<std::uint64_t> received(sides.size());
  std::size_t total = 0;
  target.on_message = [&](std::span<const std::byte> bytes) {
    std::uint64_t words[2];
    std::memcpy(words, bytes.data(), sizeof words);
    EXPECT_EQ(words[1], received.at(words[0])++);
    ++total;
  };
  std::vector<uct_ep_h> endpoints;
  for (UctSide& side : sides) endpoints.push_back(side.connect(target));
  const long regions = sim.live("ibv_mr");
  const auto turn = [&] {
    std::size_t i = 0;
    for (const UctSide& side : sides) {
      while (sent[i] < kEach && uct_ep_am_short(endpoints[i], UctSide::kMessageId, i, &sent[i], 8) == UCS_OK)
        ++sent[i];
      uct_worker_progress(side.worker);
      ++i;
    }
    return uct_worker_progress(target.worker);
  };
  ASSERT_TRUE(eventually(
      turn, [&] { return total == kEach * sides.size(); }, 600s));
  EXPECT_EQ(sim.live("ibv_qp"), 3 * sides.size() + 1);
  // A source, a sink and a chunk of buffers at each side, and a second chunk at the target.
  if (wanted == nullptr && sim.live("ibv_srq") != 0) {
    EXPECT_EQ(sim.live("ibv_mr") - regions, 3 * sides.size() + 4);
  }
}

}  // namespace
}  // namespace skua::test
