#include <cstring>

#include "gtest/tl/rc/bed.h"

// Two rails: a is on rxe0 and rxe2, and b on rxe1 and rxe3. The endpoints are all on the first.
namespace skua::test {
namespace {

struct TwoRails : Ends {
  UctSide a2{2, &a};
  UctSide b2{3, &*b};
};

class Rails : public RcTest {
 protected:
  static void SetUpTestSuite() {
    shell(kSecondCable +
          std::string(" && for i in 2 3; do ip address add 198.51.100.$i/24 dev veth$i; done"));
  }
  static void TearDownTestSuite() { shell(kNoSecondCable); }

  Rails() {
    set("UCX_SKUA_RC_TIMEOUT", "2s");
    for (const std::string end : {"veth0", "veth1"})
      shell("tc qdisc add dev " + end + " root netem loss 0%", "tc qdisc del dev " + end + " root");
  }

  static void lose(const std::string& end, int percent) {
    shell("tc qdisc replace dev " + end + " root netem loss " + std::to_string(percent) + "%");
  }

  // Whether a large put goes over the first rail.
  static bool is_at_home(Ends& ends) {
    const long before = packets_from("rxe0");
    EXPECT_EQ(ends.round_trip(Memory::host, Memory::host, 200'000), UCS_OK);
    return packets_from("rxe0") - before > 40;
  }
};

// Numbered messages of all kinds, which must each come once and in order.
struct Stream {
  Stream(Ends& both, uct_ep_h from, UctSide& to) : ends(both), endpoint(from) {
    to.on_message = [this](std::span<const std::byte> bytes) {
      std::uint64_t number = 0;
      std::memcpy(&number, bytes.data(), sizeof number);
      EXPECT_EQ(number, received++);
    };
  }

  void send(int count) {
    const auto pack = [](void* to, void* number) { return std::memcpy(to, number, 8), std::size_t{5000}; };
    for (; count > 0; --count, ++sent) {
      ASSERT_EQ(ends.insist([&]() -> ssize_t {
        return sent % 5 == 4 ? uct_ep_am_bcopy(endpoint, UctSide::kMessageId, pack, &sent, 0)
                             : ssize_t{uct_ep_am_short(endpoint, UctSide::kMessageId, sent, nullptr, 0)};
      }),
                UCS_OK);
    }
  }
  bool arrives() {
    return ends.until([&] { return received >= sent; });
  }

  Ends& ends;
  uct_ep_h endpoint;
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
};

TEST_F(Rails, WorkUnderWayFinishesOnTheOtherAndTheFirstIsUsedAgain) {
  TwoRails ends;
  Stream forth(ends, ends.endpoint, *ends.b);
  Stream back(ends, ends.b->connect(ends.a), ends.a);
  forth.send(20);
  back.send(20);
  ASSERT_TRUE(is_at_home(ends));

  // Each memory is written from and read into, while only the acknowledgements are lost.
  lose("veth1", 100);
  forth.send(3);
  back.send(3);
  std::vector<std::pair<Guarded*, Completion*>> moved;
  for (const Memory memory : {Memory::host, Memory::cuda, Memory::rocm, Memory::cuda_pool}) {
    for (const bool is_put : {true, false}) {
      Guarded& local = ends.buffer(memory, 30'001);
      Guarded& remote = ends.buffer(memory, local.size());
      (is_put ? local : remote).write(moved.size());
      const uct_iov_t iov = ends.a.add(local).iov;
      const uct_rkey_t key = ends.b->add(remote).key;
      Completion* done = &ends.completions.emplace_back();
      const auto start = is_put ? uct_ep_put_zcopy : uct_ep_get_zcopy;
      ASSERT_EQ(ends.insist([&] { return start(ends.endpoint, &iov, 1, remote.address(), key, done); }),
                UCS_INPROGRESS);
      moved.emplace_back(is_put ? &remote : &local, done);
    }
  }
  forth.send(40);
  back.send(40);
  EXPECT_EQ(ends.flush(), UCS_OK);
  for (std::size_t i = 0; i < moved.size(); ++i) {
    EXPECT_TRUE(moved[i].second->done() && moved[i].second->status == UCS_OK) << i;
    EXPECT_TRUE(moved[i].first->holds(i)) << i;
  }
  EXPECT_TRUE(forth.arrives() && back.arrives());
  EXPECT_FALSE(is_at_home(ends));
  EXPECT_EQ(LogCapture::claim("has lost the rail of rxe0:1 to a peer, and goes on from rxe2:1"), 1);
  EXPECT_EQ(LogCapture::claim("has lost the rail of rxe1:1 to a peer, and goes on from rxe3:1"), 1);

  lose("veth1", 0);
  EXPECT_TRUE(ends.until([&] { return forth.send(7), back.send(7), is_at_home(ends); }));
  EXPECT_TRUE(forth.arrives() && back.arrives());
  EXPECT_TRUE(ends.until([&] { return sim.live("ibv_qp") == 4 + 2; }));
  EXPECT_TRUE(ends.a.failures.empty() && ends.b->failures.empty());
}

TEST_F(Rails, AWriteThatHadLandedIsNotRepeated) {
  set("UCX_SKUA_RC_RELAXED_ORDERING", "off");
  TwoRails ends;
  Stream forth(ends, ends.endpoint, *ends.b);
  Guarded& remote = ends.buffer(Memory::host, 16);
  const uct_rkey_t key = ends.b->add(remote).key;
  ASSERT_EQ(ends.round_trip(), UCS_OK);
  const auto put = [&](std::size_t at) {
    return ends.insist(
        [&] { return uct_ep_put_short(ends.endpoint, "12345678", 8, remote.address() + at, key); });
  };
  lose("veth1", 100);
  ASSERT_EQ(put(0), UCS_OK);
  forth.send(1);
  // With no message behind it, only the packet number tells. irdma does not report that.
  if (nic_profile() != "irdma") {
    ASSERT_EQ(put(8), UCS_OK);
  }
  ASSERT_TRUE(forth.arrives());
  ends.idle(100ms);
  ASSERT_EQ(std::memcmp(remote.data(), "12345678", 8), 0);
  remote.clear();
  EXPECT_EQ(ends.flush(), UCS_OK);
  EXPECT_TRUE(remote.is_blank());
  EXPECT_EQ(LogCapture::claim("has lost the rail"), 2);
}

TEST_F(Rails, ALinkThatGoesDownIsLeftAtOnceAndKeysStillEndWithTheirMemory) {
  set("UCX_SKUA_RC_TIMEOUT", "600s");
  TwoRails ends;
  ASSERT_EQ(ends.round_trip(), UCS_OK);
  shell("ip link set veth0 down", "ip link set veth0 up");
  EXPECT_EQ(ends.round_trip(Memory::cuda, Memory::rocm), UCS_OK);
  EXPECT_EQ(LogCapture::claim("has lost the rail"), 2);

  Guarded& remote = ends.buffer(Memory::host, 100);
  const uct_iov_t local = ends.a.add(ends.buffer(Memory::host, 100)).iov;
  const auto target = ends.b->add(remote);
  ASSERT_EQ(ends.put(local, remote.address(), target.key), UCS_OK);
  ends.b->remove(target.iov.memh);
  EXPECT_EQ(ends.put(local, remote.address(), target.key), UCS_ERR_CONNECTION_RESET);
  EXPECT_EQ(LogCapture::claim("the key is stale"), 1);
}

TEST_F(Rails, TheEndpointFailsWhenNoneIsLeft) {
  TwoRails ends;
  ASSERT_EQ(ends.round_trip(), UCS_OK);
  shell("tc qdisc add dev veth2 root netem loss 100%", "tc qdisc del dev veth2 root");
  lose("veth0", 100);
  EXPECT_EQ(ends.round_trip(), UCS_ERR_ENDPOINT_TIMEOUT);
  EXPECT_EQ(LogCapture::claim("no other rail reaches the peer"), 1);
}

}  // namespace
}  // namespace skua::test
