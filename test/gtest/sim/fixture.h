#pragma once

#include <cuda.h>
#include <gtest/gtest.h>
#include <hsa/hsa_ext_amd.h>

#include <string>
#include <vector>

#include "sim/control.h"

// Success is 0 in CUDA, HSA and verbs alike.
#define OK(call) EXPECT_EQ(0, static_cast<int>(call))

namespace skua::sim {

constexpr std::size_t kPage = 4096;
constexpr std::size_t kChunk = std::size_t{2} << 20;

// Both drivers, started. Each test must release what it makes.
class Simulation : public testing::Test {
 protected:
  void SetUp() override {
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(hsa_init());
    OK(hsa_iterate_agents(collect<hsa_agent_t>, &agents));
    OK(hsa_amd_agent_iterate_memory_pools(agents.at(1), collect<hsa_amd_memory_pool_t>, &pools));
  }

  void TearDown() override {
    sim.fail("");
    sim.hold_copies(false);
    sim.settings() = {};
    EXPECT_STREQ("context=1", sim.describe_live());
    OK(cuDevicePrimaryCtxRelease(0));
  }

  static CUdeviceptr cuda_memory(std::size_t length) {
    CUdeviceptr address = 0;
    OK(cuMemAlloc(&address, length));
    return address;
  }

  char* rocm_memory(std::size_t length) {
    void* address = nullptr;
    OK(hsa_amd_memory_pool_allocate(pools.back(), length, 0, &address));
    return static_cast<char*>(address);
  }

  // Two chunks, mapped in the opposite order to that of their creation.
  static CUdeviceptr vmm_memory(bool for_rdma) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.allocFlags.gpuDirectRDMACapable = for_rdma;
    CUdeviceptr address = 0;
    OK(cuMemAddressReserve(&address, 2 * kChunk, 0, 0, 0));
    for (const CUdeviceptr at : {address + kChunk, address}) {
      CUmemGenericAllocationHandle handle = 0;
      OK(cuMemCreate(&handle, kChunk, &properties, 0));
      OK(cuMemMap(at, kChunk, 0, handle, 0));
      OK(cuMemRelease(handle));
    }
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    OK(cuMemSetAccess(address, 2 * kChunk, &access, 1));
    return address;
  }

  static void free_vmm(CUdeviceptr address) {
    OK(cuMemUnmap(address, 2 * kChunk));
    OK(cuMemAddressFree(address, 2 * kChunk));
  }

  static CUresult export_cuda(int& fd, CUdeviceptr address, std::size_t length) {
    return cuMemGetHandleForAddressRange(&fd, address, length, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
  }

  static std::string text_at(CUdeviceptr address, std::size_t length) {
    std::string text(length, '?');
    OK(cuMemcpyDtoH(text.data(), address, length));
    return text;
  }

  Control& sim = *control();
  CUcontext context = nullptr;
  std::vector<hsa_agent_t> agents;  // the CPU first
  std::vector<hsa_amd_memory_pool_t> pools;

 private:
  template <class Handle>
  static hsa_status_t collect(Handle handle, void* handles) {
    static_cast<std::vector<Handle>*>(handles)->push_back(handle);
    return HSA_STATUS_SUCCESS;
  }
};

}  // namespace skua::sim
