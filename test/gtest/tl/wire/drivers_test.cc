#include "gtest/support/log_capture.h"
#include "gtest/tl/wire/rank.h"
#include "sim/control.h"

// Fails each call of the simulated GPU drivers in turn, under a job that uses the wire.
namespace skua::test {
namespace {

constexpr std::size_t kLength = 600'001;

// The parameter: the GPU's memory, and the calls that fail.
class Drivers : public testing::TestWithParam<std::tuple<Memory, const char*>> {
 protected:
  void SetUp() override {
    if (sim == nullptr) GTEST_SKIP() << "only a simulated driver fails on demand";
    if (bench::device_count(memory) == 0) GTEST_SKIP() << "no GPU for " << name_of(memory);
  }

  // A rendezvous, a put and a get, each of which brings the right bytes or fails. Gives how many calls
  // failed.
  std::uint64_t run_job(const std::string& rules) {
    const LogCapture log;
    std::array<Guarded, 4> buffers{
        {{memory, kLength}, {memory, kLength}, {memory, kLength}, {memory, kLength}}};
    auto& [source, received, exposed, fetched] = buffers;
    source.write(1);
    Rank sender;
    Rank receiver;
    sender.companions = {&receiver};
    const Rank::Peer& peer = sender.connect(receiver.card(exposed));

    sim->fail(rules.c_str());
    void* sending = sender.send(peer, source.data(), kLength);
    const ucs_status_t receive = sender.wait(receiver.receive(received.data(), kLength));
    const ucs_status_t send = sender.wait(sending);
    ucs_status_t put = sender.wait(sender.put(peer, source.data(), kLength));
    if (put == UCS_OK) put = sender.wait(sender.flush(peer));
    const ucs_status_t get = sender.wait(sender.get(peer, fetched.data(), kLength));
    const std::uint64_t failures = sim->failures();
    sim->fail("");

    EXPECT_TRUE(receive != UCS_OK || received.holds(1));
    EXPECT_TRUE(put != UCS_OK || exposed.holds(1));
    EXPECT_TRUE(put != UCS_OK || get != UCS_OK || fetched.holds(1));
    const std::size_t explanations = LogCapture::claim("skua");
    for (const ucs_status_t status : {receive, send, put, get}) {
      EXPECT_NE(status, UCS_INPROGRESS);
      EXPECT_TRUE(status == UCS_OK || (failures != 0 && explanations != 0)) << ucs_status_string(status);
    }
    if (failures != 0) LogCapture::claim("");
    return failures;
  }

  sim::Control* sim = sim::control();
  Memory memory = std::get<0>(GetParam());
};

TEST_P(Drivers, EachFailureEndsInTheRightBytesOrANamedErrorAndLeaksNothing) {
  const char* calls = std::get<1>(GetParam());
  run_job("");
  std::string live = sim->describe_live();
  // Polls count as calls, and how many there are depends on timing.
  constexpr int kMostCalls = 80;
  int nth = 1;
  for (; nth <= kMostCalls && !HasFailure(); ++nth) {
    SCOPED_TRACE("call " + std::to_string(nth));
    const std::string rule = calls + (":" + std::to_string(nth));
    if (run_job(rule) == 0) break;
    // A way round the failure may keep a queue or an event for next time. Only a leak goes on growing.
    for (int again = 0; again < 40 && sim->describe_live() != live; ++again) {
      live = sim->describe_live();
      run_job(rule);
    }
    EXPECT_EQ(sim->describe_live(), live);
  }
  EXPECT_GT(nth, 3);
}

INSTANTIATE_TEST_SUITE_P(, Drivers,
                         testing::Values(std::tuple(Memory::cuda, "cu*"), std::tuple(Memory::cuda, "async"),
                                         std::tuple(Memory::rocm, "hsa_*"),
                                         std::tuple(Memory::rocm, "async")),
                         [](const auto& row) {
                           const bool late = std::string_view(std::get<1>(row.param)) == "async";
                           return std::string(name_of(std::get<0>(row.param))) +
                                  (late ? "_copies" : "_calls");
                         });

}  // namespace
}  // namespace skua::test
