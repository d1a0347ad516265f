#include <sys/resource.h>

#include "gtest/tl/rc/bed.h"

// Faults of the network, of verbs and of peers' NICs.
namespace skua::test {
namespace {

class Faults : public RcTest {
 protected:
  static bool fails(Ends& ends) {
    return ends.until([&] { return !ends.a.failures.empty(); });
  }

  // Runs `work` with the n-th `call` failing, for each n that it reaches, up to `most`.
  template <class Work>
  void fail_in_turn(const std::string& call, int most, Work work) {
    for (int n = 1; n <= most; ++n) {
      // With ENOMEM, a registration would use up the one warning of a full BAR.
      const std::string rule = call + ":" + std::to_string(n) + (call == "ibv_reg_dmabuf_mr" ? "=14" : "");
      SCOPED_TRACE(rule);
      sim.fail(rule.c_str());
      const bool worked = work();
      const std::uint64_t failures = sim.failures();
      sim.fail("");
      const bool named = LogCapture::claim("failed: ") != 0;
      LogCapture::claim("skua");
      ASSERT_EQ(sim.live("ibv_*"), 0) << sim.describe_live();
      ASSERT_TRUE(worked || failures != 0);
      ASSERT_TRUE(failures != 0 || n > 1) << "the work never makes this call";
      EXPECT_TRUE(worked || named || !opened) << "nothing names the cause";
      if (failures == 0) return;
    }
  }

  bool opened = false;
};

TEST_F(Faults, EachVerbsCallFailsInTurnWithoutAHangOrALeak) {
  set("UCX_SKUA_RC_RECEIVE_BUFFERS", "16");
  set("UCX_SKUA_STAGE_BYTES", "64K");
  set("UCX_SKUA_RC_TIMEOUT", "3s");
  const auto work = [&] {
    std::optional<Ends> ends;
    try {
      ends.emplace();
    } catch (const std::exception&) {
      return opened = false;
    }
    opened = true;
    int received = 0;
    ends->b->on_message = [&](std::span<const std::byte>) { ++received; };
    ucs_status_t status = ends->round_trip(Memory::cuda, Memory::cuda_pool, 1000);
    if (status == UCS_OK) status = ends->round_trip(Memory::cuda_pool, Memory::host, 1000);
    for (int i = 0; i < 5 && status == UCS_OK; ++i) status = ends->signal();
    EXPECT_TRUE(status != UCS_ERR_NO_RESOURCE && status != UCS_INPROGRESS) << "it hangs";
    if (status != UCS_OK) return false;
    EXPECT_TRUE(ends->until([&] { return received == 5 || !ends->a.failures.empty(); }));
    return received == 5;
  };
  const std::uint64_t shared_queues = sim.calls("ibv_create_srq");
  ASSERT_TRUE(work());
  const bool has_shared_queue = sim.calls("ibv_create_srq") != shared_queues;
  const int most = std::getenv("SKUA_THOROUGH") != nullptr ? 300 : 3;
  for (const std::string call :
       {"get_device_list", "open_device", "query_device", "alloc_pd", "query_port", "query_gid_table",
        "query_pkey", "create_comp_channel", "create_cq", "create_srq", "create_qp", "create_ah",
        "reg_dmabuf_mr", "post_recv", "post_srq_recv", "poll_cq", "req_notify_cq", "get_cq_event", "de*"}) {
    if (has_shared_queue || call.find("srq") == call.npos) fail_in_turn("ibv_" + call, most, work);
  }
  for (const char* call : {"ibv_reg_mr", "ibv_modify_qp", "ibv_post_send"}) {
    fail_in_turn(call, std::max(most, 13), work);
  }
}

// After the three steps of each handshake queue pair and both first steps of the connection's.
TEST_F(Faults, AReadDepthThatEitherDeviceRefusesIsLowered) {
  set("UCX_SKUA_RC_READ_DEPTH", "4");
  for (const char* rule : {"ibv_modify_qp:9", "ibv_modify_qp:10", "ibv_modify_qp:11", "ibv_modify_qp:12"}) {
    SCOPED_TRACE(rule);
    sim.fail(rule);
    Ends ends;
    EXPECT_EQ(ends.round_trip(Memory::cuda_pool, Memory::cuda_pool), UCS_OK);
    EXPECT_EQ(sim.failures(), 1);
    EXPECT_TRUE(ends.until([&] { return sim.live("ibv_qp") == 4; }));
  }
}

// From the device's own limit, or its profile's, down to no inline room at all.
TEST_F(Faults, ADeviceWithLessInlineRoomStillCarriesEveryShortForm) {
  std::string rules;
  for (int refusals = 0; refusals <= 3; ++refusals) {
    if (refusals != 0)
      rules += (refusals > 1 ? ",ibv_create_qp:" : "ibv_create_qp:") + std::to_string(refusals) + "=22";
    SCOPED_TRACE(rules);
    Ends ends;
    sim.fail(rules.c_str());
    Guarded& local = ends.buffer(Memory::host, ends.a.attributes.cap.put.max_short);
    Guarded& remote = ends.buffer(Memory::host, local.size());
    const uct_rkey_t key = ends.b->add(remote).key;
    local.write(1);
    bool arrived = false;
    ends.b->on_message = [&](std::span<const std::byte> bytes) {
      arrived = bytes.size() == local.size() && !bench::check_pattern(bytes.subspan(8), 1);
    };
    EXPECT_EQ(ends.insist([&] {
      return uct_ep_put_short(ends.endpoint, local.data(), local.size(), remote.address(), key);
    }),
              UCS_OK);
    EXPECT_EQ(ends.insist([&] {
      return uct_ep_am_short(ends.endpoint, UctSide::kMessageId, 0, local.data(), local.size() - 8);
    }),
              UCS_OK);
    EXPECT_TRUE(ends.until([&] { return arrived; }));
    EXPECT_TRUE(remote.holds(1));
    EXPECT_EQ(sim.failures(), refusals);
    sim.fail("");
  }
}

TEST_F(Faults, HandshakesSurviveLossAndDuplication) {
  set("UCX_SKUA_RC_TIMEOUT", "4s");
  Ends ends;
  std::vector<uct_ep_h> endpoints;
  std::list<UctSide> siblings;
  for (const std::string end : {"veth0", "veth1"}) {
    shell("tc qdisc add dev " + end + " root netem loss 20% duplicate 20%",
          "tc qdisc del dev " + end + " root");
  }
  // Both ends of each connection begin at once.
  for (int i = 0; i < 12; ++i) {
    UctSide& side = siblings.emplace_back(0, &ends.a);
    ASSERT_EQ(uct_ep_check(endpoints.emplace_back(side.connect(*ends.b)), 0, nullptr), UCS_OK);
    ASSERT_EQ(uct_ep_check(ends.b->connect(side), 0, nullptr), UCS_OK);
  }
  int received = 0;
  ends.b->on_message = [&](std::span<const std::byte>) { ++received; };
  for (uct_ep_h endpoint : endpoints) {
    ends.endpoint = endpoint;
    ASSERT_EQ(ends.signal(), UCS_OK);
  }
  for (const std::string end : {"veth0", "veth1"})
    shell("tc qdisc replace dev " + end + " root netem loss 0% duplicate 0%");
  EXPECT_TRUE(ends.until([&] { return received == 12; }));
  EXPECT_TRUE(ends.until([&] { return sim.live("ibv_qp") == 2 + 3 * 12; })) << sim.describe_live();
}

TEST_F(Faults, ASecondInterfaceOnThePortIsNoOtherRail) {
  set("UCX_SKUA_RC_TIMEOUT", "2s");
  Ends ends;
  const UctSide own(0, &ends.a);
  const UctSide peers(1, &*ends.b);
  ASSERT_EQ(ends.round_trip(), UCS_OK);
  shell("tc qdisc add dev veth0 root netem loss 100%", "tc qdisc del dev veth0 root");
  EXPECT_EQ(ends.round_trip(), UCS_ERR_ENDPOINT_TIMEOUT);
  EXPECT_EQ(LogCapture::claim("no other rail"), 0);
  EXPECT_EQ(LogCapture::claim("the network does not carry packets"), 1);
}

TEST_F(Faults, TwoPercentLossCostsOnlyTime) {
  set("UCX_SKUA_RC_TIMEOUT", "2s");
  for (const std::string end : {"veth0", "veth1"}) {
    shell("tc qdisc add dev " + end + " root netem loss 2%", "tc qdisc del dev " + end + " root");
  }
  Ends ends;
  for (const Memory here : {Memory::rocm, Memory::cuda_pool}) {
    for (const Memory there : {Memory::rocm, Memory::cuda_pool})
      EXPECT_EQ(ends.round_trip(here, there, 100'001), UCS_OK);
  }
}

TEST_F(Faults, AShortOutageIsRiddenOutAndALongOneNamesBothAddresses) {
  set("UCX_SKUA_RC_TIMEOUT", "4s");
  Ends ends;
  int received = 0;
  ends.b->on_message = [&](std::span<const std::byte>) { ++received; };
  ASSERT_EQ(ends.round_trip(), UCS_OK);
  shell("tc qdisc add dev veth0 root netem loss 100%", "tc qdisc del dev veth0 root");
  ASSERT_EQ(ends.signal(), UCS_OK);
  shell("tc qdisc replace dev veth0 root netem loss 0%");
  EXPECT_TRUE(ends.until([&] { return received == 1; }));

  shell("tc qdisc replace dev veth0 root netem loss 100%");
  EXPECT_EQ(ends.round_trip(Memory::cuda, Memory::cuda_pool), UCS_ERR_ENDPOINT_TIMEOUT);
  EXPECT_EQ(LogCapture::claim("GID ::ffff:192.0.2.1 (RoCE v2), to GID ::ffff:192.0.2.2 (RoCE v2)"), 1);

  // The disconnect was lost too, so the other side learns of it from the next request.
  shell("tc qdisc replace dev veth0 root netem loss 0%");
  ends.reconnect();
  EXPECT_EQ(ends.round_trip(), UCS_OK);
  EXPECT_TRUE(ends.until([&] { return sim.live("ibv_qp") == 4; }));
}

TEST_F(Faults, AnIdleConnectionOutlastsALongOutage) {
  set("UCX_SKUA_RC_TIMEOUT", "0.6s");
  Ends ends;
  ASSERT_EQ(ends.round_trip(), UCS_OK);
  ends.idle(1s);
  shell("tc qdisc add dev veth1 root netem loss 100%", "tc qdisc del dev veth1 root");
  ends.idle(1500ms);
  shell("tc qdisc replace dev veth1 root netem loss 0%");
  EXPECT_EQ(ends.round_trip(), UCS_OK);
}

// UCP sends no keepalive while it waits for the answer to its first message.
TEST_F(Faults, APeerThatOwesUcpAnAnswerIsWatchedUnlessItHasLeft) {
  set("UCX_SKUA_RC_TIMEOUT", "0.6s");
  for (const bool leaves : {false, true}) {
    Ends ends;
    if (leaves) uct_ep_check(ends.b->connect(ends.a), 0, nullptr);
    const auto nothing = [](void*, void*) { return std::size_t{0}; };
    ends.b_is_stalled = true;
    ASSERT_EQ(ends.insist([&] { return uct_ep_am_bcopy(ends.endpoint, 1, nothing, nullptr, 0); }), UCS_OK);
    ASSERT_EQ(ends.flush(), UCS_OK);
    ASSERT_TRUE(ends.until([&] { return sim.live("ibv_qp") == 4; }));
    ends.b.reset();
    EXPECT_EQ(ends.until([&] { return !ends.a.failures.empty(); }, leaves ? 1500ms : 30s), !leaves);
    EXPECT_EQ(LogCapture::claim("the peer has gone"), leaves ? 0 : 1);
  }
}

TEST_F(Faults, ALinkThatWentDownCarriesNewEndpointsWhenItIsBack) {
  set("UCX_SKUA_RC_TIMEOUT", "1s");
  for (const std::string end : {"veth0", "veth1"}) {
    SCOPED_TRACE(end);
    Ends ends;
    ASSERT_EQ(ends.round_trip(), UCS_OK);
    shell("ip link set " + end + " down", "ip link set " + end + " up");
    for (int attempt = 0; attempt < 2; ++attempt) {
      const ucs_status_t status = ends.round_trip();
      EXPECT_TRUE(UCS_STATUS_IS_ERR(status) && status != UCS_ERR_NO_RESOURCE) << ucs_status_string(status);
      EXPECT_GE(LogCapture::claim("connection from rxe0:1"), 1);
      ends.reconnect();
    }
    shell("ip link set " + end + " up");
    // The addresses come back a moment after the link.
    EXPECT_TRUE(ends.until([&] { return ends.reconnect(), ends.round_trip() == UCS_OK; }));
    LogCapture::claim("connection from");
  }
}

TEST_F(Faults, APeerThatVanishesIsNoticedWhileWeOnlyWait) {
  set("UCX_SKUA_RESPONDER_THREAD", "n");
  set("UCX_SKUA_RC_TIMEOUT", "1s");
  for (const bool for_credits : {true, false}) {
    Ends ends;
    ends.b_is_stalled = true;
    Completion& waiting = ends.completions.emplace_back();
    ASSERT_EQ(ends.signal(), UCS_OK);
    // With nothing under way, only a lack of credits refuses a message. Their number depends on the NIC.
    do {
      ASSERT_EQ(ends.flush(), UCS_OK);
    } while (for_credits && uct_ep_am_short(ends.endpoint, UctSide::kMessageId, 0, nullptr, 0) == UCS_OK);
    if (!for_credits) {
      Guarded& remote = ends.buffer(Memory::cuda_pool, 100);
      const uct_iov_t local = ends.a.add(ends.buffer(Memory::host, 100)).iov;
      ASSERT_EQ(
          uct_ep_get_zcopy(ends.endpoint, &local, 1, remote.address(), ends.b->add(remote).key, &waiting),
          UCS_INPROGRESS);
      ends.idle(100ms);
    }
    ends.b.reset();
    EXPECT_TRUE(fails(ends));
    EXPECT_TRUE(for_credits || waiting.status == UCS_ERR_ENDPOINT_TIMEOUT);
    EXPECT_EQ(LogCapture::claim("the peer has gone"), 1);
  }
}

TEST_F(Faults, AHandshakeForAnotherInterfaceIsIgnored) {
  set("UCX_SKUA_RC_TIMEOUT", "0.3s");
  Ends ends;
  ends.b->address.at(6) ^= std::byte{1};
  ends.reconnect();
  EXPECT_EQ(ends.signal(), UCS_ERR_ENDPOINT_TIMEOUT);
  EXPECT_EQ(LogCapture::claim("the peer has not answered"), 1);
  EXPECT_EQ(sim.live("ibv_qp"), 2);
}

TEST_F(Faults, AccessBeyondAKeyEndsOnlyThatEndpoint) {
  Ends ends;
  uct_ep_h bystander = ends.a.connect(*ends.b);
  ASSERT_EQ(uct_ep_check(bystander, 0, nullptr), UCS_OK);
  ASSERT_EQ(uct_ep_check(ends.b->connect(ends.a), 0, nullptr), UCS_OK);
  for (const Memory memory : {Memory::host, Memory::cuda}) {
    Guarded& local = ends.buffer(Memory::host, 1000);
    Guarded& remote = ends.buffer(memory, 1000);
    const uct_iov_t from = ends.a.add(local).iov;
    local.write(1);
    EXPECT_EQ(ends.put(from, remote.address() + 1, ends.b->add(remote).key), UCS_ERR_CONNECTION_RESET);
    ends.reconnect();
    EXPECT_EQ(ends.put(from, remote.address(), ends.b->add(remote, UCT_MD_MEM_ACCESS_REMOTE_GET).key),
              UCS_ERR_CONNECTION_RESET);
    ends.reconnect();
    EXPECT_TRUE(remote.is_blank());
    EXPECT_EQ(LogCapture::claim("the key is stale, does not cover"), 2);
  }
  ends.endpoint = bystander;
  EXPECT_EQ(ends.round_trip(), UCS_OK);
  EXPECT_TRUE(ends.until([&] { return sim.live("ibv_qp") == 4; }));
  EXPECT_TRUE(ends.b->failures.empty());
}

TEST_F(Faults, APutWithoutACompletionFailsTheNextFlushOfEndpointAndInterface) {
  Ends ends;
  Guarded& remote = ends.buffer(Memory::host, 1000);
  const uct_iov_t from = ends.a.add(ends.buffer(Memory::cuda, 1000)).iov;
  const uct_rkey_t key = ends.b->add(remote).key;
  ASSERT_EQ(ends.insist([&] {
    return uct_ep_put_zcopy(ends.endpoint, &from, 1, remote.address() + 1, key, nullptr);
  }),
            UCS_INPROGRESS);
  ucs_status_t status = UCS_INPROGRESS;
  ends.until([&] { return (status = uct_iface_flush(ends.a.interface, 0, nullptr)) != UCS_INPROGRESS; });
  EXPECT_EQ(status, UCS_ERR_CONNECTION_RESET);
  EXPECT_EQ(ends.flush(), UCS_ERR_CONNECTION_RESET);
  EXPECT_EQ(uct_iface_flush(ends.a.interface, 0, nullptr), UCS_OK);
  EXPECT_EQ(LogCapture::claim("the key is stale"), 1);
}

TEST_F(Faults, AFatalEventEndsTheDevicesEndpointsAndAHarmlessOneDoesNot) {
  Ends ends;
  ASSERT_EQ(ends.round_trip(), UCS_OK);
  shell("ip address add 192.0.2.77/24 dev veth0", "ip address flush dev veth0 to 192.0.2.76/30");
  ends.idle(200ms);
  ASSERT_EQ(ends.round_trip(), UCS_OK);
  sim.fail("device_fatal");
  shell("ip address add 192.0.2.78/24 dev veth0");
  EXPECT_TRUE(fails(ends));
  EXPECT_EQ(LogCapture::claim("rxe0 reports: local catastrophic error"), 1);
  EXPECT_TRUE(ends.until([&] { return sim.live("ibv_qp") == 2; }));
  LogCapture::claim("its log has the cause");
}

TEST_F(Faults, WithoutFreeDescriptorsOldEndpointsGoOnAndAFirstOneSaysWhy) {
  Ends connected;
  Ends fresh;
  ASSERT_EQ(connected.round_trip(Memory::cuda_pool, Memory::cuda_pool), UCS_OK);
  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit none{0, usual.rlim_max};
  setrlimit(RLIMIT_NOFILE, &none);
  EXPECT_EQ(connected.round_trip(Memory::cuda, Memory::cuda), UCS_OK);
  EXPECT_EQ(LogCapture::claim("[out-of-descriptors]"), 1);
  EXPECT_TRUE(UCS_STATUS_IS_ERR(fresh.round_trip()));
  EXPECT_EQ(LogCapture::claim("Too many open files"), 1);
  setrlimit(RLIMIT_NOFILE, &usual);
  fresh.reconnect();
  EXPECT_EQ(fresh.round_trip(), UCS_OK);
}

TEST_F(Faults, ANicThatCannotReachItsGpuNamesAcsAndTellsThePeer) {
  sim.settings().acs = true;
  Ends ends;
  ends.b->connect(ends.a);
  // A get: Soft-RoCE reports no status 4 for the source of a put.
  Guarded& remote = ends.buffer(Memory::host, 100);
  const uct_iov_t local = ends.a.add(ends.buffer(Memory::cuda, 100)).iov;
  EXPECT_EQ(ends.get(local, remote.address(), ends.b->add(remote).key), UCS_ERR_IO_ERROR);
  EXPECT_EQ(LogCapture::claim("suspect ACS"), 1);
  EXPECT_TRUE(ends.until([&] { return !ends.b->failures.empty(); }));
  EXPECT_GE(LogCapture::claim("its log has the cause"), 1);
}

}  // namespace
}  // namespace skua::test
