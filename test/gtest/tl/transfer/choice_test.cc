// How a path is chosen, and the measurements that it rests on.
#include <gtest/gtest.h>

#include "gtest/support/sizes.h"
#include "md/gpu/queueing_delay.h"
#include "tl/transfer/load_meter.h"
#include "tl/transfer/staging_timer.h"

namespace skua::test {
namespace {

using namespace std::chrono_literals;
using transfer::Path;

class PathChoice : public testing::Test {
 protected:
  PathChoice() {
    for (const Path path : {Path::ipc, Path::relay, Path::staged}) all.set(path);
    unshareable = all;
    unshareable.set(Path::ipc, false);
  }

  transfer::Paths all;
  transfer::Paths unshareable;
  Settings settings;
};

TEST_F(PathChoice, ALoneShortTransferIsStagedRatherThanRelayed) {
  EXPECT_EQ(choose_path(settings, unshareable, {64 * kKiB, 1}), Path::staged);
  EXPECT_EQ(choose_path(settings, unshareable, {kMiB, 1}), Path::relay);
}

TEST_F(PathChoice, ARelayWaitsForEachBatch) {
  EXPECT_EQ(choose_path(settings, unshareable, {64 * kMiB, 1, 1ms}), Path::staged);
  EXPECT_EQ(choose_path(settings, unshareable, {64 * kMiB, 1, 150us}), Path::relay);
}

TEST_F(PathChoice, ARelayedBurstWaitsMoreOftenThanOneTransfer) {
  EXPECT_EQ(choose_path(settings, unshareable, {16 * kMiB, 1, 200us}), Path::relay);
  EXPECT_EQ(choose_path(settings, unshareable, {16 * kMiB, 4, 200us}), Path::staged);
  EXPECT_EQ(choose_path(settings, unshareable, {256 * kMiB, 16, 400us}), Path::staged);
  EXPECT_EQ(choose_path(settings, unshareable, {256 * kMiB, 16, 400us, true}), Path::relay);
}

TEST_F(PathChoice, ARelayWaitsAtThePeerToo) {
  transfer::Load load{16 * kMiB, 1};
  EXPECT_EQ(choose_path(settings, unshareable, load), Path::relay);
  load.peer_delay = 2ms;
  EXPECT_EQ(choose_path(settings, unshareable, load), Path::staged);
  EXPECT_EQ(choose_path(settings, all, load), Path::ipc);
}

TEST_F(PathChoice, StagingMustBeQuickerThanIpcAtTheCostThatItHad) {
  EXPECT_EQ(choose_path(settings, all, {16 * kMiB, 1, 1ms}), Path::staged);
  EXPECT_EQ(choose_path(settings, all, {16 * kMiB, 1, 1ms, false, 0.04}), Path::staged);
  EXPECT_EQ(choose_path(settings, all, {16 * kMiB, 1, 1ms, false, 0.06}), Path::ipc);
  EXPECT_EQ(choose_path(settings, all, {16 * kMiB, 1, 3ms, false, 0.15}), Path::ipc);
}

TEST_F(PathChoice, AStallDoesNotEndTheStagingOfShortTransfers) {
  EXPECT_EQ(choose_path(settings, all, {4 * kKiB, 1, 1ms, false, 250}), Path::staged);
}

TEST_F(PathChoice, TimeSlicesCountBeforeAnyWaitIsMeasuredButStageNoLongTransfer) {
  EXPECT_EQ(choose_path(settings, unshareable, {384 * kKiB, 6, 0us, true}), Path::staged);
  EXPECT_EQ(choose_path(settings, all, {384 * kKiB, 6, 0us, true}), Path::ipc);
  EXPECT_EQ(choose_path(settings, all, {64 * kMiB, 1, 3ms, true}), Path::ipc);
  EXPECT_EQ(choose_path(settings, all, {16 * kMiB, 1, 3ms, true, 0.06}), Path::ipc);
}

TEST(StagingCost, IsMeasuredOnlyWhereItCanDecide) {
  EXPECT_FALSE(transfer::depends_on_staging_cost({16 * kMiB, 1, 0us}));
  EXPECT_FALSE(transfer::depends_on_staging_cost({4 * kKiB, 1, 1ms}));
  EXPECT_TRUE(transfer::depends_on_staging_cost({16 * kMiB, 1, 1ms}));
  EXPECT_TRUE(transfer::depends_on_staging_cost({16 * kMiB, 1, 0us, true}));
}

TEST_F(PathChoice, StagesOnlyWhatIsDoneBeforeTheGpuWouldStart) {
  EXPECT_EQ(choose_path(settings, all, {8, 1, 0us}), Path::ipc);
  EXPECT_EQ(choose_path(settings, unshareable, {16, 2, 0us}), Path::relay);
  EXPECT_EQ(choose_path(settings, all, {64 * kKiB, 1, 150us}), Path::staged);
  EXPECT_EQ(choose_path(settings, all, {16384 * kKiB, 1, 150us}), Path::ipc);
  EXPECT_EQ(choose_path(settings, all, {1024 * kKiB, 1024, 150us}), Path::ipc);
  EXPECT_EQ(choose_path(settings, all, {8192 * kKiB, 1, 1ms}), Path::staged);
  settings.routes = {Route::relay, Route::ipc};
  EXPECT_EQ(choose_path(settings, all, {8, 1, 1ms}), Path::relay);
  settings.routes = {Route::dmabuf, Route::ipc};
  EXPECT_EQ(choose_path(settings, unshareable, {}), std::nullopt);
}

TEST(QueueingDelay, FollowsASteadyDelayButNotAnOutlierAndGrowsStale) {
  const auto later = md::QueueingDelay::Clock::now() + 1h;
  md::QueueingDelay delay;
  delay.record(5ms, later);
  EXPECT_EQ(delay.expected(), 0us);
  for (int i = 0; i < 8; ++i) delay.record(150us, later);
  EXPECT_EQ(delay.expected(), 150us);
  delay.add_detour(1ms);
  EXPECT_EQ(delay.expected(), 150us);
  delay.add_detour(10ms);
  EXPECT_EQ(delay.expected(), 0us);
  delay.record(2us, later);
  EXPECT_EQ(delay.expected(), 0us);
  for (int i = 0; i < 16; ++i) delay.record(i % 2 == 0 ? 200us : 0us, later);
  EXPECT_EQ(delay.expected(), 100us);
  delay.record(150us, later - 2h);
  EXPECT_EQ(delay.expected(), 0us);
}

TEST(QueueingDelay, HeedsOneLongWaitUntilAvoidingItHasCostAsMuch) {
  const auto later = md::QueueingDelay::Clock::now() + 1h;
  md::QueueingDelay delay(md::QueueingDelay::kHasDetour);
  delay.record(-20ms, later);  // done long before it was due
  delay.record(150us, later);
  EXPECT_EQ(delay.expected(), 0us);
  delay.record(1ms, later);
  delay.add_detour(1ms);
  EXPECT_EQ(delay.expected(), 1ms);
  delay.add_detour(200us);
  EXPECT_EQ(delay.expected(), 0us);
  delay.record(1ms, later);
  delay.add_detour(2ms);
  EXPECT_EQ(delay.expected(), 1ms);
  delay.record(2us, later);
  EXPECT_EQ(delay.expected(), 0us);
}

TEST(QueueingDelay, WantsAProbeAtOnceAfterOneLongWaitAndLaterFromTimeToTime) {
  const auto now = md::QueueingDelay::Clock::now();
  md::QueueingDelay delay(md::QueueingDelay::kHasDetour);
  EXPECT_FALSE(delay.wants_probe(now));
  delay.record(1ms, now);
  EXPECT_TRUE(delay.wants_probe(now));
  delay.record(100us, now);
  EXPECT_EQ(delay.measured(), 1ms);
  for (int i = 0; i < 8; ++i) delay.record(1ms, now);
  EXPECT_FALSE(delay.wants_probe(now));
  EXPECT_TRUE(delay.wants_probe(now + 1s));
  delay.add_detour(1s);
  EXPECT_TRUE(delay.wants_probe(now));
  EXPECT_EQ(delay.measured(), 1ms);
  delay.record(5us, now);
  EXPECT_EQ(delay.measured(), 0us);
}

TEST(QueueingDelay, WantsFewerProbesWhereProcessesTakeTurns) {
  const auto now = md::QueueingDelay::Clock::now();
  md::QueueingDelay delay(md::QueueingDelay::kHasDetour);
  for (int i = 0; i < 8; ++i) delay.record(1ms, now);
  delay.add_detour(10ms);
  EXPECT_TRUE(delay.wants_probe(now));
  EXPECT_FALSE(delay.wants_probe(now + 100ms, true));
  EXPECT_TRUE(delay.wants_probe(now + 1s, true));
  delay.add_detour(40ms);
  EXPECT_TRUE(delay.wants_probe(now, true));
}

TEST(QueueingDelay, AnAdoptedWaitOutlastsAQuickBatchButNotAQuickProbe) {
  const auto now = md::QueueingDelay::Clock::now();
  md::QueueingDelay delay(md::QueueingDelay::kHasDetour);
  for (int i = 0; i < 100; ++i) delay.record(0us, now);
  delay.adopt(100us, now);
  EXPECT_EQ(delay.measured(), 0us);
  delay.adopt(800us, now);
  delay.record(0us, now);
  EXPECT_EQ(delay.measured(), 700us);
  ASSERT_TRUE(delay.wants_probe(now + 20ms));
  delay.record(0us, now + 20ms);
  EXPECT_EQ(delay.measured(), 0us);
}

TEST(QueueingDelay, NoticesAWaitAfterALongCalm) {
  const auto now = md::QueueingDelay::Clock::now();
  md::QueueingDelay delay(md::QueueingDelay::kHasDetour);
  for (int i = 0; i < 8; ++i) delay.record(1ms, now);
  for (int i = 0; i < 100; ++i) delay.record(2us, now);
  EXPECT_EQ(delay.measured(), 0us);
  delay.record(500us, now);
  EXPECT_EQ(delay.measured(), 500us);
}

TEST(LoadMeter, TakesATransferForPartOfABurstLikeTheLast) {
  transfer::LoadMeter meter;
  for (int i = 0; i < 6; ++i) meter.admit(100);
  for (int i = 0; i < 5; ++i) meter.complete(100);
  EXPECT_EQ(meter.load_for(100).bytes, 600);
  meter.complete(100);
  EXPECT_TRUE(meter.is_idle());
  meter.admit(100);
  EXPECT_EQ(meter.load_for(100).transfers, 6);
  EXPECT_EQ(meter.load_for(8).transfers, 1);
  meter.complete(100);
  meter.admit(100);
  EXPECT_EQ(meter.load_for(100).transfers, 1);
}

class StagingTimer : public testing::Test {
 protected:
  // Gives the cost after a burst whose copies all end together.
  double stage(std::size_t length, std::size_t copies, std::chrono::nanoseconds time) {
    const transfer::Load load{length * copies, copies};
    auto& record = timer.record_for(length, load);
    for (std::size_t i = 0; i < copies; ++i) timer.start_copy(now);
    now += time;
    for (std::size_t i = 0; i < copies; ++i) timer.end_copy(record, length, now);
    now += 100ms;  // the peer is late
    return record.cost(load, now);
  }

  transfer::StagingTimer timer;
  transfer::StagingTimer::Clock::time_point now = transfer::StagingTimer::Clock::now();
};

TEST_F(StagingTimer, BelievesTheSecondSlowBurstForAWhile) {
  EXPECT_EQ(stage(1'000'000, 4, 1ms), 0);
  EXPECT_EQ(stage(1'000'000, 4, 2ms), 0.25);
  EXPECT_EQ(stage(1'000'000, 4, 2ms), 0.5);
  const transfer::Load load{4'000'000, 4};
  EXPECT_EQ(timer.record_for(1'000'000, load).cost(load, now + 199ms), 0.5);
  EXPECT_EQ(timer.record_for(1'000'000, load).cost(load, now + 200ms), 0);
}

TEST_F(StagingTimer, BelievesAFirstBurstThatIsTooLongToRepeat) {
  EXPECT_EQ(stage(40'000'000, 1, 10ms), 0.25);
}

TEST_F(StagingTimer, KeepsLengthsAndDepthsApart) {
  ASSERT_EQ(stage(1'000'000, 4, 16ms), 4);
  EXPECT_EQ(stage(1'000'000, 1, 1ms), 0);
  EXPECT_EQ(stage(1'000'000, 64, 1ms), 0);
  EXPECT_EQ(stage(10'000, 4, 1ms), 0);
}

}  // namespace
}  // namespace skua::test
