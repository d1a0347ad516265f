// The copy kernel, and skua beside what a CUDA application does. On the simulated driver and on real ones
// alike.
#include <cstring>
#include <random>
#include <thread>

#include "base/background.h"
#include "gpu/cuda_application.h"
#include "gtest/md/gpu/gpu_fixture.h"
#include "gtest/support/sizes.h"
#include "md/gpu/blocking_copier.h"
#include "md/gpu/bounce_buffer.h"

namespace skua::test {
namespace {

using namespace std::chrono_literals;
using bench::Buffer;
using bench::Memory;
using md::Direction;

constexpr unsigned kKernelSeconds = 5;

class Queue {
 public:
  explicit Queue(Result<std::unique_ptr<md::CopyQueue>> made) {
    if (!made) throw std::runtime_error(made.error().message);
    queue_ = std::move(*made);
  }

  md::CopyQueue* operator->() const { return queue_.get(); }
  void start(std::span<const md::Copy> batch) {
    ASSERT_TRUE(succeeded(queue_->submit(batch)));
    ++batches_;
  }
  void wait() { EXPECT_TRUE(succeeded(md::wait_for(*queue_, batches_))); }
  void run(std::span<const md::Copy> batch) {
    start(batch);
    wait();
  }

 private:
  std::unique_ptr<md::CopyQueue> queue_;
  std::uint64_t batches_ = 0;
};

// Each test has a runtime of its own, which has loaded nothing and has no queues yet.
class Cuda : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (runtime == nullptr) return;
    cuda.emplace();
    gpu.emplace(Memory::cuda, 8 * kMiB);
    reopen();
  }
  void TearDown() override {
    if (sim == nullptr) return;
    sim->fail("");
    sim->settings().slice_us = 0;
    sim->settings().gpu_bytes = 0;
  }

  void reopen() {
    fresh_ = std::move(*md::cuda::kVendor.open());
    runtime = fresh_.get();
    user = runtime->classify(gpu->data()).value();
  }

  Queue queue_with_kernel() {
    Queue queue(runtime->create_device_queue(user, user));
    background::drain();
    return queue;
  }

  // Bytes go to the GPU and come back by blocking copies.
  testing::AssertionResult round_trip(const void* device, std::size_t length) const {
    const md::Allocation allocation = runtime->classify(device).value();
    std::vector<std::byte> there(length);
    std::vector<std::byte> back(length);
    bench::write_pattern(there, length);
    Result<> copied = runtime->copy(allocation, Direction::to_device, there.data(), number(device), length);
    if (copied) copied = runtime->copy(allocation, Direction::to_host, back.data(), number(device), length);
    return copied ? intact(bench::check_pattern(back, length)) : succeeded(copied);
  }

  void round_trips() const {
    for (const std::size_t length : {8, 255, 1, 16384, 1 << 20})
      EXPECT_TRUE(round_trip(gpu->data(), length)) << length << " bytes";
  }

  std::uint64_t calls(const char* pattern) const { return sim != nullptr ? sim->calls(pattern) : 0; }

  sim::Control* sim = sim::control();
  std::optional<CudaApplication> cuda;
  std::optional<Buffer> gpu;
  md::Allocation user;

 private:
  std::unique_ptr<md::Runtime> fresh_;
};

// Where no hook sees a free, it may come between a key's check and the copy.
TEST_P(Cuda, ACopyOfFreedMemoryFails) {
  // What the runtime allocates at first might take the freed address.
  round_trips();
  background::drain();
  const std::uintptr_t freed = number(Buffer(Memory::cuda, 4 * kMiB).data());
  std::vector<std::byte> host(kMiB);
  for (const std::size_t length : {8, 255, 16384, 1 << 20}) {
    for (const Direction direction : {Direction::to_host, Direction::to_device})
      EXPECT_FALSE(runtime->copy(user, direction, host.data(), freed, length)) << length;
  }
  EXPECT_EQ(runtime->allocation_id(reinterpret_cast<const void*>(freed)), 0);
  round_trips();
}

// Copies of any length, from and to any alignment, with gaps between them. `expected` gets their bytes.
std::vector<md::Copy> scatter(std::mt19937& random, std::size_t count, std::size_t longest,
                              std::span<const std::byte> source, std::span<std::byte> expected) {
  std::vector<md::Copy> batch;
  for (std::size_t to = random() % 32; batch.size() < count; to += random() % 18) {
    const std::size_t length = 1 + random() % (random() % 2 == 0 ? 70 : random() % 32 == 0 ? longest : 5000);
    std::size_t from = random() % (source.size() - length - 16);
    if (random() % 2 == 0) from = from / 16 * 16 + to % 16;
    if (to + length > expected.size()) break;
    std::memcpy(&expected[to], &source[from], length);
    batch.push_back({nullptr, from, to, length});
    to += length;
  }
  return batch;
}

TEST_P(Cuda, OneLaunchMovesExactlyTheBytesOfABatch) {
  Queue queue = queue_with_kernel();
  ASSERT_GE(queue->max_batch(), 1024U);
  gpu->write_pattern(1);
  const std::vector<std::byte> source = gpu->download();
  for (const Memory kind : GetParam().kinds) {
    Buffer to(kind, 6 * kMiB);
    for (const std::size_t count : {1, 2, 8, 9, 100, 128, 129, 1024}) {
      std::mt19937 random(count + int(kind));
      std::vector<std::byte> expected(to.size(), kGuard);
      to.upload(0, expected);
      std::vector<md::Copy> batch = scatter(random, count, count < 1024 ? kMiB : 90'000, source, expected);
      for (md::Copy& copy : batch)
        copy = {nullptr, user.base + copy.host_on_gpu, number(to.data()) + copy.device, copy.length};
      const std::uint64_t launches = calls("cuLaunchKernel");
      queue.run(batch);
      EXPECT_TRUE(sim == nullptr || calls("cuLaunchKernel") == launches + 1);
      ASSERT_TRUE(to.download() == expected) << bench::name_of(kind) << ", " << count << " copies";
    }
  }
  cuda->require(cuda->cuCtxSynchronize());
}

TEST_P(Cuda, TheKernelTakesEachAlignmentAtEachLength) {
  if (sim != nullptr) GTEST_SKIP() << "the simulated driver does not run the kernel's text";
  Queue queue = queue_with_kernel();
  gpu->write_pattern(2);
  const std::vector<std::byte> source = gpu->download();
  std::vector<std::size_t> lengths = {4095, 4096, 4097, 16383, 16384, 16417, 65536, 100'003};
  for (std::size_t length = 1; length <= 100; ++length) lengths.push_back(length);
  for (const std::size_t length : lengths) {
    const std::size_t stride = length / 16 * 16 + 48;
    std::vector<std::byte> expected(256 * stride, kGuard);
    Buffer to(Memory::cuda, expected.size());
    to.upload(0, expected);
    std::vector<md::Copy> batch;
    for (std::size_t pair = 0; pair < 256; ++pair) {
      const std::size_t at = pair * stride + pair % 16;
      const std::size_t from =
          pair % 2 == 0 ? pair / 16 : source.size() - length - pair / 16;  // at both ends
      std::memcpy(&expected[at], &source[from], length);
      batch.push_back({nullptr, user.base + from, number(to.data()) + at, length});
    }
    const std::size_t step = length % 2 == 0 ? 256 : 8;
    for (std::size_t at = 0; at < batch.size(); at += step) queue.start(std::span(batch).subspan(at, step));
    queue.wait();
    ASSERT_TRUE(to.download() == expected) << length << " bytes";
  }
}

TEST_P(Cuda, CopiesGoOnWithoutTheKernel) {
  const auto copies_work = [&](std::size_t most) {
    reopen();
    gpu->write_pattern(most, 0, 5000);
    Queue queue = queue_with_kernel();
    EXPECT_EQ(queue->max_batch(), most);
    std::vector<md::Copy> batch;
    for (std::size_t at = 0; at < most; ++at)
      batch.push_back({nullptr, user.base + 3 * at, user.base + kMiB + 3 * at, 3});
    queue.run(batch);
    EXPECT_TRUE(intact(gpu->check_pattern(most, kMiB, 3 * most)));
  };
  setenv("UCX_SKUA_COPY_KERNEL", "n", 1);
  copies_work(md::CopyQueue::kMaxBatch);
  unsetenv("UCX_SKUA_COPY_KERNEL");
  if (sim == nullptr) return;
  sim->fail("cuLaunchKernel");
  copies_work(1024);
  sim->fail("cuLinkAddData=218");
  copies_work(md::CopyQueue::kMaxBatch);
}

// 64 small copies each way, between a pinned buffer and the GPU.
class Staging {
 public:
  explicit Staging(const md::Allocation& user)
      : user_(user),
        host_(std::move(*md::BounceBuffer::create(user, 2 * kBytes))),
        in_(user.runtime->create_queue(user, Direction::to_device)),
        out_(user.runtime->create_queue(user, Direction::to_host)) {}

  testing::AssertionResult round_trip(std::uint64_t seed) {
    bench::write_pattern({host_.copy(0, 0, 0).host, kBytes}, seed);
    move(in_, 0);
    move(out_, kBytes);
    return intact(bench::check_pattern({host_.copy(kBytes, 0, 0).host, kBytes}, seed));
  }

 private:
  static constexpr std::size_t kLength = 1001;
  static constexpr std::size_t kBytes = kLength * 64 * 3;

  void move(Queue& queue, std::size_t offset) const {
    std::vector<md::Copy> batch;
    for (std::size_t at = 0; at < kBytes; at += kLength) {
      batch.push_back(host_.copy(offset + at, user_.base + 1 + at, kLength));
      if (batch.size() == 64) queue.start(std::exchange(batch, {}));
    }
    queue.wait();
  }

  md::Allocation user_;
  md::BounceBuffer host_;
  Queue in_;
  Queue out_;
};

TEST_P(Cuda, StagingGivesSmallCopiesToTheKernelAndTakesThemBackFromABusyGpu) {
  Staging staging(user);
  const std::uint64_t before = calls("cuLaunchKernel");
  ASSERT_TRUE(staging.round_trip(1));
  background::drain();
  for (std::uint64_t seed = 2; seed < (sim != nullptr ? 4 : 3000); ++seed)
    ASSERT_TRUE(staging.round_trip(seed));
  EXPECT_TRUE(sim == nullptr || calls("cuLaunchKernel") > before);

  Staging second(user);
  {
    const BusyKernel kernel(*cuda, kKernelSeconds);
    if (sim != nullptr) sim->settings().slice_us = 60'000'000;
    const std::uint64_t launches = calls("cuLaunchKernel");
    for (std::uint64_t seed = 10; seed < 30; ++seed) ASSERT_TRUE(second.round_trip(seed));
    EXPECT_TRUE(kernel.running());
    EXPECT_LE(calls("cuLaunchKernel") - launches, 6U);
    std::uint64_t zero = 0;
    ASSERT_TRUE(succeeded(runtime->copy(user, Direction::to_device, &zero, user.base + 8, 8)));
  }
  cuda->require(cuda->cuCtxSynchronize());
  EXPECT_TRUE(intact(gpu->check_fill(std::byte{0}, 8, 8))) << "a cancelled launch has copied after all";
}

TEST_P(Cuda, NothingWaitsForAKernelThatFillsTheGpu) {
  const Buffer vmm(Memory::cuda_vmm, kMiB);
  const BusyKernel kernel(*cuda, kKernelSeconds);
  EXPECT_TRUE(succeeded(runtime->prepare_for_rdma(user)));
  EXPECT_TRUE(succeeded(runtime->prepare_for_rdma(runtime->classify(vmm.data()).value())));
  round_trips();
  for (const Direction direction : {Direction::to_device, Direction::to_host})
    EXPECT_TRUE(succeeded(runtime->create_queue(user, direction)));  // and it goes again
  EXPECT_TRUE(kernel.running());
}

TEST_P(Cuda, LoadingAndUnpinningInTheBackgroundHoldUpNoCopy) {
  CUstream stream = nullptr;
  cuda->require(cuda->cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
  for (const bool loading : {true, false}) {
    auto pinned = std::make_unique<md::BounceBuffer>(std::move(*md::BounceBuffer::create(user, kMiB)));
    std::optional<Queue> queue;
    {
      const BusyKernel kernel(*cuda, kKernelSeconds, false, stream);
      if (!loading) background::dispose(std::move(pinned));
      queue.emplace(runtime->create_device_queue(user, user));
      std::this_thread::sleep_for(sim != nullptr ? 50ms : 400ms);  // until the background waits
      const md::Copy copy{nullptr, user.base, user.base + kMiB, 1000};
      queue->run({&copy, 1});
      round_trips();
      EXPECT_TRUE(kernel.running()) << loading;
    }
    background::drain();
    EXPECT_GE((*queue)->max_batch(), 1024U);
  }
  cuda->cuStreamDestroy(stream);
}

TEST_P(Cuda, AnotherThreadsCaptureSurvives) {
  CUstream stream = nullptr;
  cuda->require(cuda->cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
  cuda->require(cuda->cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  std::thread([&] {  // with no current context
    round_trips();
    const md::Copy copy{nullptr, user.base, user.base + kMiB, 1000};
    queue_with_kernel().run({&copy, 1});
    EXPECT_TRUE(Staging(user).round_trip(1));
    EXPECT_TRUE(succeeded(runtime->allocate_shareable(user, kMiB)));
    const auto own = runtime->allocate(0, md::MemoryKind::device, 100);
    EXPECT_TRUE(own && runtime->free(*own));
    background::drain();
    EXPECT_EQ(cuda->current(), nullptr);
  })
      .join();
  CUgraph graph = nullptr;
  EXPECT_EQ(cuda->cuStreamEndCapture(stream, &graph), CUDA_SUCCESS);
  cuda->cuStreamDestroy(stream);
}

TEST_P(Cuda, VmmMemoryOnTheHostIsNotTheCpusToTouch) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle = 0;
  CUdeviceptr address = 0;
  cuda->require(cuda->cuMemCreate(&handle, 2 * kMiB, &properties, 0));
  cuda->require(cuda->cuMemAddressReserve(&address, 2 * kMiB, 0, 0, 0));
  cuda->require(cuda->cuMemMap(address, 2 * kMiB, 0, handle, 0));
  cuda->require(cuda->cuMemSetAccess(address, 2 * kMiB, &access, 1));
  const auto allocation = runtime->classify(reinterpret_cast<void*>(address + 5));
  ASSERT_TRUE(allocation);
  EXPECT_EQ(allocation->length, 2 * kMiB);
  EXPECT_FALSE(allocation->rdma_capable);
  for (const std::size_t length : {8, 1001, 300'000})
    EXPECT_TRUE(round_trip(reinterpret_cast<void*>(address), length));
  cuda->cuMemUnmap(address, 2 * kMiB);
  cuda->cuMemAddressFree(address, 2 * kMiB);
  cuda->cuMemRelease(handle);
}

TEST_P(Cuda, CopiesBetweenGpusThatHaveNoAccessToEachOther) {
  if (runtime->devices().size() < 2) GTEST_SKIP() << "this needs two GPUs";
  for (const Memory kind : GetParam().kinds) {
    Buffer from(kind, kMiB + 3, 1);
    from.write_pattern(int(kind));
    const md::Copy copy{nullptr, number(from.data()), user.base, from.size()};
    Queue(runtime->create_device_queue(user, runtime->classify(from.data()).value())).run({&copy, 1});
    EXPECT_TRUE(intact(gpu->check_pattern(int(kind), 0, from.size()))) << bench::name_of(kind);
  }
}

TEST_P(Cuda, ManagedMemoryGetsSynchronousCopiesToo) {
  const Buffer managed(Memory::cuda_managed, 100);
  ASSERT_TRUE(succeeded(runtime->prepare_for_rdma(runtime->classify(managed.data()).value())));
  unsigned set = 0;
  cuda->require(cuda->cuPointerGetAttribute(&set, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, number(managed.data())));
  EXPECT_NE(set, 0U);
}

SKUA_FOR_CUDA(Cuda);

// These start in a new process, which has no context.
class CudaProcess : public GpuTest {
 protected:
  void check(const std::function<void(const CudaApplication& cuda, md::Runtime& runtime)>& body) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_EXIT((body(CudaApplication(), *runtime), std::_Exit(0)), testing::ExitedWithCode(0), "");
  }
};

void require(bool holds, const char* what) {
  if (holds) return;
  std::fputs(what, stderr);
  std::_Exit(1);
}

md::Allocation allocate_in_primary(const CudaApplication& cuda, md::Runtime& runtime) {
  CUcontext context = nullptr;
  CUdeviceptr address = 0;
  cuda.require(cuda.cuDevicePrimaryCtxRetain(&context, 0));
  cuda.require(cuda.cuCtxSetCurrent(context));
  cuda.require(cuda.cuMemAlloc(&address, kMiB));
  return runtime.classify(reinterpret_cast<void*>(address)).value();
}

bool copies_a_word(const md::Allocation& allocation) {
  std::uint64_t word = 42;
  std::uint64_t back = 0;
  return allocation.runtime->copy(allocation, Direction::to_device, &word, allocation.base, 8) &&
         allocation.runtime->copy(allocation, Direction::to_host, &back, allocation.base, 8) && back == word;
}

TEST_P(CudaProcess, ClassifyingMakesNoContext) {
  check([](const CudaApplication& cuda, md::Runtime& runtime) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle = 0;
    CUdeviceptr address = 0;
    cuda.require(cuda.cuMemCreate(&handle, 2 * kMiB, &properties, 0));
    cuda.require(cuda.cuMemAddressReserve(&address, 4 * kMiB, 0, 0, 0));
    cuda.require(cuda.cuMemMap(address, 2 * kMiB, 0, handle, 0));
    cuda.require(cuda.cuMemSetAccess(address, 2 * kMiB, &access, 1));
    const md::Allocation allocation = runtime.classify(reinterpret_cast<void*>(address)).value();
    require(allocation.length == 2 * kMiB && runtime.prepare_for_rdma(allocation), "no chunk");
    unsigned flags = 0;
    int active = 0;
    cuda.require(cuda.cuDevicePrimaryCtxGetState(0, &flags, &active));
    require(active == 0, "there is a context");
    require(copies_a_word(allocation), "no copy");
  });
}

TEST_P(CudaProcess, APinIsMadeAgainAfterAReset) {
  check([](const CudaApplication& cuda, md::Runtime& runtime) {
    const Buffer host(Memory::host, kMiB);
    const auto first = runtime.pin(allocate_in_primary(cuda, runtime), host.data(), kMiB);
    cuda.require(cuda.cuDevicePrimaryCtxReset(0));
    const auto second = runtime.pin(allocate_in_primary(cuda, runtime), host.data(), kMiB);
    unsigned type = 0;
    cuda.cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, number(host.data()));
    require(first && second && type == CU_MEMORYTYPE_HOST, "the memory is pageable");
  });
}

// The runtime has opened before the context existed, and so has prepared nothing in it.
TEST_P(CudaProcess, TheFirstLoadWaitsAsideForTheDefaultStream) {
  check([](const CudaApplication& cuda, md::Runtime& runtime) {
    const md::Allocation user = allocate_in_primary(cuda, runtime);
    const BusyKernel kernel(cuda, kKernelSeconds, false);
    const Queue queue(runtime.create_device_queue(user, user));
    std::this_thread::sleep_for(cuda.runs_kernels() ? 400ms : 50ms);  // until the background waits
    require(copies_a_word(user) && kernel.running(), "the copies waited");
  });
}

TEST_P(CudaProcess, TheFirstLoadLeavesACaptureAlone) {
  for (const unsigned flags : {CU_STREAM_NON_BLOCKING, CU_STREAM_DEFAULT}) {
    check([flags](const CudaApplication& cuda, md::Runtime& runtime) {
      const md::Allocation user = allocate_in_primary(cuda, runtime);
      CUstream stream = nullptr;
      CUgraph graph = nullptr;
      cuda.require(cuda.cuStreamCreateWithPriority(&stream, flags, 0));
      cuda.require(cuda.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
      const Queue queue(runtime.create_device_queue(user, user));
      background::drain();
      require(queue->max_batch() > md::CopyQueue::kMaxBatch && copies_a_word(user), "no kernel, or no copy");
      require(cuda.cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS, "the capture broke");
    });
  }
}

TEST_P(CudaProcess, TheFirstCopiesWorkOnAFullGpu) {
  check([](const CudaApplication& cuda, md::Runtime& runtime) {
    const md::Allocation user = allocate_in_primary(cuda, runtime);
    if (sim::control() != nullptr) sim::control()->settings().gpu_bytes = 64 * kMiB;
    CUdeviceptr filler = 0;
    for (std::size_t length = std::size_t{1} << 36; length >= kMiB; length /= 2) {
      while (cuda.cuMemAlloc(&filler, length) == CUDA_SUCCESS) {
      }
    }
    for (CUstream stream = nullptr; cuda.cuStreamCreateWithPriority(&stream, 0, 0) == CUDA_SUCCESS;) {
    }
    require(copies_a_word(user), "no blocking copy");
    require(Staging(user).round_trip(1), "no queued copy");
    require(!runtime.allocate_shareable(user, 64 * kMiB), "the GPU is not full");
  });
}

SKUA_FOR_CUDA(CudaProcess);

}  // namespace
}  // namespace skua::test
