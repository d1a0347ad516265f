// Fails each call of the simulated drivers in turn.
#include <fcntl.h>

#include "gtest/md/gpu/gpu_fixture.h"
#include "md/gpu/blocking_copier.h"
#include "sim/control.h"

namespace skua::test {
namespace {

using bench::Buffer;
using md::Direction;

constexpr std::size_t kLength = 200'001;

// All that a transport asks of a runtime. Copies `from` to `gpu`, half by queue, and back into `to`.
Result<> use(md::Runtime& runtime, const Buffer& from, const Buffer& gpu, const Buffer& to) {
  const auto allocation = runtime.classify(gpu.data());
  if (!allocation) return fail(UCS_ERR_INVALID_ADDR, "not classified");
  SKUA_TRY(runtime.prepare_for_rdma(*allocation));
  if (allocation->rdma_capable) SKUA_TRY(runtime.export_dmabuf(*allocation, allocation->base, kLength));
  const auto own = runtime.allocate(-1, md::MemoryKind::device, 100);
  SKUA_TRY(own);
  SKUA_TRY(runtime.free(*own));

  const auto pin = runtime.pin(*allocation, from.data(), kLength);
  SKUA_TRY(pin);
  const auto queue = runtime.create_queue(*allocation, Direction::to_device);
  SKUA_TRY(queue);
  std::vector<md::Copy> batch;
  std::size_t at = 0;
  for (const std::size_t length : {8, 16001, 1, 40000}) {
    batch.push_back({from.data() + at, (*pin)->gpu_address + at, allocation->base + at, length});
    at += length;
  }
  SKUA_TRY((*queue)->submit(batch));
  SKUA_TRY(md::wait_for(**queue, 1));
  SKUA_TRY(
      runtime.copy(*allocation, Direction::to_device, from.data() + at, allocation->base + at, kLength - at));
  return runtime.copy(*allocation, Direction::to_host, to.data(), allocation->base, kLength);
}

int open_descriptors() {
  int count = 0;
  for (int fd = 0; fd < 256; ++fd) count += fcntl(fd, F_GETFD) != -1 ? 1 : 0;
  return count;
}

class Fault : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (runtime != nullptr && sim == nullptr) GTEST_SKIP() << "only a simulated driver fails on demand";
  }
  void TearDown() override {
    if (sim != nullptr) sim->fail("");
  }

  // Opens, uses and closes a runtime while `rules` hold. Gives how many calls failed.
  std::uint64_t run(bench::Memory kind, const std::string& rules, Result<>& outcome) {
    std::unique_ptr<md::Runtime> fresh;  // outlives the memory whose release it watches
    Buffer from(bench::Memory::host, kLength);
    Buffer to(bench::Memory::host, kLength);
    Buffer gpu(kind, kLength);
    from.write_pattern(1);
    gpu.fill(std::byte{0});
    to.fill(std::byte{0});
    sim->fail(rules.c_str());
    auto opened = GetParam().vendor->open();
    if (opened) fresh = std::move(*opened);
    outcome = fresh ? use(*fresh, from, gpu, to) : opened.error();
    const std::uint64_t failures = sim->failures();
    sim->fail("");
    if (outcome) {
      EXPECT_TRUE(intact(to.check_pattern(1)));
    } else {
      EXPECT_NE(outcome.error().status, UCS_OK);
      EXPECT_FALSE(outcome.error().message.empty());
    }
    return failures;
  }

  void sweep(const char* pattern, int at_least) {
    for (const bench::Memory kind : GetParam().kinds) {
      Result<> outcome;
      run(kind, "", outcome);
      ASSERT_TRUE(succeeded(outcome));
      const std::string live = sim->describe_live();
      const int descriptors = open_descriptors();
      int nth = 1;
      for (; run(kind, fmt::format("{}:{}", pattern, nth), outcome) != 0; ++nth) {
        SCOPED_TRACE(fmt::format("{}, call {}: {}", bench::name_of(kind), nth, succeeded(outcome).message()));
        ASSERT_EQ(sim->describe_live(), live);
        ASSERT_EQ(open_descriptors(), descriptors);
      }
      EXPECT_GT(nth, at_least);
    }
  }

  sim::Control* sim = sim::control();
};

TEST_P(Fault, EachCallEndsInAnErrorOrTheRightBytesAndLeaksNothing) { sweep("*", 20); }

TEST_P(Fault, EachCopyThatFailsLateIsNoticed) { sweep("async", 4); }

TEST_P(Fault, BlockingCopiesDoWithoutPinnedMemory) {
  const auto fresh = GetParam().vendor->open();
  Buffer gpu(GetParam().plain, kLength);
  Buffer host(bench::Memory::host, kLength);
  host.write_pattern(2);
  const md::Allocation allocation = (*fresh)->classify(gpu.data()).value();
  sim->fail("cuMemHostRegister,cuMemHostAlloc,hsa_amd_memory_lock");
  EXPECT_TRUE(
      succeeded((*fresh)->copy(allocation, Direction::to_device, host.data(), allocation.base, kLength)));
  EXPECT_GT(sim->failures(), 0U);
  EXPECT_TRUE(intact(gpu.check_pattern(2)));
}

TEST_P(Fault, NoGpuIsAnOrdinaryOutcome) {
  sim->fail("cuInit=100,hsa_init=4104");  // CUDA_ERROR_NO_DEVICE, HSA_STATUS_ERROR_OUT_OF_RESOURCES
  const auto opened = GetParam().vendor->open();
  ASSERT_FALSE(opened);
  EXPECT_EQ(opened.error().status, UCS_ERR_NO_DEVICE);
  EXPECT_EQ(opened.error().message, is_cuda() ? "no NVIDIA GPU" : "no AMD GPU");
}

SKUA_FOR_EACH_VENDOR(Fault);

}  // namespace
}  // namespace skua::test
