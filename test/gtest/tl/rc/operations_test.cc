#include <malloc.h>

#include <cstring>

#include "gtest/tl/rc/bed.h"

// What skua_rc does that other wires do not.
namespace skua::test {
namespace {

using Operations = RcTest;

TEST_F(Operations, ZeroCopyMessagesComeFromAnyMemoryEvenWithoutStaging) {
  set("UCX_SKUA_ROUTES", "dmabuf");
  Ends ends;
  const std::size_t length = ends.a.attributes.cap.am.max_zcopy / 2 - 3;
  for (const Memory memory : {Memory::host, Memory::cuda, Memory::rocm, Memory::cuda_pool}) {
    for (const unsigned header : {0, 5}) {
      SCOPED_TRACE(testing::Message() << name_of(memory) << " after " << header);
      Guarded& first = ends.buffer(memory, length);
      Guarded& second = ends.buffer(Memory::host, length);
      first.write(1);
      second.write(2);
      const uct_iov_t pieces[] = {ends.a.add(first).iov, ends.a.add(second).iov};
      std::vector<std::byte> message;
      ends.b->on_message = [&](std::span<const std::byte> bytes) {
        message.assign(bytes.begin(), bytes.end());
      };
      ASSERT_EQ(ends.finish([&](Completion* done) {
        return uct_ep_am_zcopy(ends.endpoint, UctSide::kMessageId, "hello", header, pieces, 2, 0, done);
      }),
                UCS_OK);
      ASSERT_TRUE(ends.until([&] { return message.size() == header + 2 * length; }));
      EXPECT_EQ(std::memcmp(message.data(), "hello", header), 0);
      EXPECT_FALSE(bench::check_pattern(std::span(message).subspan(header, length), 1));
      EXPECT_FALSE(bench::check_pattern(std::span(message).last(length), 2));
    }
  }
}

TEST_F(Operations, DirectAccessNeedsNothingOfTheTargetsWorker) {
  set("UCX_SKUA_RESPONDER_THREAD", "n");
  Ends ends;
  ends.b_is_stalled = true;
  EXPECT_EQ(ends.round_trip(Memory::cuda, Memory::rocm), UCS_OK);
  EXPECT_EQ(ends.round_trip(Memory::cuda_pool, Memory::host), UCS_OK);
  EXPECT_EQ(ends.finish([&](Completion* done) { return uct_ep_check(ends.endpoint, 0, done); }), UCS_OK);
}

// The first simulated NVIDIA GPU orders a NIC's writes for its kernels, and an AMD GPU never says so.
TEST_F(Operations, OnlyAGpuThatNeedsAFlushCostsAnotherWorkRequest) {
  set("UCX_SKUA_RC_RELAXED_ORDERING", "off");
  Ends ends;
  ASSERT_EQ(ends.round_trip(), UCS_OK);
  for (const auto& [memory, requests] : {std::pair{Memory::host, 1}, {Memory::cuda, 1}, {Memory::rocm, 2}}) {
    SCOPED_TRACE(name_of(memory));
    Guarded& remote = ends.buffer(memory, 100);
    const uct_iov_t local = ends.a.add(ends.buffer(memory, 100), UCT_MD_MEM_ACCESS_LOCAL_WRITE).iov;
    // With no more rights than UCP gives to a rendezvous.
    const uct_rkey_t to_write = ends.b->add(remote, UCT_MD_MEM_ACCESS_REMOTE_PUT).key;
    const uct_rkey_t to_read = ends.b->add(remote, UCT_MD_MEM_ACCESS_REMOTE_GET).key;
    EXPECT_EQ(requests_for([&] { return ends.put(local, remote.address(), to_write); }), requests);
    EXPECT_EQ(requests_for([&] { return ends.get(local, remote.address(), to_read); }), requests);
  }
}

TEST_F(Operations, RelaxedOrderingCostsAWriteAndAReadAtAFlushOrAFence) {
  set("UCX_SKUA_RC_RELAXED_ORDERING", "on");
  Ends ends;
  ASSERT_EQ(ends.round_trip(), UCS_OK);
  Guarded& remote = ends.buffer(Memory::host, 8);
  const auto target = ends.b->add(remote);
  const auto put = [&] {
    return ends.insist(
        [&] { return uct_ep_put_short(ends.endpoint, "12345678", 8, remote.address(), target.key); });
  };
  EXPECT_EQ(requests_for([&] { return put(), put(), ends.flush(); }), 4);
  EXPECT_EQ(requests_for([&] { return put(), uct_ep_fence(ends.endpoint, 0), put(), ends.flush(); }), 6);
  EXPECT_EQ(requests_for([&] { return put(), uct_iface_fence(ends.a.interface, 0), put(), ends.flush(); }),
            6);
  EXPECT_EQ(requests_for([&] { return ends.flush(); }), 0);
  const uct_iov_t on_gpu = ends.a.add(ends.buffer(Memory::cuda, 8)).iov;
  EXPECT_EQ(requests_for([&] { return ends.get(on_gpu, remote.address(), target.key); }), 1);

  // A target that has seen the bytes may withdraw its key before the writer flushes.
  remote.clear();
  ASSERT_EQ(put(), UCS_OK);
  ASSERT_TRUE(ends.until([&] { return std::memcmp(remote.data(), "12345678", 8) == 0; }));
  ends.b->remove(target.iov.memh);
  EXPECT_EQ(ends.flush(), UCS_OK);
}

TEST_F(Operations, OneSenderFillsAQuarterOfTheQueueAndAStalledReceiverIsNoFailure) {
  set("UCX_SKUA_RESPONDER_THREAD", "n");
  set("SKUA_SIM_NIC", "bnxt_re");
  set("UCX_SKUA_RC_MAX_RECEIVE_BUFFERS", "64");
  set("UCX_SKUA_RC_TIMEOUT", "2s");
  Ends ends;
  int received = 0;
  ends.b->on_message = [&](std::span<const std::byte>) { ++received; };
  ends.b_is_stalled = true;
  // The first four senders take all 64 buffers, and the other two are told to try again.
  std::list<UctSide> siblings;
  for (int sender = 0; sender < 6; ++sender) {
    ends.endpoint = siblings.emplace_back(0, &ends.a).connect(*ends.b);
    for (int i = 0; i < 16; ++i) ASSERT_EQ(ends.signal(), UCS_OK);
    ASSERT_TRUE(sender >= 4 || ends.flush() == UCS_OK);
    EXPECT_EQ(uct_ep_am_short(ends.endpoint, UctSide::kMessageId, 0, nullptr, 0), UCS_ERR_NO_RESOURCE);
  }
  ends.idle(3s);
  ends.b_is_stalled = false;
  for (int i = 0; i < 200; ++i) ASSERT_EQ(ends.signal(), UCS_OK);
  EXPECT_TRUE(ends.until([&] { return received == 6 * 16 + 200; })) << received;
  EXPECT_TRUE(ends.a.failures.empty());
}

TEST_F(Operations, UnlikePeersAgreeOnTheirParameters) {
  shell("ip link set veth1 mtu 1500", "ip link set veth1 mtu 9000");
  set("UCX_SKUA_RC_READ_DEPTH", "16");
  Ends ends;
  set("UCX_SKUA_RC_READ_DEPTH", "1");
  set("UCX_SKUA_RC_RECEIVE_BUFFERS", "16");
  ends.b.emplace(1);
  ends.reconnect();
  ASSERT_LT(ends.b->attributes.cap.put.align_mtu, ends.a.attributes.cap.put.align_mtu);
  EXPECT_EQ(ends.round_trip(Memory::cuda_pool, Memory::host, 300'000), UCS_OK);
  EXPECT_EQ(ends.round_trip(Memory::cuda_pool, Memory::cuda_pool, 300'000), UCS_OK);
}

TEST_F(Operations, ABadSettingIsAnsweredWithTheValidValues) {
  const char* const cases[][3] = {{"UCX_SKUA_RC_GID_INDEX", "77", "1 (::ffff:192.0.2.1)"},
                                  {"UCX_SKUA_RC_PKEY", "0x3", "auto, 0xffff"}};
  for (const auto& [name, value, valid] : cases) {
    const ScopedEnvironment setting(name, value);
    EXPECT_THROW(UctSide(0), std::runtime_error);
    EXPECT_EQ(LogCapture::claim(valid), 1) << name;
  }
  set("UCX_SKUA_RC_PKEY", "0x7fff");
  set("UCX_SKUA_RC_GID_INDEX", "1");
  set("UCX_SKUA_RC_READ_DEPTH", "129");
  EXPECT_EQ(Ends().round_trip(), UCS_OK);
  EXPECT_EQ(LogCapture::claim("0 to 128"), 1);
}

TEST_F(Operations, APeerOnAnotherSubnetIsReachableOnlyWithARoute) {
  const UctSide own(0);
  UctSide peer(1);
  const auto reaches = [&] {
    return uct_iface_is_reachable(own.interface,
                                  reinterpret_cast<uct_device_addr_t*>(peer.device_address.data()),
                                  reinterpret_cast<uct_iface_addr_t*>(peer.address.data())) != 0;
  };
  EXPECT_TRUE(reaches());
  peer.device_address.at(8) = std::byte{3};  // 192.0.3.2
  EXPECT_FALSE(reaches());
  shell("ip route add 192.0.2.0/23 dev veth1", "ip route del 192.0.2.0/23 dev veth1");
  std::this_thread::sleep_for(1100ms);
  EXPECT_FALSE(reaches());
  shell("ip route add 192.0.2.0/23 dev veth0 table 7", "ip route flush table 7");
  EXPECT_TRUE(eventually([] { return 0; }, reaches));
}

TEST_F(Operations, QueuesAreMadeAtTheFirstOperation) {
  Ends ends;
  ends.idle(10ms);
  EXPECT_EQ(ends.flush(), UCS_OK);
  EXPECT_EQ(sim.live("ibv_cq"), 4);
  EXPECT_EQ(sim.live("ibv_qp"), 2);
  EXPECT_EQ(ends.round_trip(), UCS_OK);
  EXPECT_EQ(sim.live("ibv_cq"), 6);
  EXPECT_EQ(sim.live("ibv_qp"), 4);
}

TEST_F(Operations, OneQueuePairServesBothDirectionsEvenIfBothSidesBeginAtOnce) {
  for (int round = 0; round < 4; ++round) {
    Ends ends;
    int received = 0;
    ends.a.on_message = ends.b->on_message = [&](std::span<const std::byte>) { ++received; };
    uct_ep_h forth = ends.endpoint;
    uct_ep_h back = ends.b->connect(ends.a);
    if (round != 0) uct_ep_check(back, 0, nullptr);
    for (uct_ep_h endpoint : {forth, back, ends.a.connect(ends.a)}) {
      ends.endpoint = endpoint;
      ASSERT_EQ(ends.signal(), UCS_OK);
    }
    EXPECT_TRUE(ends.until([&] { return received == 3; }));
    // Two for handshakes, and one that is connected to itself.
    EXPECT_EQ(sim.live("ibv_qp"), 5);
  }
}

TEST_F(Operations, AnEndpointThatIsClosedInMidTransferLeavesTheOthersOnItsQueuePairWhole) {
  // On a busy machine the threads would finish the get before the endpoint closes.
  set("UCX_SKUA_RESPONDER_THREAD", "n");
  Ends ends;
  int received = 0;
  ends.a.on_message = [&](std::span<const std::byte>) { ++received; };
  uct_ep_h back = ends.b->connect(ends.a);
  Guarded& local = ends.buffer(Memory::host, 100'000);
  const uct_iov_t into = ends.a.add(local).iov;
  for (const Memory memory : {Memory::cuda_pool, Memory::host}) {
    ASSERT_EQ(ends.round_trip(), UCS_OK);
    Guarded& remote = ends.buffer(memory, local.size());
    remote.write(1);
    Completion& done = ends.completions.emplace_back();
    ASSERT_EQ(uct_ep_get_zcopy(ends.endpoint, &into, 1, remote.address(), ends.b->add(remote).key, &done),
              UCS_INPROGRESS);
    if (memory != Memory::host) uct_worker_progress(ends.a.worker);
    ends.reconnect();
    EXPECT_TRUE(done.done() && done.status == UCS_ERR_CANCELED);
    if (memory != Memory::host) local.clear();
    const int before = received;
    for (int i = 0; i < 40; ++i)
      ASSERT_EQ(ends.insist([&] { return uct_ep_am_short(back, UctSide::kMessageId, 0, nullptr, 0); }),
                UCS_OK);
    EXPECT_EQ(ends.round_trip(Memory::cuda_pool, Memory::cuda_pool), UCS_OK);
    EXPECT_TRUE(ends.until([&] { return received == before + 40 && sim.live("ibv_qp") == 4; }));
    EXPECT_TRUE(memory == Memory::host || local.is_blank());
  }
  EXPECT_TRUE(ends.b->failures.empty());
}

TEST_F(Operations, AConnectionCostsLittleHeap) {
  constexpr unsigned kPaths = 9;
  set("SKUA_SIM_NIC", "");
  set("UCX_SKUA_RC_NUM_PATHS", "9");
  set("UCX_SKUA_RC_MAX_RECEIVE_BUFFERS", "64");
  Ends ends;
  unsigned received = 0;
  ends.b->on_message = [&](std::span<const std::byte>) { ++received; };
  std::size_t heap = 0;
  for (unsigned path = 0; path < kPaths; ++path) {
    if (path == 1) heap = mallinfo2().uordblks;
    ends.endpoint = ends.a.connect(*ends.b, path);
    for (int i = 0; i < 40; ++i) ASSERT_EQ(ends.signal(), UCS_OK);
  }
  ASSERT_TRUE(ends.until([&] { return received == 40 * kPaths; }));
  const std::size_t each = (mallinfo2().uordblks - heap) / (kPaths - 1);
  std::printf("heap for each connection, both ends: %zu bytes\n", each);
  EXPECT_LT(each, 32768);
}

TEST_F(Operations, ManyEndpointsShareOneQueuePairOnePoolAndOnePoll) {
  // A progress call polls nothing while that thread holds the worker.
  set("UCX_SKUA_RESPONDER_THREAD", "n");
  constexpr std::size_t kCount = 256;
  constexpr std::size_t kSlot = 1001;
  Ends ends;
  ASSERT_EQ(ends.round_trip(Memory::cuda_pool, Memory::cuda_pool), UCS_OK);
  Guarded& local = ends.buffer(Memory::cuda_pool, kCount * kSlot);
  Guarded& remote = ends.buffer(Memory::cuda_pool, local.size());
  const uct_mem_h handle = ends.a.add(local).iov.memh;
  const uct_rkey_t key = ends.b->add(remote).key;
  local.write(1);
  const long regions = sim.live("ibv_mr");
  const std::size_t heap = mallinfo2().uordblks;

  std::vector<uct_ep_h> endpoints;
  for (std::size_t at = 0; at < local.size(); at += kSlot) {
    const uct_iov_t slot{local.data() + at, kSlot, handle, 0, 1};
    endpoints.push_back(ends.a.connect(*ends.b));
    ASSERT_EQ(uct_ep_put_zcopy(endpoints.back(), &slot, 1, remote.address() + at, key, nullptr),
              UCS_INPROGRESS);
  }
  ASSERT_TRUE(ends.until([&] { return uct_iface_flush(ends.a.interface, 0, nullptr) == UCS_OK; }));
  EXPECT_TRUE(remote.holds(1));
  EXPECT_EQ(sim.live("ibv_qp"), 4);
  EXPECT_EQ(sim.live("ibv_mr"), regions);
  const std::size_t each = (mallinfo2().uordblks - heap) / kCount;
  std::printf("heap for each endpoint, both ends and what its transfer used: %zu bytes\n", each);
  EXPECT_LT(each, 8192);

  // The asynchronous thread polls a little too.
  sim.fail("");
  const std::uint64_t polls = sim.calls("ibv_poll_cq");
  for (int i = 0; i < 1000; ++i) uct_worker_progress(ends.a.worker);
  EXPECT_NEAR(sim.calls("ibv_poll_cq") - polls, 1000, 50);

  for (uct_ep_h endpoint : endpoints) ends.a.destroy(endpoint);
  EXPECT_EQ(ends.round_trip(Memory::cuda_pool, Memory::cuda_pool), UCS_OK);
}

}  // namespace
}  // namespace skua::test
