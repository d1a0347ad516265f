#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <csignal>

#include "gtest/support/log_capture.h"
#include "gtest/tl/wire/remote_rank.h"

// Jobs of several processes, through UCP, in which something goes wrong.
namespace skua::test {
namespace {

using enum RemoteRank::Verb;

constexpr std::size_t kPeerLength = 3 * kMiB + 1;
constexpr int kNoOtherUser = 77;

// The parameter: whether the buffers are of a kind that every wire stages.
class Peers : public testing::TestWithParam<bool> {
 protected:
  ~Peers() override { LogCapture::claim("staging instead of zero-copy"); }

  static bool is_error(ucs_status_t status) { return UCS_STATUS_IS_ERR(status); }

  // Puts a pattern and gets it back, which needs nothing of the other side but its worker.
  testing::AssertionResult works(const Rank::Peer& peer) {
    buffer.write(++seed);
    if (own.wait(own.put(peer, buffer.data(), kPeerLength)) != UCS_OK ||
        own.wait(own.flush(peer)) != UCS_OK) {
      return testing::AssertionFailure() << "the put failed";
    }
    buffer.clear();
    if (own.wait(own.get(peer, buffer.data(), kPeerLength)) != UCS_OK)
      return testing::AssertionFailure() << "the get failed";
    return buffer.holds(seed);
  }

  // The error callback runs, and another peer is served afterwards.
  void expect_loss(Rank::Peer& peer) {
    EXPECT_TRUE(own.until([&] { return peer.failure != UCS_OK; }));
    own.close(peer);
    RemoteRank restarted(memory, kPeerLength);
    EXPECT_TRUE(works(own.connect(restarted.card())));
    LogCapture::claim(wire_name());
  }

  LogCapture log;
  Memory memory = GetParam() ? staged_memory() : gpu_memory();
  RemoteRank other{memory, kPeerLength};
  Guarded buffer{memory, kPeerLength};
  Rank own;
  std::uint64_t seed = 0;
};

TEST_P(Peers, ATargetWithoutAnEndpointServesFromUcpWorkerWait) {
  const Rank::Peer& peer = own.connect(other.card());
  ASSERT_EQ(other.ask(own, {block}), UCS_OK);
  for (int round = 0; round < 3; ++round) {
    ASSERT_TRUE(works(peer));
    own.until([] { return false; }, 20ms);
  }
}

TEST_P(Peers, KilledBeforeTheFirstTransfer) {
  Rank::Peer& peer = own.connect(other.card());
  other.signal(SIGKILL);
  EXPECT_TRUE(is_error(own.wait(own.get(peer, buffer.data(), kPeerLength))));
  expect_loss(peer);
}

TEST_P(Peers, KilledWhileConnecting) {
  Rank::Peer& peer = own.connect(other.card());
  other.signal(SIGSTOP);
  void* request = own.get(peer, buffer.data(), kPeerLength);
  ASSERT_EQ(own.wait(request, 50ms), UCS_INPROGRESS);
  other.signal(SIGKILL);
  EXPECT_TRUE(is_error(own.wait(request)));
  expect_loss(peer);
}

TEST_P(Peers, KilledDuringTransfers) {
  Rank::Peer& peer = own.connect(other.card());
  ASSERT_TRUE(works(peer));
  std::vector<void*> requests{own.send(peer, buffer.data(), kPeerLength)};
  while (requests.size() < 40) requests.push_back(own.put(peer, buffer.data(), kPeerLength));
  requests.push_back(own.flush(peer));
  for (int i = 0; i < 100; ++i) own.progress();
  other.signal(SIGKILL);
  std::vector<ucs_status_t> outcomes(requests.size());
  std::ranges::transform(requests, outcomes.begin(), [&](void* request) { return own.wait(request); });
  EXPECT_TRUE(is_error(outcomes.front()));
  // Puts through a mapping need nothing of the peer, and may have landed before its end was noticed.
  EXPECT_TRUE(is_error(outcomes.back()) || (on_shm() && !GetParam()));
  EXPECT_EQ(std::ranges::count(outcomes, UCS_INPROGRESS), 0);
  expect_loss(peer);
}

TEST_P(Peers, KilledAfterATransferWhileItsChildLivesOn) {
  Rank::Peer& peer = own.connect(other.card());
  ASSERT_TRUE(works(peer));
  ASSERT_EQ(other.ask(own, {fork}), UCS_OK);
  ASSERT_TRUE(works(peer));
  if (!on_shm()) return;  // the kernel keeps a process's queue pairs for as long as a child of it lives
  other.signal(SIGKILL);
  own.until([] { return false; }, 50ms);
  if (peer.failure == UCS_OK) own.wait(own.get(peer, buffer.data(), kPeerLength));
  expect_loss(peer);
}

TEST_P(Peers, ASenderThatDiesFailsTheReceive) {
  Rank::Peer& peer = own.connect(other.card());
  ASSERT_EQ(other.ask(own, {.verb = connect, .card = own.card(buffer)}), UCS_OK);
  other.tell({.verb = send, .length = kPeerLength});
  ucp_tag_recv_info_t announced{};
  ASSERT_TRUE(own.until([&] { return ucp_tag_probe_nb(own.worker, 0, 0, 0, &announced) != nullptr; }));
  other.signal(SIGKILL);
  EXPECT_TRUE(is_error(own.wait(own.receive(buffer.data(), kPeerLength))));
  own.close(peer);
  LogCapture::claim(wire_name());
}

TEST_P(Peers, AStoppedReceiverIsNoFailureAndHoldsUpNobodyElse) {
  const Rank::Peer& peer = own.connect(other.card());
  ASSERT_TRUE(works(peer));
  Guarded source(memory, kPeerLength);
  source.write(77);
  other.signal(SIGSTOP);
  std::vector<void*> requests;
  while (requests.size() < 12) requests.push_back(own.put(peer, source.data(), kPeerLength));
  requests.push_back(own.flush(peer));
  RemoteRank third(memory, kPeerLength);
  EXPECT_TRUE(works(own.connect(third.card())));
  other.signal(SIGCONT);
  for (void* request : requests) EXPECT_EQ(own.wait(request), UCS_OK);
  EXPECT_EQ(other.ask(own, {check, 77, kPeerLength}), UCS_OK);
  LogCapture::claim(wire_name());
}

TEST_P(Peers, AnEndpointClosesWithOperationsInFlight) {
  for (const bool by_force : {true, false}) {
    Rank::Peer& peer = own.connect(other.card());
    ASSERT_TRUE(works(peer));
    std::vector<void*> requests;
    while (requests.size() < 8) requests.push_back(own.get(peer, buffer.data(), kPeerLength));
    own.progress();
    EXPECT_EQ(own.close(peer, by_force), UCS_OK);
    for (void* request : requests) {
      const ucs_status_t status = own.wait(request);
      EXPECT_TRUE(status == UCS_OK || (by_force && status == UCS_ERR_CANCELED)) << ucs_status_string(status);
    }
  }
}

TEST_P(Peers, BothSidesConnectAndSendAtOnce) {
  other.card();
  other.tell({write, 5, kPeerLength});
  other.tell({.verb = connect, .card = own.card(buffer)});
  other.tell({.verb = send, .length = kPeerLength});
  other.tell({.verb = receive, .length = kPeerLength});
  Guarded source(memory, kPeerLength);
  source.write(6);
  void* sending = own.send(own.connect(other.card()), source.data(), kPeerLength);
  EXPECT_EQ(own.wait(own.receive(buffer.data(), kPeerLength)), UCS_OK);
  EXPECT_EQ(own.wait(sending), UCS_OK);
  for (int i = 0; i < 4; ++i) EXPECT_EQ(other.outcome(own), UCS_OK);
  EXPECT_TRUE(buffer.holds(5));
  EXPECT_EQ(other.ask(own, {check, 6, kPeerLength}), UCS_OK);
}

INSTANTIATE_TEST_SUITE_P(, Peers, testing::Bool(),
                         [](const auto& staged) { return staged.param ? "staged" : "best"; });

// The parameter: whether it is the sender that has no route.
class NoRoute : public testing::TestWithParam<bool> {};

TEST_P(NoRoute, ARendezvousFailsAtBothEndsWithTheCause) {
  const bool sender_lacks_it = GetParam();
  const LogCapture log;
  const ScopedEnvironment routes("UCX_SKUA_ROUTES", "dmabuf,peermem");
  Guarded source(sender_lacks_it ? staged_memory() : Memory::host, kPeerLength);
  Guarded target(sender_lacks_it ? Memory::host : staged_memory(), kPeerLength);
  Rank sender;
  Rank receiver;
  sender.companions = {&receiver};
  void* sending = sender.send(sender.connect(receiver.card(target)), source.data(), kPeerLength);
  EXPECT_EQ(sender.wait(receiver.receive(target.data(), kPeerLength)), UCS_ERR_UNSUPPORTED);
  EXPECT_EQ(sender.wait(sending), UCS_ERR_UNSUPPORTED);
  EXPECT_GE(LogCapture::claim("UCX_SKUA_ROUTES leaves out staged"), 2);
  LogCapture::claim("no live registration");  // what a second NIC asks for after the first has failed
}

INSTANTIATE_TEST_SUITE_P(, NoRoute, testing::Bool());

TEST(Descriptors, RunningOutAtEitherEndIsAnErrorThatSaysSo) {
  if (!on_shm()) GTEST_SKIP() << "only skua_shm needs descriptors to connect";
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "UBSan needs a descriptor to check an object's type";
#endif
  const LogCapture log;
  RemoteRank dry(Memory::host, 100);
  RemoteRank healthy(Memory::host, 100);
  Guarded buffer(Memory::host, 100);
  Rank own;
  dry.card();
  ASSERT_EQ(dry.ask(own, {run_dry}), UCS_OK);
  const Rank::Peer& peer = own.connect(dry.card());
  EXPECT_TRUE(UCS_STATUS_IS_ERR(own.wait(own.get(peer, buffer.data(), 100))));
  EXPECT_EQ(LogCapture::claim("Too many open files"), 1);

  ASSERT_EQ(dry.ask(own, {.verb = connect, .card = healthy.card()}), UCS_OK);
  EXPECT_TRUE(UCS_STATUS_IS_ERR(dry.ask(own, {scatter, 1, 100})));
  EXPECT_EQ(own.wait(own.get(own.connect(healthy.card()), buffer.data(), 100)), UCS_OK);
}

struct SocketName {
  sockaddr_un name;
  socklen_t length;
};

SocketName own_listener() {
  for (int fd = 0; fd < 1024; ++fd) {
    SocketName found{{}, sizeof found.name};
    getsockname(fd, reinterpret_cast<sockaddr*>(&found.name), &found.length);
    if (std::string_view(found.name.sun_path + 1).starts_with("skua-shm-")) return found;
  }
  throw std::runtime_error("this process has no skua_shm socket");
}

// Ends with 0 if the worker refuses another user and hangs up.
[[noreturn]] void call_as_another_user(const SocketName& worker) {
  if (setuid(65534) != 0) _exit(kNoOtherUser);
  const int caller = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  if (::connect(caller, reinterpret_cast<const sockaddr*>(&worker.name), worker.length) != 0) _exit(1);
  std::array<char, 64> answer{};
  const bool refused = recv(caller, answer.data(), answer.size(), 0) == 16 && answer[2] == 3;
  _exit(refused && recv(caller, answer.data(), answer.size(), 0) == 0 ? 0 : 1);
}

TEST(Users, AnotherUserIsRefused) {
  if (!on_shm()) GTEST_SKIP() << "a network knows no users";
  const LogCapture log;
  Rank own;
  const SocketName listener = own_listener();
  const pid_t caller = ::fork();
  if (caller == 0) call_as_another_user(listener);
  int status = 0;
  ASSERT_TRUE(own.until([&] { return waitpid(caller, &status, WNOHANG) == caller; }));
  if (WEXITSTATUS(status) == kNoOtherUser) GTEST_SKIP() << "only root can become another user";
  EXPECT_EQ(status, 0);
  EXPECT_EQ(LogCapture::claim("it came from another user"), 1);
}

}  // namespace
}  // namespace skua::test
