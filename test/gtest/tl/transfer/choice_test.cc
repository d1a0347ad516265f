// How a path is chosen, and the measurements that it rests on.
#include <gtest/gtest.h>

#include "gtest/support/sizes.h"
#include "md/gpu/queueing_delay.h"
#include "tl/transfer/load_meter.h"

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

TEST_F(PathChoice, StagingMustBeFarQuickerThanIpcAtTheRateThatItReaches) {
  EXPECT_EQ(choose_path(settings, all, {16 * kMiB, 1, 1ms}), Path::ipc);
  EXPECT_EQ(choose_path(settings, all, {16 * kMiB, 1, 3ms}), Path::staged);
  EXPECT_EQ(choose_path(settings, all, {16 * kMiB, 1, 3ms, false, 7}), Path::ipc);
}

TEST_F(PathChoice, TimeSlicesCountBeforeAnyWaitIsMeasuredButStageNoLongTransfer) {
  EXPECT_EQ(choose_path(settings, unshareable, {384 * kKiB, 6, 0us, true}), Path::staged);
  EXPECT_EQ(choose_path(settings, all, {384 * kKiB, 6, 0us, true}), Path::ipc);
  EXPECT_EQ(choose_path(settings, all, {16 * kMiB, 1, 3ms, true}), Path::ipc);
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

TEST(LoadMeter, BelievesTheSecondSlowDetourForAWhile) {
  transfer::LoadMeter meter;
  auto now = transfer::LoadMeter::Clock::now();
  const auto stage = [&](std::size_t length) {
    meter.start_detour(now);
    now += 1ms + transfer::staging_overhead(1);
    meter.end_detour(length, now);
    return meter.staging_rate(now);
  };
  EXPECT_EQ(stage(5'000'000), transfer::kUsualStagingRate);
  EXPECT_EQ(stage(8), transfer::kUsualStagingRate);
  EXPECT_EQ(stage(4'000'000), 5);
  EXPECT_EQ(meter.staging_rate(now + 1min), transfer::kUsualStagingRate);
}

}  // namespace
}  // namespace skua::test
