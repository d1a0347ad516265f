#include "md/registry/registry.h"

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <uct/api/uct.h>
#include <future>

#include "base/ucx/memory_events.h"
#include "gtest/support/log_capture.h"
#include "gtest/support/model_hardware.h"
#include "gtest/support/sizes.h"
#include "md/gpu/allocation_ledger.h"

namespace skua::test {
namespace {

using md::MemoryKind;

void* pointer(std::uintptr_t address) { return reinterpret_cast<void*>(address); }
std::uint64_t counted(Counter counter) { return Counters::totals()[static_cast<std::size_t>(counter)]; }

class Registry : public testing::Test {
 protected:
  ~Registry() override {
    registry.reset();
    EXPECT_TRUE(nic.regions.empty());
    gpu.reset();
    LogCapture::claim("staging instead of zero-copy");
  }

  void allow(std::vector<Route> routes, md::CacheLimits limits = {}) {
    Settings settings;
    settings.routes = std::move(routes);
    limits.sweep_seconds = 0;
    registry.emplace(settings, &nic, limits);
  }
  md::Registration& add(std::uintptr_t address, std::size_t length,
                        std::uint64_t rights = UCT_MD_MEM_ACCESS_ALL) {
    return **registry->add(pointer(address), length, rights);
  }
  Route route_of(std::uintptr_t address, std::size_t length) {
    return registry->access(add(address, length), address, length)->route;
  }
  bool key_reaches(md::Registration& registration, std::uintptr_t address, std::size_t length) {
    const auto key = registry->key(registration, pointer(address), length);
    return key->direct() && nic.reaches(key->token(), address, length);
  }

  LogCapture log;
  ModelGpu& gpu = ModelGpu::get();
  ModelNic nic;
  std::optional<md::Registry> registry{std::in_place, Settings{}, &nic, ModelNic::kNoTimer};
};

TEST_F(Registry, TakesTheFirstRouteThatWorks) {
  EXPECT_EQ(route_of(gpu.map(kMiB), kMiB), Route::dmabuf);
  nic.takes_dmabuf = false;
  nic.has_peermem = true;
  const std::uint64_t downgrades = counted(Counter::downgrades);
  EXPECT_EQ(route_of(gpu.map(kMiB), kMiB), Route::peermem);
  EXPECT_EQ(counted(Counter::downgrades), downgrades);
  nic.has_peermem = false;
  EXPECT_EQ(route_of(gpu.map(kMiB), kMiB), Route::staged);
  EXPECT_EQ(counted(Counter::downgrades), downgrades + 1);
}

TEST_F(Registry, FollowsTheOrderOfTheSetting) {
  nic.has_peermem = true;
  allow({Route::peermem, Route::dmabuf});
  EXPECT_EQ(route_of(gpu.map(kMiB), kMiB), Route::peermem);
  allow({Route::staged, Route::dmabuf});
  EXPECT_EQ(route_of(gpu.map(kMiB), kMiB), Route::staged);
}

TEST_F(Registry, ExplainsADowngradeOnceAndOnlyWhenTheBufferIsUsed) {
  const std::uintptr_t managed = gpu.map(kMiB, MemoryKind::managed);
  md::Registration& registration = add(managed, kMiB);
  EXPECT_EQ(LogCapture::claim("Fix: "), 0);
  EXPECT_EQ(registry->access(registration, managed, 8)->route, Route::staged);
  EXPECT_EQ(route_of(gpu.map(kMiB, MemoryKind::managed), kMiB), Route::staged);
  EXPECT_EQ(LogCapture::claim("Fix: "), 1);
}

TEST_F(Registry, WithoutStagingRegistersButRefusesTransfers) {
  allow({Route::dmabuf});
  const std::uintptr_t pooled = gpu.map(kMiB, MemoryKind::pool);
  md::Registration& registration = add(pooled, kMiB);
  const auto own = registry->access(registration, pooled, 8);
  const auto peers = registry->admit(registry->key(registration, nullptr, SIZE_MAX)->token(), pooled, 8,
                                     UCT_MD_MEM_ACCESS_REMOTE_GET);
  ASSERT_FALSE(own || peers);
  EXPECT_NE(own.error().message.find("UCX_SKUA_ROUTES"), std::string::npos);
  EXPECT_NE(own.error().message.find("pool"), std::string::npos) << own.error().message;
  EXPECT_EQ(own.error().message, peers.error().message);
}

TEST_F(Registry, StagesHostMemoryThatTheNicRefuses) {
  nic.takes_host = false;
  char buffer[8];
  const auto address = reinterpret_cast<std::uintptr_t>(buffer);
  const auto access = registry->access(add(address, 8), address, 8);
  EXPECT_TRUE(access->route == Route::host && !access->direct);
}

TEST_F(Registry, BindsAHandleAgainWhenItsAddressHasComeBack) {
  const std::uintptr_t address = gpu.map(4 * kMiB);
  md::Registration& registration = add(address, 4 * kMiB);
  for (int round = 0; round < 100; ++round) {
    gpu.unmap(address);
    gpu.unmap(address + kMiB);
    gpu.map(kMiB, MemoryKind::device, address);
    gpu.map(kMiB, MemoryKind::device, address + kMiB);
    ASSERT_TRUE(key_reaches(registration, address + kMiB + 5, 100));
    ASSERT_TRUE(nic.reaches(registry->access(registration, address, kMiB)->local_key, address, kMiB));
    ASSERT_EQ(nic.regions.size(), 2);
  }
  EXPECT_FALSE(registry->access(registration, address, 2 * kMiB));
}

TEST_F(Registry, NoticesOneReplacedChunkOfMany) {
  const std::uintptr_t address = gpu.map(kMiB, MemoryKind::vmm);
  for (std::size_t chunk = 1; chunk < 4; ++chunk) gpu.map(kMiB, MemoryKind::vmm, address + chunk * kMiB);
  md::Registration& registration = add(address, 4 * kMiB);
  const auto key_for = [&](std::size_t length) {
    return registry->key(registration, pointer(address), length)->bits();
  };
  const std::uint64_t first = key_for(4 * kMiB);
  gpu.map(kMiB, MemoryKind::vmm, address + 2 * kMiB);
  EXPECT_EQ(key_for(2 * kMiB), first);
  EXPECT_NE(key_for(2 * kMiB + 1), first);
  for (int round = 0; round < 100; ++round) {
    gpu.map(kMiB, MemoryKind::vmm, address + 2 * kMiB);
    key_for(4 * kMiB);
  }
  EXPECT_LE(nic.regions.size(), 10);
}

TEST_F(Registry, CachesIdleRegistrationsOfTheSameMemoryOnly) {
  const std::uintptr_t address = gpu.map(kMiB);
  const std::uint64_t hits = counted(Counter::cache_hits);
  const auto hit = [&](std::size_t length, std::uint64_t rights = UCT_MD_MEM_ACCESS_ALL) {
    const std::uint64_t before = counted(Counter::cache_hits);
    md::Registration& registration = add(address, length, rights);
    EXPECT_TRUE(key_reaches(registration, address, length));
    registry->remove(&registration, false);
    return counted(Counter::cache_hits) != before;
  };
  EXPECT_FALSE(hit(kMiB));
  EXPECT_TRUE(hit(kMiB));
  EXPECT_FALSE(hit(kMiB / 2));
  gpu.map(kMiB, MemoryKind::device, address);
  EXPECT_FALSE(hit(kMiB));
  EXPECT_FALSE(hit(kMiB, UCT_MD_MEM_ACCESS_REMOTE_GET));
  EXPECT_EQ(counted(Counter::cache_hits), hits + 1);
}

TEST_F(Registry, BoundsTheCacheAndNeverCachesAnInvalidatedKey) {
  allow({Route::dmabuf}, {.entries = 3});
  registry->remove(&add(gpu.map(4096), 4096), true);
  EXPECT_EQ(nic.regions.size(), 0);
  for (int i = 0; i < 10; ++i) registry->remove(&add(gpu.map(4096), 4096), false);
  EXPECT_EQ(nic.regions.size(), 3);
  md::Registry::drop_all_cached();
  EXPECT_EQ(nic.regions.size(), 0);
}

TEST_F(Registry, SweepsFreedMemoryFromCacheAndHandles) {
  const std::uintptr_t idle = gpu.map(kMiB);
  const std::uintptr_t held = gpu.map(kMiB);
  registry->remove(&add(idle, kMiB), false);
  add(held, kMiB);
  add(gpu.map(kMiB), kMiB);
  gpu.unmap(idle);
  gpu.unmap(held);
  registry->sweep();
  EXPECT_EQ(nic.regions.size(), 1);
}

TEST_F(Registry, ARangeWhoseFirstChunkHasGoneIsNotTakenForHostMemory) {
  allow({Route::staged});
  const std::uintptr_t gone = gpu.map(kMiB, MemoryKind::vmm);
  const std::uintptr_t kept = gpu.map(kMiB, MemoryKind::vmm, gone + kMiB);
  for (const std::uintptr_t chunk : {gone, kept})
    md::AllocationLedger::of_process().note(*gpu.classify(pointer(chunk)), nullptr);
  gpu.unmap(gone);
  md::Registration& joined = add(gone, 3 * kMiB);
  EXPECT_EQ(registry->access(joined, kept, kMiB)->allocation.runtime, &gpu);
  const std::uint64_t token = registry->key(joined, pointer(kept), kMiB)->token();
  EXPECT_TRUE((*registry->admit(token, kept, kMiB, UCT_MD_MEM_ACCESS_REMOTE_PUT))->is_gpu());
}

// The memory stays in both cases, as after a free that fails.
TEST_F(Registry, AFreeEndsItsKeysAndAMereReportDoesNot) {
  allow({Route::staged});
  const std::uintptr_t address = gpu.map(kMiB);
  md::Registration& registration = add(address, kMiB);
  const auto token = [&] { return registry->key(registration, nullptr, SIZE_MAX)->token(); };
  const auto admits = [&](std::uint64_t key) {
    return bool(registry->admit(key, address, 8, UCT_MD_MEM_ACCESS_REMOTE_PUT));
  };
  const std::uint64_t first = token();
  ucx::report_free({address, kMiB, UCS_MEMORY_TYPE_CUDA});
  EXPECT_TRUE(admits(first));
  ucx::announce_gpu_free(address, address + 1);
  EXPECT_FALSE(admits(first));
  EXPECT_TRUE(admits(token()));
}

TEST_F(Registry, AFreeWaitsForTheLeasesOnItsOwnChunkOnly) {
  allow({Route::staged});
  const std::uintptr_t address = gpu.map(kMiB, MemoryKind::vmm);
  gpu.map(kMiB, MemoryKind::vmm, address + kMiB);
  const std::uint64_t token = registry->key(add(address, 2 * kMiB), nullptr, SIZE_MAX)->token();
  const auto binding = *registry->admit(token, address, 2 * kMiB, UCT_MD_MEM_ACCESS_REMOTE_PUT);
  const md::Range first{address, address + kMiB};
  const md::Range second{first.end, first.end + kMiB};
  const auto free = [](md::Range chunk) {
    return std::async(std::launch::async, ucx::announce_gpu_free, chunk.begin, chunk.end);
  };
  ASSERT_TRUE(binding->acquire(first));
  free(second).get();
  EXPECT_FALSE(binding->acquire({first.begin, second.end}));
  const auto freed = free(first);
  EXPECT_EQ(freed.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  binding->release(first);
  freed.wait();
  EXPECT_FALSE(binding->acquire(first));
}

TEST_F(Registry, ServesOtherThreadsWhileTheNicRegisters) {
  const std::uintptr_t first = gpu.map(4096);
  md::Registration& known = add(first, 4096);
  std::future<bool> served;
  nic.while_registering = [&] {
    served = std::async(std::launch::async, [&] { return bool(registry->access(known, first, 8)); });
    EXPECT_EQ(served.wait_for(std::chrono::seconds(10)), std::future_status::ready);
  };
  add(gpu.map(4096), 4096);
  EXPECT_TRUE(served.get());
}

TEST_F(Registry, AChildsCleanUpLeavesItsParentsSweeperRunning) {
  registry.emplace(Settings{}, &nic);
  const std::uintptr_t address = gpu.map(4096);
  md::Registration& registration = add(address, 4096);
  const pid_t child = fork();
  if (child == 0) {
    registry.reset();
    _exit(0);
  }
  ASSERT_EQ(waitpid(child, nullptr, 0), child);
  gpu.unmap(address);
  registry->remove(&registration, false);
  for (int tenths = 0; tenths < 100 && nic.deregistrations == 0; ++tenths) usleep(100'000);
  EXPECT_EQ(nic.deregistrations, 1);
}

TEST_F(Registry, JoinsTheChunksOfABufferInUcpsCache) {
  constexpr std::size_t kChunk = 8192;
  const std::uintptr_t first = gpu.map(kChunk, md::MemoryKind::vmm);
  gpu.map(kChunk, md::MemoryKind::vmm, first + kChunk);
  const auto is_split = [&] { return ucx::is_split_in_cache(first + kChunk - 8, 16); };
  is_split();  // makes the cache
  ucx::abi::MemoryAttributes none{};
  ucx::describe_memory({first, kChunk, UCS_MEMORY_TYPE_CUDA}, none);
  ASSERT_TRUE(is_split());
  ASSERT_TRUE(registry->key(add(first, kChunk), pointer(first + kChunk - 8), 16));
  EXPECT_FALSE(is_split());
}

TEST_F(Registry, MakesRoomInAFullBar) {
  nic.bar_bytes = 3 * kMiB;
  registry->remove(&add(gpu.map(2 * kMiB), 2 * kMiB), false);
  EXPECT_EQ(route_of(gpu.map(2 * kMiB), 2 * kMiB), Route::dmabuf);
  const std::uintptr_t large = gpu.map(8 * kMiB);
  md::Registration& whole = add(large, 8 * kMiB);
  EXPECT_EQ(registry->access(whole, large, 8 * kMiB)->route, Route::staged);
  EXPECT_TRUE(key_reaches(whole, large + kMiB, kMiB));
}

TEST_F(Registry, AdvisesNoPeerMemoryForAFullBar) {
  nic.bar_bytes = kMiB;
  allow({Route::dmabuf, Route::peermem});
  const std::uintptr_t large = gpu.map(8 * kMiB);
  const auto access = registry->access(add(large, 8 * kMiB), large, 8 * kMiB);
  ASSERT_FALSE(access);
  const std::string& causes = access.error().message;
  EXPECT_TRUE(causes.ends_with("[bar-full]") || causes.ends_with("[memlock-low]")) << causes;
}

TEST_F(Registry, AdmitsOnlyLiveKeysWithinTheirBoundsAndRights) {
  allow({Route::staged});
  const std::uintptr_t block = gpu.map(kMiB);
  const std::uintptr_t address = block + 100;
  md::Registration& registration = add(address, 1000, UCT_MD_MEM_ACCESS_REMOTE_GET);
  const std::uint64_t token = registry->key(registration, nullptr, SIZE_MAX)->token();
  const auto reads = [&](std::uint64_t key, std::uintptr_t at, std::size_t length) {
    return bool(registry->admit(key, at, length, UCT_MD_MEM_ACCESS_REMOTE_GET));
  };
  EXPECT_TRUE(reads(token, address, 1000));
  EXPECT_FALSE(reads(token, address - 1, 1));
  EXPECT_FALSE(reads(token, address + 1, 1000));
  EXPECT_FALSE(reads(token, address + 8, SIZE_MAX - 4));
  EXPECT_FALSE(reads(token ^ 1U, address, 1));
  EXPECT_FALSE(registry->admit(token, address, 1, UCT_MD_MEM_ACCESS_REMOTE_PUT));

  gpu.map(kMiB, MemoryKind::device, block);
  EXPECT_FALSE(reads(token, address, 1));
  const std::uint64_t renewed = registry->key(registration, nullptr, SIZE_MAX)->token();
  EXPECT_TRUE(reads(renewed, address, 1));
  registry->remove(&registration, false);
  EXPECT_FALSE(reads(renewed, address, 1));
}

TEST_F(Registry, RefusesImpossibleRanges) {
  EXPECT_FALSE(registry->add(nullptr, 8, UCT_MD_MEM_ACCESS_ALL));
  EXPECT_FALSE(registry->add(&nic, 0, UCT_MD_MEM_ACCESS_ALL));
  EXPECT_FALSE(registry->add(&nic, SIZE_MAX, UCT_MD_MEM_ACCESS_ALL));
}

}  // namespace
}  // namespace skua::test
