#include <csignal>

#include "gtest/support/log_capture.h"
#include "gtest/tl/wire/remote_rank.h"

// Which of UCP's flushes and fences reports a put that has failed.
namespace skua::test {
namespace {

using enum RemoteRank::Verb;

constexpr std::size_t kPutLength = 100'000;

// The parameter: UCX_FLUSH_WORKER_EPS.
class FlushErrors : public testing::TestWithParam<const char*> {
 protected:
  ~FlushErrors() override {
    for (const char* text : {"staging instead of zero-copy", "the peer refused a put", "flush"})
      LogCapture::claim(text);
  }

  Rank::Peer& connect(RemoteRank& other) {
    Rank::Peer& peer = own.connect(other.card());
    EXPECT_EQ(own.wait(own.put(peer, source.data(), kPutLength)), UCS_OK);
    EXPECT_EQ(own.wait(own.flush(peer)), UCS_OK);
    return peer;
  }

  // As MPI does, it does not look at the request.
  void put(const Rank::Peer& peer, std::size_t length = kPutLength) {
    void* request = own.put(peer, source.data(), length);
    if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
  }

  LogCapture log;
  const ScopedEnvironment setting{"UCX_FLUSH_WORKER_EPS", GetParam()};
  const bool flushes_endpoints = std::string_view(GetParam()) == "y";
  const Guarded source{Memory::host, kPutLength};
  Rank own;
};

TEST_P(FlushErrors, AFenceLeavesTheErrorToTheNextFlush) {
  RemoteRank other(staged_memory(), kPutLength);
  const Rank::Peer& peer = connect(other);
  ASSERT_EQ(other.ask(own, {renew}), UCS_OK);
  for (const bool of_worker : {false, true}) {
    put(peer);
    EXPECT_EQ(ucp_worker_fence(own.worker), UCS_OK);
    EXPECT_EQ(own.wait(of_worker ? own.flush_worker() : own.flush(peer)), UCS_ERR_INVALID_ADDR);
    EXPECT_EQ(own.wait(own.flush_worker()), UCS_OK);
  }
}

TEST_P(FlushErrors, AnEndpointsFlushReportsOnceWhetherOrNotProgressCameBeforeIt) {
  RemoteRank other(staged_memory(), kPutLength);
  const Rank::Peer& peer = connect(other);
  ASSERT_EQ(other.ask(own, {renew}), UCS_OK);
  for (const int progress_calls : {0, 1, 10'000}) {
    put(peer);
    for (int call = 0; call < progress_calls; ++call) own.progress();
    EXPECT_EQ(own.wait(own.flush(peer)), UCS_ERR_INVALID_ADDR) << progress_calls;
    EXPECT_EQ(own.wait(own.flush(peer)), UCS_OK) << progress_calls;
    EXPECT_EQ(own.wait(own.flush_worker()), UCS_OK) << progress_calls;
  }
}

// UCP would free its request while the flush of the first endpoint still refers to it.
TEST_P(FlushErrors, AnErrorEndsNoFlushThatIsWaitingForAnEndpoint) {
  RemoteRank stopped(staged_memory(), kPutLength);
  RemoteRank renewed(staged_memory(), kPutLength);
  const Rank::Peer& slow = connect(stopped);
  const Rank::Peer& stale = connect(renewed);
  for (int i = 0; i < 4; ++i) connect(renewed);  // so that UCP is not through with them at once
  ASSERT_EQ(renewed.ask(own, {renew}), UCS_OK);
  stopped.signal(SIGSTOP);
  own.until([] { return false; }, 100ms);
  put(slow);
  void* flushing = own.flush_worker();
  own.progress();
  own.wait(own.put(stale, source.data(), kPutLength));
  const ucs_status_t early = own.wait(flushing, flushes_endpoints ? 200ms : 30s);
  stopped.signal(SIGCONT);
  ASSERT_EQ(early, flushes_endpoints ? UCS_INPROGRESS : UCS_ERR_INVALID_ADDR);
  if (!flushes_endpoints) return;
  EXPECT_EQ(own.wait(flushing), UCS_OK);
  EXPECT_EQ(own.wait(own.flush_worker()), UCS_ERR_INVALID_ADDR);
}

// An endpoint's first synchronous send has UCP connect it, and meanwhile a worker's flush asks no interface.
TEST_P(FlushErrors, AnErrorIsKeptWhileUcpConnectsAnotherEndpoint) {
  // Within a host, a put beyond its key fails as it is posted, and the other only at its target.
  for (const bool is_beyond_key : {false, true}) {
    Rank plain({.errors = UCP_ERR_HANDLING_MODE_NONE});
    RemoteRank target(staged_memory(), kPutLength);
    RemoteRank receiver(Memory::host, kPutLength);
    const Rank::Peer& refusing = plain.connect(target.card());
    const Rank::Peer& fresh = plain.connect(receiver.card());
    ASSERT_EQ(plain.wait(plain.put(refusing, source.data(), 8)), UCS_OK);
    ASSERT_EQ(plain.wait(plain.flush_worker()), UCS_OK);
    if (!is_beyond_key) {
      ASSERT_EQ(target.ask(plain, {renew}), UCS_OK);
    }
    receiver.signal(SIGSTOP);
    plain.wait(plain.put(refusing, source.data(), 8, is_beyond_key ? std::size_t{1} << 30 : 0));
    const ucp_request_param_t how{};
    void* sending = ucp_tag_send_sync_nbx(fresh.endpoint, source.data(), 8, 0, &how);
    void* flushing = plain.flush_worker();
    plain.until([] { return false; }, 50ms);
    receiver.signal(SIGCONT);
    ucs_status_t status = plain.wait(flushing);
    if (status == UCS_OK && flushes_endpoints) status = plain.wait(plain.flush_worker());
    EXPECT_EQ(status, UCS_ERR_INVALID_ADDR) << is_beyond_key;
    EXPECT_EQ(plain.wait(plain.flush_worker()), UCS_OK);
    EXPECT_EQ(receiver.ask(plain, {.verb = receive, .length = 8}), UCS_OK);
    EXPECT_EQ(plain.wait(sending), UCS_OK);
  }
}

TEST_P(FlushErrors, APutThatDiesWithItsPeerFailsTheWorkersFlushOnce) {
  RemoteRank other(staged_memory(), kPutLength);
  const Rank::Peer& peer = connect(other);
  other.signal(SIGSTOP);
  own.until([] { return false; }, 100ms);
  put(peer, 8);
  other.signal(SIGKILL);
  ASSERT_TRUE(own.until([&] { return peer.failure != UCS_OK; }));
  EXPECT_EQ(own.wait(own.flush_worker()), peer.failure);
  EXPECT_EQ(own.wait(own.flush_worker()), UCS_OK);
  LogCapture::claim(wire_name());
}

TEST_P(FlushErrors, APutThatTheNicRefusesFailsTheWorkersFlush) {
  if (on_shm()) GTEST_SKIP() << "for RDMA";
  RemoteRank other(Memory::host, kPutLength);
  const Rank::Peer& peer = connect(other);
  ASSERT_EQ(own.wait(own.put(peer, source.data(), 8, std::size_t{1} << 30)), UCS_OK);
  const auto start = std::chrono::steady_clock::now();
  void* flushing = own.flush_worker();
  const bool gave_up = UCS_PTR_IS_PTR(flushing) && std::chrono::steady_clock::now() - start > 25ms;
  ucs_status_t status = own.wait(flushing);
  ASSERT_TRUE(own.until([&] { return peer.failure != UCS_OK; }));
  if (status == UCS_OK && gave_up && flushes_endpoints) status = own.wait(own.flush_worker());
  EXPECT_EQ(status, UCS_ERR_CONNECTION_RESET);
  EXPECT_EQ(own.wait(own.flush_worker()), UCS_OK);
  LogCapture::claim(wire_name());
}

INSTANTIATE_TEST_SUITE_P(, FlushErrors, testing::Values("y", "n"),
                         [](const auto& setting) { return setting.param; });

}  // namespace
}  // namespace skua::test
