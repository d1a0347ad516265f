#include <csignal>
#include <filesystem>
#include <fstream>

#include "gtest/support/log_capture.h"
#include "gtest/tl/wire/remote_rank.h"
#include "sim/control.h"

// Puts and gets between processes, through UCP: their errors, their routes, and a target that does nothing.
namespace skua::test {
namespace {

using enum RemoteRank::Verb;

constexpr std::size_t kRegionLength = kMiB + 3;

// The bytes that this process has started on a route.
std::uint64_t bytes_by(std::string_view route) {
  std::uint64_t counters[10] = {};
  void* core = dlopen("libskuacore.so.0", RTLD_NOW | RTLD_NOLOAD);
  reinterpret_cast<void (*)(std::uint64_t*, std::size_t)>(dlsym(core, "skua_core_read_counters"))(counters,
                                                                                                  10);
  dlclose(core);
  return counters[route == "staged" ? 2 : route == "ipc" ? 8 : 9];
}

std::size_t entries_of(const std::string& folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

// How often the threads of a process have gone to sleep.
long naps_of(pid_t process) {
  long naps = 0;
  for (const auto& thread :
       std::filesystem::directory_iterator("/proc/" + std::to_string(process) + "/task")) {
    std::ifstream status(thread.path() / "status");
    for (std::string line; std::getline(status, line);) {
      if (line.find("ctxt_switches") != std::string::npos) naps += std::stol(line.substr(line.find(':') + 1));
    }
  }
  return naps;
}

class OneSided : public testing::Test {
 protected:
  ~OneSided() override { LogCapture::claim("staging instead of zero-copy"); }

  // Puts a pattern and gets it back.
  static testing::AssertionResult works(Rank& own, const Rank::Peer& peer, Guarded& buffer,
                                        std::uint64_t seed) {
    buffer.write(seed);
    ucs_status_t status = own.wait(own.put(peer, buffer.data(), buffer.size()));
    if (status == UCS_OK) status = own.wait(own.flush(peer));
    buffer.clear();
    if (status == UCS_OK) status = own.wait(own.get(peer, buffer.data(), buffer.size()));
    return status == UCS_OK ? buffer.holds(seed) : testing::AssertionFailure() << ucs_status_string(status);
  }

  LogCapture log;
};

// The parameter: the target's memory.
class Target : public OneSided, public testing::WithParamInterface<const char*> {
 protected:
  static Memory memory() {
    const std::string_view kind = GetParam();
    return kind == "host" ? Memory::host : kind == "gpu" ? gpu_memory() : staged_memory();
  }

  static bool frees_unseen() {
#ifdef __SANITIZE_ADDRESS__
    return memory() == Memory::host;
#else
    const char* hooks = std::getenv("UCX_MEM_MMAP_HOOK_MODE");
    return memory() == Memory::host && hooks != nullptr && std::string_view(hooks) == "none";
#endif
  }

  RemoteRank other{memory(), kRegionLength};
  Guarded buffer{memory(), kRegionLength};
  Rank own;
};

TEST_P(Target, NeedNotProgressAndThenSleeps) {
  const Rank::Peer& peer = own.connect(other.card());
  ASSERT_EQ(own.wait(own.flush(peer)), UCS_OK);
  ASSERT_EQ(other.ask(own, {go_away}), UCS_OK);
  ASSERT_TRUE(works(own, peer, buffer, 1));
  ASSERT_TRUE(works(own, peer, buffer, 2));
  std::this_thread::sleep_for(100ms);
  const long before = naps_of(other.pid());
  std::this_thread::sleep_for(300ms);
  EXPECT_LT(naps_of(other.pid()) - before, 30);
  EXPECT_EQ(other.ask(own, {check, 2, kRegionLength}), UCS_OK);
}

TEST_P(Target, GetsTheMessagesThatCameWhileItWasAway) {
  const Rank::Peer& peer = own.connect(other.card());
  ASSERT_EQ(own.wait(own.flush(peer)), UCS_OK);
  ASSERT_EQ(other.ask(own, {go_away}), UCS_OK);
  Guarded messages(Memory::host, 100 * 50);
  for (std::size_t n = 0; n < 50; ++n) {
    messages.write(n, 100 * n, 100);
    ASSERT_EQ(own.wait(own.send(peer, messages.data() + 100 * n, 100)), UCS_OK);
  }
  ASSERT_TRUE(works(own, peer, buffer, 1));
  for (std::size_t n = 0; n < 50; ++n) {
    ASSERT_EQ(other.ask(own, {.verb = receive, .length = 100}), UCS_OK);
    ASSERT_EQ(other.ask(own, {check, n, 100}), UCS_OK);
  }
}

TEST_P(Target, AStaleKeyWritesNothingAndFailsEachKindOfFlush) {
  if (!on_shm() && memory() != staged_memory()) GTEST_SKIP() << "a NIC fails the whole endpoint";
  if (frees_unseen()) GTEST_SKIP() << "UCX's hooks do not see this free()";
  const Rank::Peer& peer = own.connect(other.card());
  ASSERT_TRUE(works(own, peer, buffer, 1));
  ASSERT_EQ(other.ask(own, {renew}), UCS_OK);
  const Guarded from_host(Memory::host, kRegionLength);
  for (const std::size_t length : {std::size_t{8}, std::size_t{3000}, kRegionLength}) {
    for (const Guarded* from : {&from_host, &std::as_const(buffer)}) {
      own.wait(own.put(peer, from->data(), length));
      EXPECT_EQ(own.wait(own.flush(peer)), UCS_ERR_INVALID_ADDR) << length;
      EXPECT_EQ(own.wait(own.flush_worker()), UCS_OK);
      own.wait(own.put(peer, from->data(), length));
      EXPECT_EQ(own.wait(own.flush_worker()), UCS_ERR_INVALID_ADDR) << length;
      EXPECT_EQ(own.wait(own.flush(peer)), UCS_OK);
      EXPECT_EQ(own.wait(own.flush_worker()), UCS_OK);
    }
  }
  EXPECT_EQ(other.ask(own, {is_blank}), UCS_OK);
  EXPECT_GE(LogCapture::claim("the peer refused a put"), 6);
  LogCapture::claim("flush failed");
}

TEST_P(Target, MemoryThatWasFreedUnderItsMappingTakesNoPut) {
  if (!on_shm() && memory() != staged_memory()) GTEST_SKIP() << "a NIC keeps the old pages";
  if (frees_unseen()) GTEST_SKIP() << "UCX's hooks do not see this free()";
  RemoteRank large(memory(), 40 * kMiB);  // the C library unmaps so much at once
  const Rank::Peer& peer = own.connect(large.card());
  ASSERT_TRUE(works(own, peer, buffer, 1));
  ASSERT_EQ(large.ask(own, {renew_under_mapping}), UCS_OK);
  EXPECT_TRUE(own.until(
      [&] { return own.wait(own.put(peer, buffer.data(), kRegionLength)) == UCS_ERR_INVALID_ADDR; }));
  EXPECT_EQ(large.ask(own, {is_blank}), UCS_OK);
  EXPECT_EQ(LogCapture::claim("the peer refused a put"), 1);
}

TEST_P(Target, SendsFromAMappedBufferEndWhenTheReceiverIsKilled) {
  own.card(buffer);
  Rank::Peer& peer = own.connect(other.card());
  ASSERT_TRUE(works(own, peer, buffer, 1));
  std::vector<void*> requests;
  while (requests.size() < 5) requests.push_back(own.send(peer, buffer.data(), kRegionLength));
  own.until([] { return false; }, 50ms);
  other.signal(SIGKILL);
  void* probe = own.get(peer, buffer.data(), 8);
  for (void* request : requests) EXPECT_TRUE(UCS_STATUS_IS_ERR(own.wait(request)));
  own.wait(probe);
  LogCapture::claim(wire_name());
}

INSTANTIATE_TEST_SUITE_P(, Target, testing::Values("host", "gpu", "unshareable"),
                         [](const auto& kind) { return kind.param; });

#if UCP_API_MINOR >= 22
TEST_F(OneSided, AScatterGatherPutLandsEachBufferInItsPlace) {
  if (!on_shm()) GTEST_SKIP() << "only skua_shm takes lists";
  constexpr std::size_t kCount = 1500;
  constexpr std::size_t kBlock = 101;
  RemoteRank other(gpu_memory(), kCount * kBlock);
  Guarded source(gpu_memory(), kCount * kBlock);
  Rank own;
  const Rank::Peer& peer = own.connect(other.card());
  source.write(3);
  std::vector<void*> buffers;
  std::vector<std::uint64_t> places;
  for (std::size_t i = 0; i < kCount; ++i) {
    buffers.push_back(source.data() + i * 7 % kCount * kBlock);
    places.push_back(peer.buffer + i * 7 % kCount * kBlock);
  }
  const std::vector<std::size_t> lengths(kCount, kBlock);
  const std::vector<ucp_rkey_h> keys(kCount, peer.key);
  ucp_dt_local_sgl_t from{};
  from.field_mask = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS;
  from.buffers = buffers.data();
  from.lengths = lengths.data();
  ucp_dt_remote_sgl_t to{};
  to.field_mask =
      UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_LENGTHS | UCP_DT_REMOTE_SGL_FIELD_RKEYS;
  to.remote_addrs = places.data();
  to.lengths = lengths.data();
  to.rkeys = keys.data();
  ucp_request_param_t list{};
  list.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE |
                      UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT;
  list.datatype = list.remote_datatype = ucp_dt_make_sgl();
  list.remote = &to;
  list.remote_count = kCount;
  ASSERT_EQ(
      own.wait(ucp_put_nbx(peer.endpoint, &from, kCount, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &list)),
      UCS_OK);
  ASSERT_EQ(own.wait(own.flush(peer)), UCS_OK);
  EXPECT_EQ(other.ask(own, {check, 3, kCount * kBlock}), UCS_OK);
}
#endif

TEST_F(OneSided, AKeyEndsWithItsMappingThoughARendezvousHadRegisteredPartOfIt) {
  if (!on_shm()) GTEST_SKIP() << "a NIC fails the whole endpoint";
  const RankOptions with_atomics{.features = UCP_FEATURE_AMO64, .errors = UCP_ERR_HANDLING_MODE_NONE};
  Guarded buffer(Memory::host, kRegionLength);
  Guarded exposed(Memory::host, kRegionLength);
  Rank own(with_atomics);
  Rank target(with_atomics);
  own.companions = {&target};
  target.companions = {&own};
  exposed.write(1);
  void* sending = target.send(target.connect(own.card(buffer)), exposed.data(), kRegionLength / 2);
  ASSERT_EQ(own.wait(own.receive(buffer.data(), kRegionLength)), UCS_OK);
  ASSERT_EQ(target.wait(sending), UCS_OK);
  const Rank::Peer& peer = own.connect(target.card(exposed));
  ASSERT_EQ(own.wait(own.flush(peer)), UCS_OK);
  target.card(buffer);  // UCP drops a region from its cache only as it looks for another
  target.unmap_all();
  buffer.write(2);
  own.wait(own.put(peer, buffer.data(), kRegionLength));
  EXPECT_EQ(own.wait(own.flush(peer)), UCS_ERR_INVALID_ADDR);
  EXPECT_TRUE(exposed.holds(1));
  LogCapture::claim("the peer refused a put");
  LogCapture::claim("error during flush");
  own.companions = target.companions = {};
}

TEST_F(OneSided, EndpointsThatComeAndGoLeaveNoDescriptors) {
  RemoteRank other(Memory::host, kRegionLength);
  const Guarded buffer(Memory::host, 100'000);
  Rank own;
  const auto descriptors = [&] {
    own.until([] { return false; }, 100ms);
    return entries_of("/proc/self/fd") + entries_of("/proc/" + std::to_string(other.pid()) + "/fd");
  };
  std::size_t before = 0;
  for (int round = 0; round < 30; ++round) {
    if (round == 5) before = descriptors();
    Rank::Peer& peer = own.connect(other.card());
    void* sending = own.send(peer, buffer.data(), buffer.size());
    ASSERT_EQ(other.ask(own, {.verb = receive, .length = buffer.size()}), UCS_OK);
    ASSERT_EQ(own.wait(sending), UCS_OK);
    ASSERT_EQ(own.close(peer, false), UCS_OK);
  }
  EXPECT_LE(descriptors(), before + 2);
}

// Routes within a host, on the simulated CUDA driver, which both processes configure from the environment.
class Routes : public OneSided {
 protected:
  void SetUp() override {
    if (!on_shm()) GTEST_SKIP() << "for ranks on one host";
    if (sim == nullptr || gpu_memory() != Memory::cuda) GTEST_SKIP() << "it steers the simulated CUDA driver";
    saved = sim->settings();
  }
  void TearDown() override {
    if (saved) sim->settings() = *saved;
  }

  // Of a worker's first transfer. Later ones depend on how long the simulated GPU took.
  static std::string first_route(RemoteRank& other, Guarded& buffer, bool is_put) {
    Rank own;
    const Rank::Peer& peer = own.connect(other.card());
    const std::array<std::string, 3> routes{"ipc", "relay", "staged"};
    std::array<std::uint64_t, 3> before{};
    std::ranges::transform(routes, before.begin(), bytes_by);
    EXPECT_EQ(own.wait(is_put ? own.put(peer, buffer.data(), buffer.size())
                              : own.get(peer, buffer.data(), buffer.size())),
              UCS_OK);
    EXPECT_EQ(own.wait(own.flush(peer)), UCS_OK);
    EXPECT_EQ(other.ask(own, {check, 7, buffer.size()}), UCS_OK);
    for (std::size_t i = 0; i < routes.size(); ++i) {
      if (bytes_by(routes[i]) - before[i] == buffer.size()) return routes[i];
    }
    return "several";
  }
  static std::string route_between(Memory here, Memory there, std::size_t length = kRegionLength) {
    RemoteRank other(there, length);
    Guarded buffer(here, length);
    buffer.write(7);
    const std::string put = first_route(other, buffer, true);
    buffer.clear();
    const std::string get = first_route(other, buffer, false);
    EXPECT_TRUE(buffer.holds(7));
    return put == get ? put : put + " and " + get;
  }

  const ScopedEnvironment all_routes{"UCX_SKUA_ROUTES", "ipc,relay,staged"};
  sim::Control* sim = sim::control();
  std::optional<sim::Settings> saved;
};

TEST_F(Routes, FollowTheTargetsMemory) {
  EXPECT_EQ(route_between(Memory::cuda_pool, Memory::cuda), "ipc");
  EXPECT_EQ(route_between(Memory::cuda, Memory::cuda_vmm_fd, 45 * kMiB), "ipc");
  for (const Memory unshareable : {Memory::cuda_pool, Memory::cuda_vmm, Memory::cuda_managed}) {
    EXPECT_EQ(route_between(Memory::cuda, unshareable), "relay") << name_of(unshareable);
  }
  EXPECT_EQ(route_between(Memory::host, Memory::cuda), "staged");
  EXPECT_EQ(LogCapture::claim(""), 0);
}

TEST_F(Routes, OneHostPoolServesAllInterfacesOfAWorker) {
  const ScopedEnvironment merely_loaded("UCX_TLS", "all");
  const ScopedEnvironment staged("UCX_SKUA_ROUTES", "staged");
  RemoteRank other(Memory::cuda, kRegionLength);
  Guarded on_gpu(Memory::cuda, kRegionLength);
  Guarded on_host(Memory::host, kRegionLength);
  Rank own({.errors = UCP_ERR_HANDLING_MODE_NONE});
  const Rank::Peer& peer = own.connect(other.card());
  const std::uint64_t before = bytes_by("staged");
  ASSERT_TRUE(works(own, peer, on_gpu, 1) && works(own, peer, on_host, 2));
  ASSERT_EQ(bytes_by("staged") - before, 4 * kRegionLength);
  const auto is_pool = [](const std::filesystem::path& fd) {
    std::error_code closed;
    return read_symlink(fd, closed).string().find("skua-pool") != std::string::npos;
  };
  EXPECT_EQ(std::count_if(std::filesystem::directory_iterator("/proc/self/fd"), {}, is_pool), 1);
}

TEST_F(Routes, GpusAreMatchedByIdentityAndStageWithoutPeerAccess) {
  Guarded buffer(Memory::cuda, kRegionLength);
  const ScopedEnvironment isolated("SKUA_SIM_NO_PEER_ACCESS", "all");
  sim->settings().no_peer_access = UINT32_MAX;
  EXPECT_EQ(route_between(Memory::cuda, Memory::cuda), "ipc");
  const ScopedEnvironment second_gpu_first("CUDA_VISIBLE_DEVICES", "1");
  for (int i = 0; i < 2; ++i) EXPECT_EQ(route_between(Memory::cuda, Memory::cuda), "staged");
  EXPECT_EQ(LogCapture::claim("staging instead of zero-copy within the host"), 1);
}

TEST_F(Routes, ARefusedImportTakesTheNextRouteAndSaysSoOnce) {
  sim->settings().no_import = true;
  EXPECT_EQ(route_between(Memory::cuda, Memory::cuda), "relay");
  const ScopedEnvironment at_both_ends("SKUA_SIM_NO_IMPORT", "1");
  EXPECT_EQ(route_between(Memory::cuda, Memory::cuda), "staged");
  EXPECT_EQ(LogCapture::claim("cannot map a peer's GPU memory"), 1);
}

TEST_F(Routes, SmallTransfersAreStagedWhileTheGpuIsTimeSliced) {
  sim->settings().slice_us = 20'000;
  RemoteRank other(Memory::cuda, 1000);
  Guarded buffer(Memory::cuda, 1000);
  Rank own;
  const Rank::Peer& peer = own.connect(other.card());
  const std::uint64_t before = bytes_by("staged");
  for (std::uint64_t seed = 0; seed < 30; ++seed) ASSERT_TRUE(works(own, peer, buffer, seed));
  EXPECT_GT(bytes_by("staged") - before, 30 * 1000);
}

TEST_F(Routes, ARelayGivesWayToStagingWhileOnlyThePeersGpuIsBusy) {
  Guarded buffer(Memory::cuda, kMiB);
  const ScopedEnvironment other_gpu("CUDA_VISIBLE_DEVICES", "1,0");
  const ScopedEnvironment at_the_peer("SKUA_SIM_SLICE_US", "100000");
  RemoteRank other(Memory::cuda_pool, kMiB);
  Rank own;
  const Rank::Peer& peer = own.connect(other.card());
  const std::uint64_t before = bytes_by("relay");
  for (std::uint64_t seed = 0; seed < 20; ++seed) ASSERT_TRUE(works(own, peer, buffer, seed));
  EXPECT_GT(bytes_by("relay") - before, 0);
  EXPECT_LT(bytes_by("relay") - before, 5 * kMiB);
}

TEST_F(Routes, AWaitThatOnlyThePeerMeetsOnOurGpuLeadsToStagingToo) {
  Guarded buffer(Memory::cuda, kMiB);
  const ScopedEnvironment at_the_peer("SKUA_SIM_SLICE_US", "100000");
  RemoteRank other(Memory::cuda_pool, kMiB);
  Rank own;
  const Rank::Peer& peer = own.connect(other.card());
  const std::uint64_t before = bytes_by("relay");
  for (int round = 0; round < 20; ++round) {
    ASSERT_EQ(own.wait(own.get(peer, buffer.data(), buffer.size())), UCS_OK);
  }
  EXPECT_GT(bytes_by("relay") - before, 0);
  EXPECT_LT(bytes_by("relay") - before, 15 * kMiB);
}

TEST_F(Routes, NoTransferWaitsToSeeWhetherTheGpuIsStillBusy) {
  RemoteRank other(Memory::cuda, 1000);
  Guarded buffer(Memory::cuda, 1000);
  Rank own;
  const Rank::Peer& peer = own.connect(other.card());
  std::uint64_t seed = 0;
  const auto takes = [&](const char* route) {
    const std::uint64_t before = bytes_by(route);
    EXPECT_TRUE(works(own, peer, buffer, ++seed));
    return bytes_by(route) > before;
  };
  ASSERT_TRUE(own.until([&] { return takes("ipc") && sim->calls("cuLaunchKernel") != 0; }));
  sim->settings().slice_us = 300'000;
  ASSERT_TRUE(own.until([&] { return !takes("ipc"); }));
  own.until([] { return false; }, 1100ms);  // longer than any measurement is trusted
  EXPECT_FALSE(takes("ipc"));
  sim->settings().slice_us = 0;
  EXPECT_TRUE(own.until([&] { return takes("ipc"); }));
}

struct Launches {
  std::uint64_t while_posting;
  std::uint64_t in_all;
};

Launches put_in_blocks(Rank& own, const Rank::Peer& peer, Guarded& buffer, std::size_t block) {
  sim::Control* sim = sim::control();
  const std::uint64_t before = sim->calls("cuLaunchKernel");
  std::vector<void*> puts;
  for (std::size_t at = 0; at < buffer.size(); at += block)
    puts.push_back(own.put(peer, buffer.data() + at, block, at));
  const std::uint64_t while_posting = sim->calls("cuLaunchKernel") - before;
  EXPECT_EQ(own.wait(own.flush(peer)), UCS_OK);
  for (void* put : puts) EXPECT_EQ(own.wait(put), UCS_OK);
  return {while_posting, sim->calls("cuLaunchKernel") - before};
}

TEST_F(Routes, ALongRequestStartsEarlyUnlessEachLaunchWouldWaitForKernels) {
  constexpr std::size_t kBlocks = 600;
  constexpr std::size_t kBlock = 4096;
  const ScopedEnvironment routes("UCX_SKUA_ROUTES", "ipc");
  RemoteRank other(Memory::cuda, kBlocks * kBlock);
  Guarded buffer(Memory::cuda, kBlocks * kBlock);
  Rank own;
  const Rank::Peer& peer = own.connect(other.card());
  const auto launches = [&] { return put_in_blocks(own, peer, buffer, kBlock).in_all; };
  sim->settings().delay_us = 0;
  ASSERT_TRUE(own.until([&] { return launches() == 3; }));
  sim->settings().slice_us = 20'000;
  EXPECT_TRUE(own.until([&] { return launches() == 1 && launches() == 1; }));
}

TEST_F(Routes, ALongRelayStartsEarlyUnlessEachLaunchWouldWaitForKernels) {
  constexpr std::size_t kBlocks = 300;
  constexpr std::size_t kBlock = 4096;
  const ScopedEnvironment routes("UCX_SKUA_ROUTES", "relay");
  const ScopedEnvironment no_responder("UCX_SKUA_RESPONDER_THREAD", "n");
  RemoteRank other(Memory::cuda, kBlocks * kBlock);
  Guarded buffer(Memory::cuda, kBlocks * kBlock);
  Rank own;
  const Rank::Peer& peer = own.connect(other.card());
  const auto starts_early = [&] { return put_in_blocks(own, peer, buffer, kBlock).while_posting != 0; };
  sim->settings().delay_us = 0;
  ASSERT_TRUE(own.until(starts_early));
  sim->settings().slice_us = 20'000;
  EXPECT_TRUE(own.until([&] { return !starts_early() && !starts_early(); }));
}

TEST_F(Routes, AMappingGoesWithItsMemoryOrItsOwnerThoughTheWorkerIsIdle) {
  const ScopedEnvironment routes("UCX_SKUA_ROUTES", "ipc");  // a slow copy would lead to staging
  Guarded buffer(Memory::cuda, kRegionLength);
  Rank own;
  for (const bool dies : {false, true}) {
    RemoteRank other(Memory::cuda, kRegionLength);
    ASSERT_TRUE(works(own, own.connect(other.card()), buffer, 1));
    ASSERT_EQ(sim->live("import"), 1);
    dies ? other.signal(SIGKILL) : other.tell({renew_under_mapping});
    // A failed endpoint is its worker's to close.
    EXPECT_TRUE(
        eventually([&] { return dies ? own.progress() : 0; }, [&] { return sim->live("import") == 0; }));
  }
  LogCapture::claim(wire_name());
}

TEST_F(Routes, TheCacheOfMappingsIsBounded) {
  const ScopedEnvironment bound("UCX_SKUA_IPC_MAPPINGS", "2");
  RemoteRank other(Memory::cuda_vmm_fd, 70 * kMiB);
  Guarded buffer(Memory::cuda, 70 * kMiB);
  Rank own;
  ASSERT_TRUE(works(own, own.connect(other.card()), buffer, 1));
  EXPECT_TRUE(own.until([&] { return sim->live("import") == 2; }));
}

TEST_F(Routes, APeerThatLeavesWhileOurKernelRunsBlocksNoProgress) {
  Guarded buffer(Memory::cuda, kRegionLength);
  Rank own;
  const Card card = own.card(buffer);
  const long pinned = sim->live("pinned");
  {
    RemoteRank other(Memory::host, kRegionLength);
    other.card();
    ASSERT_EQ(other.ask(own, {.verb = connect, .card = card}), UCS_OK);
    ASSERT_EQ(other.ask(own, {scatter, 1, kRegionLength}), UCS_OK);
    ASSERT_GT(sim->live("pinned"), pinned);
    sim->run_kernel(true);
  }
  const long with_peer = sim->live("pinned");
  own.until([] { return false; }, 300ms);  // it would never return
  sim->run_kernel(false);
  EXPECT_TRUE(own.until([&] { return sim->live("pinned") < with_peer; }));
}

}  // namespace
}  // namespace skua::test
