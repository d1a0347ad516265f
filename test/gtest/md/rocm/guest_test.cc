// How skua_rocm behaves in a process before and while the application starts ROCm. Each test is a process.
#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "base/ucx/memory_events.h"
#include "gtest/md/rocm/application.h"
#include "md/registry/chunk_runs.h"

namespace skua::test {
namespace {

// Fails unless `body` passes in a child, which finds ROCm neither loaded nor started.
void in_fresh_process(void (*body)()) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(
      {
        body();
        const auto& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
        for (int part = 0; part < result.total_part_count(); ++part)
          std::cerr << result.GetTestPartResult(part);
        std::_Exit(result.Failed());
      },
      testing::ExitedWithCode(0), "");
}

std::vector<std::string> loaded_runtimes() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t, void* found) {
        if (std::strstr(object->dlpi_name, "libhsa-runtime64") != nullptr)
          static_cast<std::vector<std::string>*>(found)->emplace_back(object->dlpi_name);
        return 0;
      },
      &paths);
  return paths;
}

void use_host_memory_only(Application& application) {
  std::array<std::byte, 64> bytes{};
  ASSERT_EQ(application.type_of(bytes.data()), UCS_MEMORY_TYPE_HOST);
}

TEST(Guest, LeavesRocmAloneUntilTheApplicationStartsIt) {
  in_fresh_process([] {
    Application application;
    use_host_memory_only(application);
    EXPECT_TRUE(loaded_runtimes().empty());
    EXPECT_TRUE(ucs_memtype_cache_is_empty()) << "host messages lose UCP's short path";
    setenv("ROCR_VISIBLE_DEVICES", "1", 1);
    EXPECT_EQ(bench::device_count(Memory::rocm), 1);
    const Buffer buffer(Memory::rocm, 100);
    EXPECT_EQ(application.type_of(buffer.data()), UCS_MEMORY_TYPE_ROCM);
  });
}

TEST(Guest, LeavesRocmAloneInAJobOnTcp) {
  in_fresh_process([] {
    Application application("tcp");
    use_host_memory_only(application);
    EXPECT_TRUE(loaded_runtimes().empty());
    setenv("ROCR_VISIBLE_DEVICES", "1", 1);
    EXPECT_EQ(bench::device_count(Memory::rocm), 1);
  });
}

TEST(Guest, DoesNotStartARuntimeThatIsMerelyLoaded) {
  in_fresh_process([] {
    ASSERT_NE(dlopen("libamdhip64.so", RTLD_NOW), nullptr);
    Application application;
    use_host_memory_only(application);
    setenv("ROCR_VISIBLE_DEVICES", "1", 1);
    EXPECT_EQ(bench::device_count(Memory::rocm), 1);
  });
}

TEST(Guest, SeesTheStartWithoutUcxsMappingHooks) {
  setenv("UCX_MEM_MMAP_HOOK_MODE", "none", 1);
  in_fresh_process([] {
    Application application;
    use_host_memory_only(application);
    EXPECT_TRUE(loaded_runtimes().empty());
    const Buffer buffer(Memory::rocm, 100);
    EXPECT_EQ(application.type_of(buffer.data()), UCS_MEMORY_TYPE_ROCM);
  });
  unsetenv("UCX_MEM_MMAP_HOOK_MODE");
}

TEST(Guest, TakesTheRuntimeThatALibraryBringsLater) {
  in_fresh_process([] {
    Application application;
    const std::string path = std::getenv("LD_LIBRARY_PATH");
    const std::string own = testing::TempDir() + "libhsa-runtime64-" + std::to_string(getpid()) + ".so";
    std::filesystem::copy_file(path.substr(0, path.find(':')) + "/libhsa-runtime64.so.1", own);
    ASSERT_NE(dlopen(own.c_str(), RTLD_NOW), nullptr) << dlerror();
    const Buffer buffer(Memory::rocm, 100);
    EXPECT_EQ(application.type_of(buffer.data()), UCS_MEMORY_TYPE_ROCM);
    EXPECT_EQ(loaded_runtimes(), std::vector{own});
    std::filesystem::remove(own);
  });
}

TEST(Guest, AllocatesOnTheFirstGpuThatHipShows) {
  in_fresh_process([] {
    setenv("HIP_VISIBLE_DEVICES", "1,7,0", 1);
    Application application;
    const auto allocation = md::classify(application.allocate());
    ASSERT_TRUE(allocation);
    // Partitions share their GPU's address.
    const char* model = std::getenv("SKUA_SIM_AMD_GPU");
    const bool is_partition = model != nullptr && std::string_view(model) == "mi300x-cpx";
    EXPECT_EQ(allocation->runtime->devices()[allocation->device].pci_address,
              is_partition ? "0000:c1:00.0" : "0000:c2:00.0");
    const Buffer of_hip(Memory::rocm, 100, 0);
    EXPECT_EQ(md::classify(of_hip.data())->device, allocation->device);
  });
}

TEST(Guest, AllocatesNothingWhereHipShowsNoGpu) {
  in_fresh_process([] {
    setenv("HIP_VISIBLE_DEVICES", "-1", 1);
    EXPECT_EQ(Application().allocate(), nullptr);
  });
}

// Needs a libucm_rocm in the process.
TEST(Hooks, TheCacheStaysOnAndFollowsVmmMemory) {
  Application application;
  const auto cached_type = [](const void* address) {
    ucs_memory_info_t info{};
    return ucs_memtype_cache_lookup(address, 1, &info) == UCS_OK ? info.type : UCS_MEMORY_TYPE_HOST;
  };
  std::optional<Buffer> buffer(std::in_place, Memory::rocm_vmm, 100);
  const void* second_chunk = buffer->data() + (3 << 20);
  EXPECT_EQ(cached_type(second_chunk), UCS_MEMORY_TYPE_ROCM);
  buffer.reset();
  EXPECT_EQ(cached_type(second_chunk), UCS_MEMORY_TYPE_HOST);
}

TEST(Hooks, JoinedChunksStayClosedToUcxsVerbs) {
  Application application;
  const Buffer buffer(Memory::rocm_vmm, 100);
  const auto start = reinterpret_cast<std::uintptr_t>(buffer.data());
  const md::Range both{start, start + (4 << 20)};
  ASSERT_TRUE(ucx::is_split_in_cache(both.begin, both.length()));
  md::join_chunks_in_cache(both, both);
  ucs_memory_info_t info{};
  ASSERT_EQ(ucs_memtype_cache_lookup(buffer.data(), both.length(), &info), UCS_OK);
  EXPECT_EQ(info.type, UCS_MEMORY_TYPE_ROCM);
#if UCP_API_MINOR >= 22
  EXPECT_EQ(info.mem_flags & UCS_MEM_FLAG_REGISTRABLE, 0);
#endif
}

}  // namespace
}  // namespace skua::test
