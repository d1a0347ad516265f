#include <cstdlib>
#include <cstring>
#include <deque>

#include "gtest/tl/rc/bed.h"
#include "gtest/tl/wire/rank.h"

// Two rails: a is on rxe0 and rxe2, and b on rxe1 and rxe3. UCT's endpoints are all on the first.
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
    // A whole handshake must fit into one timeout, under a sanitizer too.
    const char* slowness = std::getenv("SKUA_SLOWNESS");
    set("UCX_SKUA_RC_TIMEOUT", slowness != nullptr && std::stoi(slowness) > 1 ? "6s" : "2s");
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
  // With no message behind it, only the packet number tells, or on irdma the peer's count of puts.
  ASSERT_EQ(put(8), UCS_OK);
  ASSERT_TRUE(forth.arrives());
  ends.idle(100ms);
  ASSERT_EQ(std::memcmp(remote.data(), "1234567812345678", 16), 0);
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

// Two ranks as MPI makes them: UCP's default error mode, in which a failed lane ends the job.
class Job {
 public:
  Job() : a_(rank_on("rxe0:1,rxe2:1")), b_(rank_on("rxe1:1,rxe3:1")) {
    a_.companions = {&b_};
    b_.companions = {&a_};
    to_b_ = &a_.connect(b_.card(window_));
    to_a_ = &b_.connect(a_.card(&count_, sizeof count_));
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() {
    EXPECT_EQ(a_.close(*to_b_, false), UCS_OK);
    EXPECT_EQ(b_.close(*to_a_, false), UCS_OK);
    b_.companions.clear();
  }

  // All messages have one tag, so one that is lost, repeated or overtaken puts wrong bytes into the next.
  void start() {
    for (const Memory memory : {Memory::host, Memory::cuda, Memory::cuda_pool}) {
      for (const std::size_t length : {8, 5'000, 600'001}) {
        start_message(a_, *to_b_, b_, memory, length);
        start_message(b_, *to_a_, a_, memory, length);
        ucp_request_param_t how{};
        how.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
        how.datatype = ucp_dt_make_contig(sizeof one_);
        requests_.push_back(
            ucp_atomic_op_nbx(to_a_->endpoint, UCP_ATOMIC_OP_ADD, &one_, 1, to_a_->buffer, to_a_->key, &how));
        ++added_;
      }
    }
    Guarded& source = buffers_.emplace_back(Memory::cuda, window_.size());
    source.write(++seed_);
    expected_.emplace_back(&window_, seed_);
    requests_.push_back(a_.put(*to_b_, source.data(), source.size()));
    requests_.push_back(a_.flush(*to_b_));
    requests_.push_back(b_.flush(*to_a_));
  }

  template <class Condition>
  bool until(Condition reached) {
    return a_.until(reached);
  }
  bool is_under_way() const {
    return std::ranges::any_of(requests_, [](void* request) {
      return UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS;
    });
  }

  void finish() {
    for (void* request : std::exchange(requests_, {})) ASSERT_EQ(a_.wait(request), UCS_OK);
    for (const auto& [buffer, seed] : std::exchange(expected_, {})) EXPECT_TRUE(buffer->holds(seed)) << seed;
    EXPECT_EQ(count_, added_);
    ucp_tag_recv_info_t unused;
    for (const Rank* rank : {&a_, &b_}) EXPECT_EQ(ucp_tag_probe_nb(rank->worker, 0, 0, 0, &unused), nullptr);
    EXPECT_TRUE(to_a_->failure == UCS_OK && to_b_->failure == UCS_OK);
  }

 private:
  static Rank rank_on(const char* devices) {
    const ScopedEnvironment transports("UCX_TLS", "skua_rc,skua_cuda");
    const ScopedEnvironment rails("UCX_NET_DEVICES", devices);
    return Rank({.features = UCP_FEATURE_AMO64, .errors = UCP_ERR_HANDLING_MODE_NONE});
  }

  void start_message(Rank& from, const Rank::Peer& peer, Rank& to, Memory memory, std::size_t length) {
    Guarded& source = buffers_.emplace_back(memory, length);
    Guarded& destination = buffers_.emplace_back(memory, length);
    source.write(++seed_);
    expected_.emplace_back(&destination, seed_);
    requests_.push_back(to.receive(destination.data(), length));
    requests_.push_back(from.send(peer, source.data(), length));
  }

  const std::uint64_t one_ = 1;
  std::uint64_t count_ = 0;  // a's, to which b adds
  std::uint64_t added_ = 0;
  std::uint64_t seed_ = 0;
  Guarded window_{Memory::cuda, 300'001};  // b's, into which a puts
  std::deque<Guarded> buffers_;
  std::vector<std::pair<const Guarded*, std::uint64_t>> expected_;
  std::vector<void*> requests_;
  Rank a_;
  Rank b_;
  Rank::Peer* to_a_;
  Rank::Peer* to_b_;
};

// The first rail has UCP's active messages, and both have a share of each rendezvous.
TEST_F(Rails, AJobInUcpsDefaultErrorModeOutlivesEitherAndUsesItAgain) {
  constexpr long kPacketsOfData = 100;
  set("UCX_SKUA_RC_TIMEOUT", "4s");
  for (const int rail : {0, 2}) {
    const std::string cable = "veth" + std::to_string(rail);
    const std::string nic = "rxe" + std::to_string(rail);
    SCOPED_TRACE(nic);
    Job job;
    const auto round_uses_rail = [&] {
      const long before = packets_from(nic);
      job.start();
      job.finish();
      return packets_from(nic) - before > kPacketsOfData;
    };
    ASSERT_TRUE(round_uses_rail());

    // So slow that its share cannot be through when the link goes down.
    shell("tc qdisc replace dev " + cable + " root netem rate 1mbit");
    const long before = packets_from(nic);
    job.start();
    ASSERT_TRUE(job.until([&] { return packets_from(nic) - before > kPacketsOfData / 4; }));
    shell("ip link set " + cable + " down", "ip link set " + cable + " up");
    ASSERT_TRUE(job.is_under_way());
    job.finish();
    EXPECT_FALSE(round_uses_rail());
    EXPECT_EQ(LogCapture::claim("has lost the rail of " + nic), 1);
    EXPECT_EQ(LogCapture::claim("has lost the rail of rxe" + std::to_string(rail + 1)), 1);

    shell("tc qdisc replace dev " + cable + " root netem rate 0");
    shell("ip link set " + cable + " up");
    if (rail != 0) shell("tc qdisc del dev " + cable + " root");
    EXPECT_TRUE(job.until(round_uses_rail));
  }
}

}  // namespace
}  // namespace skua::test
