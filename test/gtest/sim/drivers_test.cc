// The traps that the simulated drivers promise to set: other tests prove nothing without them.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <set>
#include <thread>

#include "gtest/sim/fixture.h"

namespace skua::sim {
namespace {

using Drivers = Simulation;

template <class Value>
Value attribute(CUpointer_attribute which, CUdeviceptr address) {
  Value value{};
  OK(cuPointerGetAttribute(&value, which, address));
  return value;
}

// A stream, a page of pinned memory and a page of device memory.
class Streams : public Simulation {
 protected:
  void SetUp() override {
    Simulation::SetUp();
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(cuMemHostAlloc(reinterpret_cast<void**>(&pinned), kPage, 0));
    device = cuda_memory(kPage);
    OK(cuMemcpyHtoD(device, "0123456789", 10));
  }

  void TearDown() override {
    OK(cuStreamDestroy(stream));
    OK(cuMemFreeHost(pinned));
    OK(cuMemFree(device));
    Simulation::TearDown();
  }

  CUstream stream = nullptr;
  char* pinned = nullptr;
  CUdeviceptr device = 0;
};

TEST_F(Drivers, DevicePointersFaultOnTheCpu) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const CUdeviceptr cuda = cuda_memory(8);
  char* rocm = rocm_memory(8);
  EXPECT_DEATH(std::printf("%d", *reinterpret_cast<volatile char*>(cuda)), "");
  EXPECT_DEATH(*static_cast<volatile char*>(rocm) = 1, "");
  OK(cuMemFree(cuda));
  OK(hsa_amd_memory_pool_free(rocm));
}

TEST_F(Drivers, AFreedAddressComesBackWithAnotherIdAndOtherBytes) {
  const CUdeviceptr first = cuda_memory(1000);
  const auto id = attribute<unsigned long long>(CU_POINTER_ATTRIBUTE_BUFFER_ID, first + 999);
  OK(cuMemcpyHtoD(first, "old", 3));
  OK(cuMemFree(first));
  ASSERT_EQ(first, cuda_memory(1000));
  EXPECT_NE(id, attribute<unsigned long long>(CU_POINTER_ATTRIBUTE_BUFFER_ID, first));
  EXPECT_NE("old", text_at(first, 3));
  OK(cuMemFree(first));
  EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemFree(first));
}

TEST_F(Drivers, OnlyVmmCopiesCrossAnAllocationsEnd) {
  const CUdeviceptr first = cuda_memory(kPage);
  const CUdeviceptr second = cuda_memory(kPage);
  const CUdeviceptr vmm = vmm_memory(false);
  ASSERT_EQ(first + kPage, second);
  EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoD(second - 2, "seam", 4));
  OK(cuMemcpyHtoD(vmm + kChunk - 2, "seam", 4));
  EXPECT_EQ("am", text_at(vmm + kChunk, 2));
  OK(cuMemFree(first));
  OK(cuMemFree(second));
  free_vmm(vmm);
}

TEST_F(Drivers, CudaExportsWholePagesOfCapableMemory) {
  const CUdeviceptr small = cuda_memory(100);
  const CUdeviceptr vmm = vmm_memory(false);
  const CUdeviceptr page = small / kPage * kPage;
  int fd = -1;
  EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, export_cuda(fd, small, kPage));
  EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, export_cuda(fd, page, 100));
  EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, export_cuda(fd, page, 2 * kPage));
  EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, export_cuda(fd, vmm, kPage));
  sim.settings().no_dmabuf = 1;
  EXPECT_EQ(CUDA_ERROR_NOT_SUPPORTED, export_cuda(fd, page, kPage));
  sim.settings().no_dmabuf = 2;
  OK(export_cuda(fd, page, kPage));

  const int duplicate = dup(fd);
  close(fd);
  EXPECT_EQ(1, sim.live("dmabuf"));
  close(duplicate);
  OK(cuMemFree(small));
  free_vmm(vmm);
}

TEST_F(Drivers, ContextsBelongToAThreadAndTakeTheirMemoryAlong) {
  CUdeviceptr address = 0;
  std::thread([&] { EXPECT_EQ(CUDA_ERROR_INVALID_CONTEXT, cuMemAlloc(&address, 1)); }).join();
  CUcontext other = nullptr;
  OK(cuCtxCreate(&other, nullptr, 0, 1));
  EXPECT_EQ(1, attribute<int>(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, cuda_memory(1)));
  OK(cuCtxDestroy(other));
  OK(cuCtxGetCurrent(&other));
  EXPECT_EQ(context, other);
}

TEST_F(Drivers, AForkedChildHasNoDriver) {
  const pid_t child = fork();
  if (child == 0) _exit(cuInit(0) == CUDA_ERROR_NOT_INITIALIZED && hsa_init() != HSA_STATUS_SUCCESS ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(0, status);
}

TEST_F(Drivers, EntryPointsFollowTheVersionAskedFor) {
  void* function = nullptr;
  OK(cuGetProcAddress("cuMemAlloc", &function, 12000, 0, nullptr));
  EXPECT_EQ(dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"), function);
  OK(cuGetProcAddress("cuMemcpyBatchAsync", &function, 12080, 0, nullptr));
  EXPECT_EQ(dlsym(RTLD_DEFAULT, "cuMemcpyBatchAsync"), function);
  OK(cuGetProcAddress("cuMemcpyBatchAsync", &function, 12000, 0, nullptr));
  EXPECT_EQ(nullptr, function);
}

TEST_F(Drivers, RulesChooseWhichCallsFail) {
  int count = 0;
  const auto outcomes = [&](const char* rules) {
    sim.fail(rules);
    std::string text;
    for (int i = 0; i < 2; ++i) {
      text += std::to_string(cuDeviceGetCount(&count)) + " ";
      text += std::to_string(cuDeviceGet(&count, 0)) + " ";
    }
    return text;
  };
  EXPECT_EQ("0 2 0 2 ", outcomes("cuDeviceGet"));
  EXPECT_EQ("0 0 2 0 ", outcomes("*:3"));
  EXPECT_EQ("0 999 999 999 ", outcomes("hsa_*,cu*:2+=999"));
  EXPECT_EQ(3U, sim.failures());

  const std::uint64_t frees = sim.calls("cuMemFree");
  sim.fail("cuMemFree");
  EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, cuMemFree(cuda_memory(1)));
  EXPECT_EQ(frees + 1, sim.calls("cuMemFree"));
}

TEST_F(Streams, HeldCopiesLandOnlyWhenWaitedFor) {
  sim.hold_copies(true);
  OK(cuMemcpyDtoHAsync(pinned, device, 10, stream));
  OK(cuStreamSynchronize(nullptr));
  EXPECT_EQ(CUDA_ERROR_NOT_READY, cuStreamQuery(stream));
  EXPECT_STREQ("", pinned);
  OK(cuStreamSynchronize(stream));
  EXPECT_STREQ("0123456789", pinned);
}

TEST_F(Streams, AFlagFollowsTheCopyWithoutAnyFurtherCall) {
  auto* flag = reinterpret_cast<std::uint32_t*>(pinned + 64);
  OK(cuMemcpyDtoHAsync(pinned, device, 10, stream));
  EXPECT_EQ(CUDA_ERROR_INVALID_VALUE,
            cuStreamWriteValue32(stream, reinterpret_cast<CUdeviceptr>(flag) + 1, 7, 0));
  OK(cuStreamWriteValue32(stream, reinterpret_cast<CUdeviceptr>(flag), 7, 0));
  while (std::atomic_ref(*flag) != 7) usleep(100);
  EXPECT_STREQ("0123456789", pinned);
}

TEST_F(Streams, CopiesOfABatchLandInAnyOrder) {
  CUdeviceptr to[] = {reinterpret_cast<CUdeviceptr>(pinned), reinterpret_cast<CUdeviceptr>(pinned)};
  CUdeviceptr from[] = {device, device + 1};
  std::size_t lengths[] = {1, 1};
  std::size_t first = 0;
  CUmemcpyAttributes attributes{};
  EXPECT_EQ(CUDA_ERROR_INVALID_VALUE,
            cuMemcpyBatchAsync(to, from, lengths, 2, &attributes, &first, 1, stream));
  attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  std::set<char> winners;
  for (int i = 0; i < 64; ++i) {
    OK(cuMemcpyBatchAsync(to, from, lengths, 2, &attributes, &first, 1, stream));
    OK(cuStreamSynchronize(stream));
    winners.insert(*pinned);
  }
  EXPECT_EQ((std::set<char>{'0', '1'}), winners);
}

TEST_F(Streams, RowsFollowTheirPitch) {
  CUDA_MEMCPY2D rows{};
  rows.srcMemoryType = CU_MEMORYTYPE_DEVICE;
  rows.srcDevice = device;
  rows.srcPitch = 5;
  rows.dstMemoryType = CU_MEMORYTYPE_HOST;
  rows.dstHost = pinned;
  rows.WidthInBytes = rows.Height = 2;
  EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemcpy2DAsync(&rows, stream));
  rows.dstPitch = 2;
  OK(cuMemcpy2DAsync(&rows, stream));
  OK(cuStreamSynchronize(stream));
  EXPECT_STREQ("0156", pinned);
}

TEST_F(Streams, ASynchronousCopyReturnsEarlyWithoutSyncMemops) {
  sim.hold_copies(true);
  OK(cuMemcpyHtoD(device, "a", 1));
  EXPECT_EQ(CUDA_ERROR_NOT_READY, cuStreamQuery(nullptr));
  const unsigned on = 1;
  OK(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, device));
  OK(cuMemcpyHtoD(device + 1, "b", 1));
  OK(cuStreamQuery(nullptr));
  EXPECT_EQ("ab2", text_at(device, 3));
}

TEST_F(Streams, AFailedCopyStopsItsStream) {
  sim.fail("async:1");
  OK(cuMemcpyDtoHAsync(pinned, device, 1, stream));
  OK(cuMemcpyDtoHAsync(pinned, device, 2, stream));
  EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
  EXPECT_STREQ("", pinned);
}

TEST_F(Drivers, HsaCopiesNeedTheLockedAddressAndEndInASignal) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  char host[] = "locked";
  char* device = rocm_memory(kPage);
  void* on_gpu = nullptr;
  hsa_signal_t signal{};
  OK(hsa_amd_memory_lock(host, sizeof host, nullptr, 0, &on_gpu));
  OK(hsa_signal_create(1, 0, nullptr, &signal));
  const auto copy_from = [&](void* source) {
    return hsa_amd_memory_async_copy(device, agents[1], source, agents[0], sizeof host, 0, nullptr, signal);
  };
  EXPECT_DEATH(copy_from(host), "memory access fault");

  sim.hold_copies(true);
  OK(copy_from(on_gpu));
  EXPECT_EQ(1, hsa_signal_load_scacquire(signal));
  host[0] = 'm';
  EXPECT_EQ(
      0, hsa_signal_wait_scacquire(signal, HSA_SIGNAL_CONDITION_LT, 1, UINT64_MAX, HSA_WAIT_STATE_BLOCKED));
  char landed[sizeof host] = {};
  OK(hsa_memory_copy(landed, device, sizeof landed));
  EXPECT_STREQ("mocked", landed);
  OK(hsa_signal_destroy(signal));
  OK(hsa_amd_memory_unlock(host));
  OK(hsa_amd_memory_pool_free(device));
}

TEST_F(Drivers, HsaExportsAtAnOffsetAndReportsFrees) {
  char* device = rocm_memory(kPage);
  int fd = -1;
  std::uint64_t offset = 0;
  EXPECT_EQ(HSA_STATUS_ERROR_INVALID_ALLOCATION,
            hsa_amd_portable_export_dmabuf(device + 1, kPage, &fd, &offset));
  OK(hsa_amd_portable_export_dmabuf(device + 5, 10, &fd, &offset));
  EXPECT_GT(offset, kPage);
  EXPECT_EQ(5U, offset % kPage);
  OK(hsa_amd_portable_close_dmabuf(fd));

  void* freed = nullptr;
  const auto note = [](void* address, void* out) { *static_cast<void**>(out) = address; };
  OK(hsa_amd_register_deallocation_callback(device, note, &freed));
  OK(hsa_amd_memory_pool_free(device));
  EXPECT_EQ(device, freed);
}

}  // namespace
}  // namespace skua::sim
