#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string_view>
#include <vector>

#include "md/cuda/vendor.h"
#include "md/gpu/vendors.h"
#include "md/rocm/vendor.h"
#include "memory/buffer.h"

namespace skua::test {

inline constexpr std::byte kGuard{0xa5};

struct GpuVendor {
  const md::Vendor* vendor;
  const char* plugin;
  bench::Memory plain;
  bench::Memory pinned;
  std::vector<bench::Memory> kinds;  // all that the CPU must not touch

  friend void PrintTo(const GpuVendor& gpu, std::ostream* out) { *out << gpu.vendor->name; }
};

inline std::vector<GpuVendor> gpu_vendors() {
  using enum bench::Memory;
  return {{&md::cuda::kVendor, "skua_cuda", cuda, cuda_pinned, {cuda, cuda_vmm, cuda_pool, cuda_managed}},
          {&md::rocm::kVendor, "skua_rocm", rocm, rocm_pinned, {rocm}}};
}

// Runs on whichever driver the process finds, simulated or real.
class GpuTest : public testing::TestWithParam<GpuVendor> {
 protected:
  void SetUp() override {
    const md::Vendor& vendor = *GetParam().vendor;
    md::add_vendor(vendor);
    const auto& opened = md::runtime_of(vendor);
    if (opened) {
      runtime = *opened;
      return;
    }
    const char* required = std::getenv("SKUA_REQUIRE_GPU");
    ASSERT_TRUE(required == nullptr || std::string_view(required).find(vendor.name) == std::string_view::npos)
        << opened.error().message;
    GTEST_SKIP() << opened.error().message;
  }

  static bool is_cuda() { return GetParam().vendor == &md::cuda::kVendor; }

  md::Runtime* runtime = nullptr;
};

inline std::uintptr_t number(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

template <class T>
testing::AssertionResult succeeded(const Result<T>& result) {
  return result ? testing::AssertionSuccess() : testing::AssertionFailure() << result.error().message;
}

inline testing::AssertionResult intact(const std::optional<bench::Mismatch>& mismatch) {
  return mismatch ? testing::AssertionFailure() << mismatch->describe() : testing::AssertionSuccess();
}

}  // namespace skua::test

#define SKUA_FOR_EACH_VENDOR(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(gpu_vendors()), testing::PrintToStringParamName())
#define SKUA_FOR_CUDA(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(gpu_vendors().front()), testing::PrintToStringParamName())
