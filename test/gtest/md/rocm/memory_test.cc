// skua_rocm's Runtime on AMD's real runtime, as the plugin itself loads it.
#include <sched.h>
#include <sys/mman.h>

#include <filesystem>
#include <thread>

#include "gtest/md/rocm/application.h"
#include "gtest/md/rocm/hsa.h"
#include "gtest/support/log_capture.h"
#include "gtest/support/sizes.h"
#include "md/gpu/blocking_copier.h"
#include "md/route/decision.h"
#include "md/route/plan.h"
#include "sim/control.h"

namespace skua::test {
namespace {

std::string setting(const char* name, const char* usual) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : usual;
}

std::size_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

class Rocm : public testing::Test, protected LogCapture {
 protected:
  void SetUp() override {
    for (const md::Vendor* vendor : md::vendors()) {
      if (std::string_view(vendor->name) != "rocm") continue;
      ASSERT_TRUE(md::runtime_of(*vendor)) << md::runtime_of(*vendor).error().message;
      runtime = *md::runtime_of(*vendor);
    }
    ASSERT_NE(runtime, nullptr);
  }
  void TearDown() override { sim::control()->fail(""); }

  md::Allocation allocation_at(const void* address) const { return runtime->classify(address).value(); }

  void copy(const md::Allocation& user, std::span<const md::Copy> batch) const {
    const auto queue = runtime->create_device_queue(user, user);
    ASSERT_TRUE(queue && (*queue)->submit(batch) && md::wait_for(**queue, 1));
  }

  // Reads `source`'s first allocation through an import, as a peer on `gpu` would.
  void expect_shared(Buffer& source, int gpu) const {
    const md::Allocation shared = allocation_at(source.data());
    const std::size_t length = std::min(shared.length, source.size());
    source.write_pattern(5, 0, length);
    Buffer destination(Memory::rocm, length, gpu);
    const md::Allocation user = allocation_at(destination.data());
    ASSERT_TRUE(shared.shareable);
    const auto handle = runtime->export_memory(shared);
    ASSERT_TRUE(handle) << handle.error().message;
    const auto mapping = runtime->import_memory(user, *handle, shared.length);
    ASSERT_TRUE(mapping) << mapping.error().message;
    const auto skew = reinterpret_cast<std::uintptr_t>(source.data()) - shared.base;
    copy(user, std::array{md::Copy{nullptr, (*mapping)->address + skew, user.base, length}});
    EXPECT_FALSE(destination.check_pattern(5));
  }

  Application application;
  md::Runtime* runtime = nullptr;
  const std::string model = setting("SKUA_SIM_AMD_GPU", "small-bar");
};

TEST_F(Rocm, NamesItsRelease) {
  EXPECT_TRUE(runtime->driver_version().starts_with("ROCm " + setting("SKUA_SIM_ROCM", "6.3")))
      << runtime->driver_version();
}

TEST_F(Rocm, TellsEachKindOfMemoryOnEachGpu) {
  using enum Memory;
  for (const int gpu : {0, 1}) {
    for (const Memory memory : {rocm, rocm_fine, rocm_uncached, rocm_vmm, rocm_pool}) {
      SCOPED_TRACE(name_of(memory));
      const Buffer buffer(memory, 40 * kMiB + 1, gpu);
      for (const std::byte* byte : {buffer.data(), buffer.data() + 40 * kMiB}) {
        const md::Allocation found = allocation_at(byte);
        EXPECT_EQ(found.device, gpu);
        EXPECT_TRUE(found.rdma_capable);
        EXPECT_LT(reinterpret_cast<std::uintptr_t>(byte) - found.base, found.length);
      }
    }
  }
  for (const Memory memory : {host, rocm_managed, rocm_pinned, rocm_registered})
    EXPECT_FALSE(runtime->classify(Buffer(memory, 5000).data() + 1)) << name_of(memory);
}

TEST_F(Rocm, FindsTheBoundsOfAChunkFromAnyByte) {
  for (const std::size_t offset : {2 * kMiB, 3 * kMiB + 5, 4 * kMiB - 1}) {
    const Buffer buffer(Memory::rocm_vmm, 6 * kMiB);
    const md::Allocation chunk = allocation_at(buffer.data() + offset);
    EXPECT_EQ(chunk.kind, md::MemoryKind::vmm);
    EXPECT_EQ(chunk.base, reinterpret_cast<std::uintptr_t>(buffer.data() + 2 * kMiB));
    EXPECT_EQ(chunk.length, 2 * kMiB);
    EXPECT_EQ(runtime->allocation_id(buffer.data() + 2 * kMiB + 1), chunk.id);
    EXPECT_NE(runtime->allocation_id(buffer.data() + 4 * kMiB), chunk.id);
  }
}

TEST_F(Rocm, NewMemoryAtAnOldAddressHasANewId) {
  for (const Memory memory : {Memory::rocm, Memory::rocm_vmm}) {
    std::map<const void*, std::uint64_t> ids;
    for (std::size_t round = 0; round < 8; ++round) {
      std::optional<Buffer> buffer(std::in_place, memory, 4 * kMiB);
      const void* address = buffer->data();
      const std::uint64_t id = runtime->allocation_id(address);
      EXPECT_NE(id, 0U);
      EXPECT_NE(std::exchange(ids[address], id), id);
      buffer.reset();
      if (round % 4 == 3) {
        EXPECT_EQ(runtime->allocation_id(address), 0U);
      }
    }
    EXPECT_LT(ids.size(), 8U) << "no address came back";
  }
}

// Without the care that bench/memory takes, HIP 6.3 crashes here on a busy machine.
TEST_F(Rocm, VmmBuffersComeAndGoRightAfterTheirCopies) {
  for (std::uint64_t round = 0; round < 400; ++round) {
    Buffer buffer(Memory::rocm_vmm, 4097);
    buffer.write_pattern(round);
    ASSERT_FALSE(buffer.check_pattern(round));
  }
}

TEST_F(Rocm, AHostPageMayComeBackAsGpuMemory) {
  for (const Memory memory : {Memory::rocm, Memory::rocm_vmm}) {
    const void* address = Buffer(memory, 4 * kMiB).data();
    EXPECT_FALSE(runtime->classify(address));
    const Buffer again(memory, 4 * kMiB);
    ASSERT_EQ(again.data(), address);
    EXPECT_TRUE(runtime->classify(address));
  }
}

TEST_F(Rocm, VmmMemoryThatNoGpuMayUseGetsAWarning) {
  const Buffer buffer(Memory::rocm_vmm, 100);
  const hsa_amd_memory_access_desc_t none{HSA_ACCESS_PERMISSION_NONE, {allocation_at(buffer.data()).context}};
  ASSERT_EQ(HSA(hsa_amd_vmem_set_access)(buffer.data(), 2 * kMiB, &none, 1), HSA_STATUS_SUCCESS);
  EXPECT_EQ(runtime->allocation_id(buffer.data()), 0U);
  EXPECT_EQ(LogCapture::claim("is taken for host memory"), 0U);
  EXPECT_EQ(application.type_of(buffer.data()), UCS_MEMORY_TYPE_HOST);
  EXPECT_EQ(LogCapture::claim("where no GPU has access"), 1U);
}

TEST_F(Rocm, TheGpusAddressOfLockedMemoryIsNotTheHosts) {
  Buffer host(Memory::host, 5000);
  void* on_gpu = nullptr;
  ASSERT_EQ(HSA(hsa_amd_memory_lock)(host.data(), host.size(), nullptr, 0, &on_gpu), HSA_STATUS_SUCCESS);
  EXPECT_FALSE(runtime->classify(host.data()));
  if (on_gpu != host.data()) {
    Buffer source(Memory::host, host.size());
    source.write_pattern(2);
    EXPECT_TRUE(runtime->copy(allocation_at(on_gpu), md::Direction::to_device, source.data(),
                              reinterpret_cast<std::uintptr_t>(on_gpu), host.size()));
    EXPECT_FALSE(host.check_pattern(2));
  }
  HSA(hsa_amd_memory_unlock)(host.data());
}

TEST_F(Rocm, ADmabufHoldsTheRangeAtItsOffset) {
  const Buffer neighbour(Memory::rocm, 5000);
  for (const Memory memory : {Memory::rocm, Memory::rocm_vmm}) {
    Buffer buffer(memory, 9000);
    buffer.write_pattern(3, 4096, 100);
    const auto address = reinterpret_cast<std::uintptr_t>(buffer.data()) + 4096;
    const auto dmabuf = runtime->export_dmabuf(allocation_at(buffer.data()), address, 100);
    ASSERT_TRUE(dmabuf) << dmabuf.error().message;
    Buffer seen(Memory::host, 100);
    ASSERT_EQ(pread((*dmabuf)->fd, seen.data(), 100, static_cast<off_t>((*dmabuf)->offset)), 100);
    EXPECT_FALSE(seen.check_pattern(3));
    EXPECT_FALSE(runtime->export_dmabuf(allocation_at(buffer.data()), address, 2 * kMiB));
  }
}

TEST_F(Rocm, ANicIsNeverGivenAVmmPointer) {
  for (const Memory memory : {Memory::rocm, Memory::rocm_vmm}) {
    const Buffer buffer(memory, 100);
    const md::RoutePlan plan = md::plan_routes(Settings::read(), allocation_at(buffer.data()), {});
    EXPECT_EQ(std::ranges::count(plan.routes, Route::peermem), memory == Memory::rocm ? 1 : 0);
  }
}

TEST_F(Rocm, SharesPlainMemory) {
  const Buffer neighbour(Memory::rocm, 5000);
  for (const std::size_t size : {std::size_t{4099}, 3 * kMiB}) {
    Buffer buffer(Memory::rocm, size);
    expect_shared(buffer, 0);
  }
}

TEST_F(Rocm, SharesEveryOtherKind) {
  for (const Memory memory :
       {Memory::rocm_vmm, Memory::rocm_pool, Memory::rocm_fine, Memory::rocm_uncached}) {
    SCOPED_TRACE(name_of(memory));
    Buffer buffer(memory, 70'001);
    expect_shared(buffer, 0);
  }
}

TEST_F(Rocm, SharesWithAnotherGpuWhereItIsAPeer) {
  const auto reachable = runtime->check_peer_access(1, runtime->devices()[0].id);
  ASSERT_EQ(bool(reachable), model != "small-bar");
  EXPECT_TRUE(runtime->check_peer_access(0, runtime->devices()[0].id));
  Buffer buffer(Memory::rocm, 3 * kMiB);
  if (reachable) return expect_shared(buffer, 1);
  const Buffer other(Memory::rocm, 100, 1);
  const auto handle = runtime->export_memory(allocation_at(buffer.data()));
  EXPECT_FALSE(runtime->import_memory(allocation_at(other.data()), *handle, buffer.size()));
}

TEST_F(Rocm, AnImportLeavesNothingBehind) {
  const Buffer user(Memory::rocm, 100);
  const auto pool = runtime->allocate_shareable(allocation_at(user.data()), 100'000);
  ASSERT_TRUE(pool);
  const md::Allocation shared = allocation_at(reinterpret_cast<void*>((*pool)->address));
  const auto handle = runtime->export_memory(shared);
  const std::size_t before = open_descriptors();
  EXPECT_FALSE(runtime->import_memory(shared, *handle, shared.length + 1));
  const std::uintptr_t address = (*runtime->import_memory(shared, *handle, shared.length))->address;
  EXPECT_EQ(open_descriptors(), before);
  // Where a later allocation covers the import's address, ROCr still describes that allocation.
  const Buffer later(Memory::rocm, 8 * kMiB);
  if (const auto found = runtime->classify(reinterpret_cast<void*>(address))) {
    EXPECT_EQ(found->base, reinterpret_cast<std::uintptr_t>(later.data()));
  }
}

// As workers do, while the background thread drops old imports and the timer checks keys.
TEST_F(Rocm, ThreadsImportReleaseAndCheckChunksAtOnce) {
  const Buffer plain(Memory::rocm, 3 * kMiB);
  const Buffer vmm(Memory::rocm_vmm, 70'001);
  const md::Allocation shared = allocation_at(plain.data());
  const std::uint64_t chunk = allocation_at(vmm.data()).id;
  const auto handle = runtime->export_memory(shared);
  ASSERT_TRUE(handle);
  // On one CPU, a thread that is woken from a lock overtakes the one that is still inside ROCr.
  cpu_set_t one{};
  CPU_SET(sched_getcpu(), &one);
  const auto work = [&] {
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    for (int i = 0; i < 2000; ++i) {
      const auto mapping = runtime->import_memory(shared, *handle, shared.length);
      ASSERT_TRUE(mapping) << mapping.error().message;
      ASSERT_EQ(runtime->allocation_id(vmm.data()), chunk);
    }
  };
  const std::array threads{std::jthread(work), std::jthread(work), std::jthread(work)};
}

TEST_F(Rocm, AFailedCallIsAnErrorThatNamesIt) {
  Buffer buffer(Memory::rocm, 3 * kMiB);
  const md::Allocation shared = allocation_at(buffer.data());
  const auto handle = runtime->export_memory(shared);
  const std::size_t before = open_descriptors();
  for (const auto& [rule, call] :
       {std::pair("kfd_import_dmabuf", "hsa_amd_vmem_import_shareable_handle failed"),
        std::pair("kfd_export_dmabuf", "hsa_amd_vmem_map failed")}) {
    sim::control()->fail(rule);
    const auto mapping = runtime->import_memory(shared, *handle, shared.length);
    ASSERT_FALSE(mapping);
    EXPECT_TRUE(mapping.error().message.starts_with(call)) << mapping.error().message;
  }
  EXPECT_FALSE(runtime->export_memory(shared));
  EXPECT_EQ(open_descriptors(), before);
  sim::control()->fail("kfd_alloc_memory");
  EXPECT_FALSE(runtime->allocate_shareable(shared, 64 * kMiB));
}

TEST_F(Rocm, ABatchMayHoldMoreLargeCopiesThanRunAtOnce) {
  constexpr std::size_t kLength = kMiB + 1;
  constexpr std::size_t kCopies = 20;
  Buffer source(Memory::rocm, kCopies * kLength);
  const Buffer destination(Memory::rocm_vmm, source.size() + 1);
  source.write_pattern(4);
  const md::Allocation from = allocation_at(source.data());
  std::vector<md::Copy> batch;
  for (std::size_t offset = 0; offset < source.size(); offset += kLength)
    batch.push_back(
        {nullptr, from.base + offset, allocation_at(destination.data()).base + 1 + offset, kLength});
  copy(from, batch);
  EXPECT_FALSE(destination.check_pattern(4, 1, source.size()));
}

TEST_F(Rocm, ModelTellsGpusAndPartitionsApart) {
  const auto devices = runtime->devices();
  EXPECT_NE(devices[0].id, devices[1].id);
  EXPECT_EQ(devices[1].pci_address, model == "mi300x-cpx" ? "0000:c1:00.0" : "0000:c2:00.0");
}

TEST_F(Rocm, ModelWithUnifiedMemoryNeedsNoPeerToPeerDma) {
  md::Pairing pairing{.rules = md::rules_of("rocm"), .device = runtime->devices()[0]};
  pairing.kernel.p2pdma.state = host::State::no;
  EXPECT_EQ(pairing.rules.dmabuf_reasons(pairing).empty(), model == "mi300a");
}

TEST_F(Rocm, ModelOnPcieGetsItsHdpFlushed) {
  const Buffer buffer(Memory::rocm, 100, 1);
  const md::Allocation allocation = allocation_at(buffer.data());
  hsa_amd_hdp_flush_t hdp{};
  ASSERT_EQ(HSA(hsa_agent_get_info)({allocation.context},
                                    static_cast<hsa_agent_info_t>(HSA_AMD_AGENT_INFO_HDP_FLUSH), &hdp),
            HSA_STATUS_SUCCESS);
  *hdp.HDP_MEM_FLUSH_CNTL = 0;
  ASSERT_TRUE(runtime->prepare_for_rdma(allocation));
  md::flush_rdma_writes();
  EXPECT_EQ(*hdp.HDP_MEM_FLUSH_CNTL, model.starts_with("mi300") ? 0U : 1U);
}

TEST_F(Rocm, ModelShowsItsVramToTheCpuOnlyThroughALargeBar) {
  const Buffer buffer(Memory::rocm, 100);
  const FileDescriptor file(memfd_create("sink", MFD_CLOEXEC));
  EXPECT_EQ(write(file.get(), buffer.data(), 1), model == "small-bar" ? -1 : 1);
}

}  // namespace
}  // namespace skua::test
