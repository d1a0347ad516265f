#include <dirent.h>
#include <malloc.h>

#include <csignal>
#include <fstream>
#include <map>
#include <random>

#include "gtest/support/log_capture.h"
#include "gtest/tl/wire/remote_rank.h"

// Many ranks, many threads, many messages and a huge one.
namespace skua::test {
namespace {

using enum RemoteRank::Verb;

std::size_t open_descriptors() {
  DIR* folder = opendir("/proc/self/fd");
  std::size_t count = 0;
  while (readdir(folder) != nullptr) ++count;
  closedir(folder);
  return count;
}

std::size_t heap_in_use() { return mallinfo2().uordblks; }

// The sizes of a process's mappings of the memfds called `label`, by inode.
std::map<std::uint64_t, std::size_t> shared_mappings(pid_t process, const std::string& label) {
  std::ifstream maps("/proc/" + std::to_string(process) + "/maps");
  std::map<std::uint64_t, std::size_t> sizes;
  for (std::string line; std::getline(maps, line);) {
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
    std::uint64_t inode = 0;
    if (line.find(label) == std::string::npos) continue;
    if (std::sscanf(line.c_str(), "%lx-%lx %*s %*s %*s %lu", &begin, &end, &inode) == 3)
      sizes[inode] += end - begin;
  }
  return sizes;
}

class Scale : public testing::Test {
 protected:
  ~Scale() override { LogCapture::claim("staging instead of zero-copy"); }

  LogCapture log;
};

TEST_F(Scale, ThirtyTwoRanksPutToEachOtherThroughFixedPools) {
  if (!on_shm()) GTEST_SKIP() << "for ranks on one host";
  constexpr std::size_t kRanks = 32;
  constexpr std::size_t kSlot = 70'001;
  const ScopedEnvironment small_pools("UCX_SKUA_STAGE_BYTES", "1M");
  std::deque<RemoteRank> ranks;
  while (ranks.size() < kRanks) ranks.emplace_back(gpu_memory(), kRanks * kSlot);
  Rank own;
  for (RemoteRank& rank : ranks) rank.card();
  for (RemoteRank& rank : ranks) {
    for (RemoteRank& peer : ranks) {
      ASSERT_TRUE(&peer == &rank || rank.ask(own, {.verb = connect, .card = peer.card()}) == UCS_OK);
    }
  }
  for (std::size_t i = 0; i < kRanks; ++i) ranks[i].tell({scatter, i, kSlot, i * kSlot});
  for (const RemoteRank& rank : ranks) ASSERT_EQ(rank.outcome(own), UCS_OK);

  std::map<std::uint64_t, std::size_t> pools;
  for (const RemoteRank& rank : ranks) {
    for (std::size_t i = 0; i < kRanks; ++i) ASSERT_EQ(rank.ask(own, {check, i, kSlot, i * kSlot}), UCS_OK);
    pools.merge(shared_mappings(rank.pid(), "skua-pool"));
    EXPECT_EQ(shared_mappings(rank.pid(), "skua-rings").size(), 2 * (kRanks - 1));
  }
  EXPECT_EQ(pools.size(), kRanks);
  for (const auto& [inode, size] : pools) EXPECT_LE(size, kMiB + kMiB / 16);
}

TEST_F(Scale, NothingIsLeftOfADeadPeer) {
  if (!on_shm()) GTEST_SKIP() << "for ranks on one host";
  Guarded buffer(gpu_memory(), kMiB);
  Rank own;
  const Card card = own.card(buffer);
  std::size_t descriptors = 0;
  for (int round = 0; round < 2; ++round) {
    RemoteRank other(gpu_memory(), kMiB);
    Rank::Peer& peer = own.connect(other.card());
    ASSERT_EQ(other.ask(own, {.verb = connect, .card = card}), UCS_OK);
    ASSERT_EQ(other.ask(own, {scatter, 1, kMiB}), UCS_OK);
    ASSERT_EQ(shared_mappings(getpid(), "skua-pool").size(), 2);
    other.signal(SIGSTOP);
    void* request = own.get(peer, buffer.data(), kMiB);
    own.progress();
    other.signal(SIGKILL);
    ASSERT_EQ(own.wait(request), UCS_ERR_CONNECTION_RESET);
    own.close(peer);
    ASSERT_TRUE(own.until([] {
      return shared_mappings(getpid(), "skua-pool").size() == 1 &&
             shared_mappings(getpid(), "skua-rings").empty();
    }));
    if (round == 0) descriptors = open_descriptors();
  }
  EXPECT_LT(open_descriptors(), descriptors);  // which counted the channel to the other rank
}

// Sends `count` messages of mixed sizes and memories from `from` to `to`, in buffers that come and go.
void churn(Rank& from, const Rank::Peer& peer, Rank& to, std::size_t count, std::uint64_t seed) {
  const ucp_tag_t tag = seed;
  std::mt19937_64 random(seed);
  const auto any_memory = [&] {
    return std::array{Memory::host, gpu_memory(), gpu_memory(), staged_memory()}[random() % 4];
  };
  while (count > 0) {
    const std::size_t length = 1 + random() % (std::size_t{2} << random() % (random() % 16 == 0 ? 18 : 12));
    const std::size_t burst = std::min<std::size_t>(count, 1 + random() % 64);
    Guarded source(any_memory(), burst * length);
    Guarded target(any_memory(), burst * length);
    source.write(++seed);
    std::vector<void*> requests;
    for (std::size_t at = 0; at < source.size(); at += length) {
      requests.push_back(from.send(peer, source.data() + at, length, tag));
      requests.push_back(to.receive(target.data() + at, length, tag));
    }
    for (void* request : requests) ASSERT_EQ(from.wait(request), UCS_OK);
    ASSERT_TRUE(target.holds(seed));
    count -= burst;
  }
}

// SKUA_SOAK is the number of messages.
TEST_F(Scale, ASoakKeepsDescriptorsAndMemoryFlat) {
  const char* asked = std::getenv("SKUA_SOAK");
  const std::size_t count = asked != nullptr ? std::stoull(asked) : 10'000;
  const Guarded exposed(Memory::host, 8);
  Rank sender;
  Rank receiver;
  sender.companions = {&receiver};
  const Rank::Peer& peer = sender.connect(receiver.card(exposed));
  churn(sender, peer, receiver, count / 2, 1);
  const std::size_t descriptors = open_descriptors();
  const std::size_t heap = heap_in_use();
  churn(sender, peer, receiver, count / 2, count);
  EXPECT_EQ(open_descriptors(), descriptors);
  EXPECT_LT(heap_in_use(), heap + 2 * kMiB);
}

// The parameter: whether the threads share their workers, or only a context.
class Threads : public Scale, public testing::WithParamInterface<bool> {};

TEST_P(Threads, FreesRaceAgainstRegistrations) {
  const Guarded exposed(Memory::host, 8);
  const RankOptions shared{.threads = UCS_THREAD_MODE_MULTI};
  Rank sender(shared);
  Rank receiver(shared);
  sender.companions = {&receiver};
  const Rank::Peer& peer = sender.connect(receiver.card(exposed));
  std::vector<std::jthread> threads;
  for (std::uint64_t thread = 1; thread <= 3; ++thread) {
    threads.emplace_back([&, seed = thread << 32] {
      if (GetParam()) return churn(sender, peer, receiver, 1000, seed);
      Rank from({.context = sender.context});
      Rank to({.context = receiver.context});
      from.companions = {&to};
      churn(from, from.connect(to.card(exposed)), to, 1000, seed);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, Threads, testing::Bool(),
                         [](const auto& shared) { return shared.param ? "one_worker" : "own_workers"; });

TEST(Huge, AMessageOfMoreThanFourGibibytesArrivesIntact) {
  constexpr std::size_t kLength = (std::size_t{4} << 30) + 4097;
  RemoteRank other(gpu_memory(), kLength);
  Guarded source(gpu_memory(), kLength);
  source.write(1);
  Rank own;
  void* sending = own.send(own.connect(other.card()), source.data(), kLength);
  EXPECT_EQ(other.ask(own, {.verb = receive, .length = kLength}), UCS_OK);
  EXPECT_EQ(own.wait(sending), UCS_OK);
  EXPECT_EQ(other.ask(own, {check, 1, kLength}), UCS_OK);
}

}  // namespace
}  // namespace skua::test
