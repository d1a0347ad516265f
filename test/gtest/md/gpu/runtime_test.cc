// The contract of md::Runtime. It holds for the simulated drivers and for real ones alike.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <set>
#include <thread>

#include "gpu/cuda_application.h"
#include "gtest/md/gpu/gpu_fixture.h"
#include "gtest/support/sizes.h"
#include "md/cuda/queue.h"
#include "md/cuda/stall_watch.h"
#include "md/gpu/blocking_copier.h"
#include "sim/control.h"

namespace skua::test {
namespace {

using bench::Buffer;
using bench::Memory;
using md::Direction;

constexpr std::size_t kSpan = 3 * kMiB;  // VMM's first two chunks meet within it
constexpr std::size_t kSeam = 2 * kMiB;

struct Piece {
  std::size_t offset;
  std::size_t length;
};

// Every way of copying, at every alignment. One byte parts neighbours, and the last piece crosses the seam.
std::vector<Piece> odd_pieces(std::mt19937& random) {
  constexpr std::size_t lengths[] = {1, 2, 3, 4, 5, 8, 12, 63, 64, 68, 255, 4096, 16383, 32767, 32768, 40001};
  std::vector<Piece> pieces(random() % md::CopyQueue::kMaxBatch);
  if (random() % 2 == 0) pieces.resize(pieces.size() % 4);
  std::size_t end = 0;
  for (Piece& piece : pieces) {
    const std::size_t alignment = std::size_t{1} << random() % 4;
    piece = {(end / alignment + 1) * alignment, lengths[random() % std::size(lengths)]};
    end = piece.offset + piece.length;
  }
  const std::size_t length = lengths[random() % std::size(lengths)];
  pieces.push_back({kSeam - length / 2, length});
  return pieces;
}

class Contract : public GpuTest {
 protected:
  md::Allocation allocation_of(const Buffer& buffer) { return runtime->classify(buffer.data()).value(); }

  // Moves seeded batches through `queue`, and compares the whole destination, gaps included.
  void check_batches(md::CopyQueue& queue, Direction direction, Buffer& gpu, int rounds) {
    Buffer host(Memory::host, kSpan);
    const auto pin = runtime->pin(allocation_of(gpu), host.data(), kSpan);
    ASSERT_TRUE(succeeded(pin));
    Buffer& from = direction == Direction::to_device ? host : gpu;
    Buffer& to = direction == Direction::to_device ? gpu : host;
    from.write_pattern(7);
    const std::vector<std::byte> source = from.download();
    for (int round = 1; round <= rounds; ++round) {
      std::mt19937 random(round);
      to.fill(kGuard);
      std::vector<std::byte> expected(kSpan, kGuard);
      std::vector<md::Copy> batch;
      for (const auto [offset, length] : odd_pieces(random)) {
        batch.push_back(
            {host.data() + offset, (*pin)->gpu_address + offset, number(gpu.data()) + offset, length});
        std::memcpy(&expected[offset], &source[offset], length);
      }
      ASSERT_TRUE(succeeded(queue.submit(batch)));
      ASSERT_TRUE(succeeded(md::wait_for(queue, round)));
      ASSERT_EQ(std::memcmp(to.download().data(), expected.data(), kSpan), 0) << "seed " << round;
    }
  }

  void check_round_trip(Buffer& gpu, std::size_t offset, std::size_t length) {
    const md::Allocation allocation = runtime->classify(gpu.data() + offset).value();
    std::vector<std::byte> host(length + 1, kGuard);
    bench::write_pattern({host.data(), length}, length);
    gpu.fill(kGuard, offset - 1, length + 2);
    const std::uintptr_t device = number(gpu.data()) + offset;
    ASSERT_TRUE(succeeded(runtime->copy(allocation, Direction::to_device, host.data(), device, length)));
    EXPECT_TRUE(intact(gpu.check_pattern(length, offset, length)));
    EXPECT_TRUE(intact(gpu.check_fill(kGuard, offset - 1, 1)));
    EXPECT_TRUE(intact(gpu.check_fill(kGuard, offset + length, 1)));
    gpu.write_pattern(length + 1, offset, length);
    ASSERT_TRUE(succeeded(runtime->copy(allocation, Direction::to_host, host.data(), device, length)));
    EXPECT_TRUE(intact(bench::check_pattern({host.data(), length}, length + 1)));
    EXPECT_EQ(host.back(), kGuard);
  }
};

TEST_P(Contract, DescribesEachGpu) {
  EXPECT_EQ(std::ssize(runtime->devices()), bench::device_count(GetParam().plain));
  EXPECT_FALSE(runtime->driver_version().empty());
  for (const md::Device& device : runtime->devices()) {
    EXPECT_FALSE(device.name.empty());
    EXPECT_EQ(device.pci_address.size(), sizeof "0000:03:00.0" - 1) << device.pci_address;
    EXPECT_EQ(device.pci_address.find_first_not_of("0123456789abcdef:."), std::string::npos)
        << device.pci_address;
  }
}

TEST_P(Contract, HostMemoryIsNoAllocation) {
  const Buffer plain(Memory::host, 4096);
  const Buffer pinned(GetParam().pinned, 4096);
  for (const std::byte* address : {plain.data(), pinned.data(), static_cast<std::byte*>(nullptr)}) {
    EXPECT_FALSE(runtime->classify(address));
    EXPECT_EQ(runtime->allocation_id(address), 0U);
  }
}

TEST_P(Contract, ClassifiesEachKindOnEachGpu) {
  constexpr md::MemoryKind kinds[] = {md::MemoryKind::device, md::MemoryKind::vmm, md::MemoryKind::pool,
                                      md::MemoryKind::managed};
  for (int device = 0; device < std::ssize(runtime->devices()); ++device) {
    for (std::size_t i = 0; i < GetParam().kinds.size(); ++i) {
      SCOPED_TRACE(bench::name_of(GetParam().kinds[i]));
      const Buffer buffer(GetParam().kinds[i], kSpan, device);
      const auto allocation = runtime->classify(buffer.data() + 12345);
      ASSERT_TRUE(allocation);
      EXPECT_EQ(allocation->runtime, runtime);
      EXPECT_EQ(allocation->kind, kinds[i]);
      EXPECT_EQ(allocation->device, device);
      EXPECT_EQ(allocation->base, number(buffer.data()));
      EXPECT_EQ(allocation->length, kinds[i] == md::MemoryKind::vmm ? kSeam : kSpan);
      EXPECT_EQ(allocation->id, runtime->allocation_id(buffer.data()));
      EXPECT_EQ(allocation->rdma_capable, i < 2 && runtime->devices()[device].supports_rdma != false);
      EXPECT_TRUE(succeeded(runtime->prepare_for_rdma(*allocation)));
    }
  }
}

TEST_P(Contract, AnAddressComesBackAndItsIdDoesNot) {
  for (const Memory kind : GetParam().kinds) {
    SCOPED_TRACE(bench::name_of(kind));
    std::set<std::uint64_t> ids;
    std::set<std::byte*> addresses;
    for (int round = 0; round < 8; ++round) {
      const Buffer buffer(kind, kSpan);
      addresses.insert(buffer.data());
      ids.insert(runtime->allocation_id(buffer.data()));
    }
    EXPECT_EQ(ids.size(), 8U);
    EXPECT_FALSE(ids.contains(0));
    EXPECT_LT(addresses.size(), 8U);
    EXPECT_EQ(runtime->allocation_id(*addresses.begin()), 0U);
  }
}

TEST_P(Contract, AllocatesOnTheGpuThatIsAskedFor) {
  const int count = static_cast<int>(runtime->devices().size());
  for (int device = 0; device < count; ++device) {
    const auto address = runtime->allocate(device, md::MemoryKind::device, 1000);
    ASSERT_TRUE(succeeded(address));
    EXPECT_EQ(runtime->classify(*address).value().device, device);
    EXPECT_TRUE(succeeded(runtime->free(*address)));
    EXPECT_FALSE(runtime->classify(*address));
  }
  EXPECT_FALSE(runtime->allocate(count, md::MemoryKind::device, 1000));
  const auto managed = runtime->allocate(0, md::MemoryKind::managed, 1000);
  ASSERT_EQ(bool(managed), runtime->has_managed_memory());
  if (managed) {
    EXPECT_EQ(runtime->classify(*managed).value().kind, md::MemoryKind::managed);
    EXPECT_TRUE(succeeded(runtime->free(*managed)));
  }
}

TEST_P(Contract, ExportsAnUnalignedRangeOrRefusesItsKind) {
  if (runtime->devices()[0].exports_dmabuf != true) GTEST_SKIP() << "this GPU exports no dma-bufs";
  for (const Memory kind : GetParam().kinds) {
    SCOPED_TRACE(bench::name_of(kind));
    const Buffer buffer(kind, kSpan);
    const md::Allocation allocation = allocation_of(buffer);
    const std::uintptr_t start = number(buffer.data()) + kSeam - 5000;
    auto exported = runtime->export_dmabuf(allocation, start, 10000);
    ASSERT_EQ(bool(exported), allocation.rdma_capable) << succeeded(exported).message();
    if (!exported) continue;
    const int fd = (*exported)->fd;
    const std::size_t page = sysconf(_SC_PAGESIZE);
    EXPECT_EQ((*exported)->offset % page, start % page);
    struct statfs system {};
    ASSERT_EQ(fstatfs(fd, &system), 0);
    if (sim::control() == nullptr) {  // the simulators have real ones only where there is /dev/udmabuf
      EXPECT_EQ(system.f_type, DMA_BUF_MAGIC);
      EXPECT_GE(lseek(fd, 0, SEEK_END), static_cast<off_t>((*exported)->offset + 10000));
    }
    exported->reset();
    EXPECT_EQ(fcntl(fd, F_GETFD), -1);
  }
}

TEST_P(Contract, QueuesMoveExactlyTheBytesOfEachCopy) {
  for (const Memory kind : GetParam().kinds) {
    for (const Direction direction : {Direction::to_device, Direction::to_host}) {
      SCOPED_TRACE(bench::name_of(kind));
      Buffer gpu(kind, kSpan);
      const auto queue = runtime->create_queue(allocation_of(gpu), direction);
      ASSERT_TRUE(succeeded(queue));
      check_batches(**queue, direction, gpu, direction == Direction::to_device ? 40 : 8);
    }
  }
}

TEST_P(Contract, AFullQueueKeepsEachBatchApart) {
  constexpr std::size_t kLengths[] = {13'001, 70'000, 1001};  // so that batches of each kind share each slot
  constexpr std::size_t kBatches = 6 * md::CopyQueue::kMaxInFlight;
  Buffer gpu(GetParam().plain, kBatches / 3 * (kLengths[0] + kLengths[1] + kLengths[2]));
  Buffer host(Memory::host, gpu.size());
  host.write_pattern(3);
  const auto pin = runtime->pin(allocation_of(gpu), host.data(), host.size());
  auto queue = runtime->create_queue(allocation_of(gpu), Direction::to_device);
  ASSERT_TRUE(succeeded(pin) && succeeded(queue));
  for (std::size_t batch = 0, at = 0; batch < kBatches; at += kLengths[batch++ % 3]) {
    const md::Copy copy{host.data() + at, (*pin)->gpu_address + at, number(gpu.data()) + at,
                        kLengths[batch % 3]};
    if (batch != 0 && batch % md::CopyQueue::kMaxInFlight == 0) {
      EXPECT_FALSE((*queue)->submit({&copy, 1}));
      ASSERT_TRUE(succeeded(md::wait_for(**queue, batch)));
    }
    ASSERT_TRUE(succeeded((*queue)->submit({&copy, 1})));
  }
  queue->reset();  // waits for the rest
  EXPECT_TRUE(intact(gpu.check_pattern(3)));
}

// Every value occurs at every position, so whatever marks a byte as missing is data too.
TEST_P(Contract, AShortCopyToTheHostIsWholeWhenItIsReported) {
  std::vector<std::byte> source(512);
  for (std::size_t at = 0; at < source.size(); ++at) source[at] = static_cast<std::byte>(at);
  Buffer gpu(GetParam().plain, source.size());
  gpu.upload(0, source);
  const Buffer host(Memory::host, source.size());
  const auto pin = runtime->pin(allocation_of(gpu), host.data(), host.size());
  const auto queue = runtime->create_queue(allocation_of(gpu), Direction::to_host);
  ASSERT_TRUE(succeeded(pin) && succeeded(queue));
  std::uint64_t batches = 0;
  for (const std::size_t length : {1, 8, 200}) {
    for (std::size_t at = 0; at < 256; ++at) {
      const md::Copy copy{host.data(), (*pin)->gpu_address, number(gpu.data()) + at, length};
      ASSERT_TRUE(succeeded((*queue)->submit({&copy, 1})));
      ASSERT_TRUE(succeeded(md::wait_for(**queue, ++batches)));
      ASSERT_EQ(std::memcmp(host.data(), &source[at], length), 0) << length << " bytes from " << at;
    }
  }
}

TEST_P(Contract, BlockingCopiesHaveLandedWhenTheyReturn) {
  for (const Memory kind : GetParam().kinds) {
    Buffer gpu(kind, kSpan);
    for (const std::size_t length : {1, 2, 3, 4, 8, 4097, 32768, 131073, 1500001}) {
      SCOPED_TRACE(fmt::format("{}, {} bytes", bench::name_of(kind), length));
      check_round_trip(gpu, kSeam - length / 2, length);
    }
  }
}

TEST_P(Contract, CopiesWithinAGpu) {
  Buffer from(GetParam().plain, kMiB);
  Buffer to(GetParam().plain, kMiB);
  from.write_pattern(5);
  to.fill(kGuard);
  const auto queue = runtime->create_device_queue(allocation_of(to), allocation_of(from));
  ASSERT_TRUE(succeeded(queue));
  const md::Copy copies[] = {{nullptr, number(from.data()), number(to.data()) + 8, 8},
                             {nullptr, number(from.data()) + 8, number(to.data()) + 16, 99999}};
  ASSERT_TRUE(succeeded((*queue)->submit(copies)));
  ASSERT_TRUE(succeeded(md::wait_for(**queue, 1)));
  EXPECT_TRUE(intact(to.check_pattern(5, 8, 100007)));
  EXPECT_TRUE(intact(to.check_fill(kGuard, 100015, 100)));
}

TEST_P(Contract, APinLastsUntilItsLastUserGoes) {
  Buffer gpu(GetParam().plain, kMiB);
  for (const Memory kind : {Memory::host, GetParam().pinned}) {
    Buffer host(kind, kMiB);
    host.write_pattern(9);
    gpu.fill(kGuard);
    auto first = runtime->pin(allocation_of(gpu), host.data(), kMiB);
    const auto second = runtime->pin(allocation_of(gpu), host.data(), kMiB);
    const auto queue = runtime->create_queue(allocation_of(gpu), Direction::to_device);
    ASSERT_TRUE(succeeded(first) && succeeded(second) && succeeded(queue));
    first->reset();
    const md::Copy copy{host.data(), (*second)->gpu_address, number(gpu.data()), kMiB};
    ASSERT_TRUE(succeeded((*queue)->submit({&copy, 1})));
    ASSERT_TRUE(succeeded(md::wait_for(**queue, 1)));
    EXPECT_TRUE(intact(gpu.check_pattern(9)));
  }
}

TEST_P(Contract, ThreadsCopyAndFreeAtOnce) {
  std::array<std::jthread, 4> threads;
  for (int index = 0; index < 4; ++index) {
    threads[index] = std::jthread([this, index] {
      for (int round = 0; round < 10; ++round) {
        Buffer gpu(GetParam().plain, 9000, index % static_cast<int>(runtime->devices().size()));
        check_round_trip(gpu, 1, 100 * round + index + 1);
      }
    });
  }
}

TEST_P(Contract, AForkedChildLeavesItsParentsResourcesAlone) {
  Buffer gpu(GetParam().plain, kSpan);
  Buffer host(Memory::host, 4096);
  auto pin = runtime->pin(allocation_of(gpu), host.data(), host.size());
  auto queue = runtime->create_queue(allocation_of(gpu), Direction::to_device);
  ASSERT_TRUE(succeeded(pin) && succeeded(queue));
  check_round_trip(gpu, 1, 100);
  const pid_t child = fork();
  if (child == 0) {
    queue->reset();
    pin->reset();
    _exit(runtime->free(gpu.data()) && !runtime->classify(host.data()) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  check_batches(**queue, Direction::to_device, gpu, 2);
  check_round_trip(gpu, 1, 101);
}

SKUA_FOR_EACH_VENDOR(Contract);

using CudaContract = Contract;

TEST_P(CudaContract, LeavesTheCallersContextAsItWas) {
  const CudaApplication cuda;
  const Buffer other(Memory::cuda, 1, static_cast<int>(runtime->devices().size()) - 1);
  const CUcontext others = cuda.current();
  for (const Memory kind : GetParam().kinds) {
    const Buffer gpu(kind, kSpan);
    for (const CUcontext context : {CUcontext{}, others}) {
      cuda.require(cuda.cuCtxSetCurrent(context));
      const md::Allocation allocation = allocation_of(gpu);
      std::uint64_t word = 0;
      EXPECT_TRUE(succeeded(runtime->prepare_for_rdma(allocation)));
      EXPECT_TRUE(succeeded(runtime->copy(allocation, Direction::to_device, &word, allocation.base, 8)));
      EXPECT_TRUE(succeeded(runtime->create_queue(allocation, Direction::to_host)));
      EXPECT_EQ(bool(runtime->export_dmabuf(allocation, allocation.base, 8)),
                allocation.rdma_capable && runtime->devices()[0].exports_dmabuf == true);
      EXPECT_EQ(cuda.current(), context);
    }
  }
}

TEST_P(CudaContract, EachStrategyMovesTheSameBytes) {
  const CudaApplication cuda;
  for (const Memory kind : GetParam().kinds) {
    SCOPED_TRACE(bench::name_of(kind));
    Buffer gpu(kind, kSpan);
    const auto check = [&](Direction direction, md::cuda::Strategy strategy) {
      if (kind == Memory::cuda_managed) strategy.max_word_bytes = 0;
      const auto context = md::cuda::Context::identify(cuda, cuda.current());
      const auto queue = md::cuda::create_queue(std::make_shared<md::cuda::Resources>(cuda, *context, false),
                                                direction, strategy);
      ASSERT_TRUE(succeeded(queue));
      check_batches(**queue, direction, gpu, 8);
    };
    check(Direction::to_device, {.max_row_copies = md::CopyQueue::kMaxBatch, .always_rows = true});
    check(Direction::to_device, {.batch_call = false, .flag = false});
    check(Direction::to_host, {.batch_call = false, .flag = false});
  }
}

TEST_P(CudaContract, WordsTakeADetourAfterTheyHaveStalled) {
  sim::Control* sim = sim::control();
  if (sim == nullptr) GTEST_SKIP() << "only a simulated driver stalls on demand";
  Buffer gpu(Memory::cuda, 8);
  Buffer host(Memory::host, 8);
  const auto pin = runtime->pin(allocation_of(gpu), host.data(), 8);
  const auto queue = runtime->create_queue(allocation_of(gpu), Direction::to_device);
  ASSERT_TRUE(succeeded(pin) && succeeded(queue));
  const md::Copy word{host.data(), (*pin)->gpu_address, number(gpu.data()), 8};
  const std::uint64_t rows_before = sim->calls("cuMemcpy2DAsync");
  for (std::uint64_t round = 1; round <= 2; ++round) {
    host.write_pattern(round);
    sim->hold_copies(true);
    ASSERT_TRUE(succeeded((*queue)->submit({&word, 1})));
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    EXPECT_EQ(*(*queue)->finished(), round - 1);
    sim->hold_copies(false);
    ASSERT_TRUE(succeeded(md::wait_for(**queue, round)));
    EXPECT_TRUE(intact(gpu.check_pattern(round)));
    EXPECT_EQ(sim->calls("cuMemcpy2DAsync") - rows_before, round - 1);
  }
}

TEST_P(CudaContract, ABurstHasStreamWritesUnlessTheirFencesAreSlow) {
  sim::Control* sim = sim::control();
  if (sim == nullptr) GTEST_SKIP() << "only a simulated driver stalls on demand";
  Buffer gpu(Memory::cuda, 16);
  Buffer host(Memory::host, 16);
  const auto pin = runtime->pin(allocation_of(gpu), host.data(), 16);
  const auto queue = runtime->create_queue(allocation_of(gpu), Direction::to_device);
  ASSERT_TRUE(succeeded(pin) && succeeded(queue));
  const md::Copy words[] = {{host.data(), (*pin)->gpu_address, number(gpu.data()), 8},
                            {host.data() + 8, (*pin)->gpu_address + 8, number(gpu.data()) + 8, 8}};
  std::uint64_t batches = 0;
  const auto has_stream_writes = [&] {
    host.write_pattern(++batches);
    const std::uint64_t before = sim->calls("cuStreamBatchMemOp");
    sim->hold_copies(true);
    EXPECT_TRUE(succeeded((*queue)->submit(words)));
    // Slow, but no stall, if this thread keeps its processor.
    const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(30);
    while (std::chrono::steady_clock::now() < end) continue;
    EXPECT_EQ(*(*queue)->finished(), batches - 1);
    sim->hold_copies(false);
    EXPECT_TRUE(succeeded(md::wait_for(**queue, batches)));
    EXPECT_TRUE(intact(gpu.check_pattern(batches)));
    return sim->calls("cuStreamBatchMemOp") != before;
  };
  EXPECT_TRUE(has_stream_writes());
  while (batches < 9 && has_stream_writes()) continue;
  EXPECT_LT(batches, 9);
}

// Exits with 0 if copies work in one context after another, and queues may outlive theirs.
[[noreturn]] void exit_after_ending_contexts(md::Runtime& runtime) {
  const CudaApplication cuda;
  for (int round = 0; round < 6; ++round) {
    const bool primary = round % 3 != 0;
    CUcontext context = nullptr;
    cuda.require(primary ? cuda.cuDevicePrimaryCtxRetain(&context, 0) : cuda.create_context(&context));
    cuda.require(cuda.cuCtxSetCurrent(context));
    CUdeviceptr address = 0;
    cuda.require(cuda.cuMemAlloc(&address, sizeof round));
    const md::Allocation allocation = runtime.classify(reinterpret_cast<void*>(address)).value();
    int back = -1;
    const auto queue = runtime.create_queue(allocation, Direction::to_device);
    const auto pin = runtime.pin(allocation, &back, sizeof back);
    if (!queue || !pin || !runtime.copy(allocation, Direction::to_device, &round, address, sizeof round) ||
        !runtime.copy(allocation, Direction::to_host, &back, address, sizeof back) || back != round) {
      std::_Exit(round + 1);
    }
    cuda.require(primary ? cuda.cuDevicePrimaryCtxReset(0) : cuda.cuCtxDestroy(context));
  }
  std::_Exit(0);
}

TEST_P(CudaContract, SurvivesTheEndOfAContext) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // in a new process
  EXPECT_EXIT(exit_after_ending_contexts(*runtime), testing::ExitedWithCode(0), "");
}

TEST(StallWatch, DetoursGrowWithEachStallAndShrinkAfterALongCalm) {
  using namespace std::chrono_literals;
  md::cuda::StallWatch watch;
  const auto detours_after = [&](std::chrono::microseconds time) {
    watch.copy_took(time);
    int count = 0;
    while (watch.wants_detour()) ++count;
    return count;
  };
  EXPECT_EQ(detours_after(10us), 0);
  for (const int expected : {16, 128, 1024, 8192, 8192}) EXPECT_EQ(detours_after(150us), expected);
  for (int copy = 0; copy < 8192; ++copy) ASSERT_EQ(detours_after(10us), 0);
  EXPECT_EQ(detours_after(150us), 16);
}

SKUA_FOR_CUDA(CudaContract);

}  // namespace
}  // namespace skua::test
