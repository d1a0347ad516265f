// The GPU memory domain and the copy transport, through UCT.
#include <ucm/api/ucm.h>
#include <uct/api/uct.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "gtest/md/gpu/gpu_fixture.h"
#include "gtest/support/sizes.h"
#include "sim/control.h"

namespace skua::test {
namespace {

using bench::Buffer;
using bench::Memory;

class Domain : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (runtime == nullptr) return;
    uct_component_h* components = nullptr;
    unsigned count = 0;
    ASSERT_EQ(uct_query_components(&components, &count), UCS_OK);
    for (uct_component_h component : std::span(components, count)) {
      uct_component_attr_t attributes{};
      attributes.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME;
      uct_component_query(component, &attributes);
      if (std::strcmp(attributes.name, GetParam().plugin) != 0) continue;
      uct_md_config_t* config = nullptr;
      ASSERT_EQ(uct_md_config_read(component, nullptr, nullptr, &config), UCS_OK);
      EXPECT_EQ(uct_md_open(component, attributes.name, config, &domain), UCS_OK);
      uct_config_release(config);
    }
    uct_release_component_list(components);
    ASSERT_NE(domain, nullptr);
  }

  void TearDown() override {
    if (domain != nullptr) uct_md_close(domain);
  }

  uct_md_mem_attr_t query(const void* address, std::size_t length, std::uint64_t more_fields = 0) {
    uct_md_mem_attr_t attributes{};
    attributes.field_mask = UCT_MD_MEM_ATTR_FIELD_MEM_TYPE | UCT_MD_MEM_ATTR_FIELD_SYS_DEV |
                            UCT_MD_MEM_ATTR_FIELD_BASE_ADDRESS | UCT_MD_MEM_ATTR_FIELD_ALLOC_LENGTH |
                            more_fields;
    if (uct_md_mem_query(domain, address, length, &attributes) != UCS_OK)
      attributes.mem_type = UCS_MEMORY_TYPE_HOST;
    return attributes;
  }

  uct_md_h domain = nullptr;
};

TEST_P(Domain, StandsInForExactlyTheVendorsWithoutAGpu) {
  uct_md_attr_t attributes{};
  ASSERT_EQ(uct_md_query(domain, &attributes), UCS_OK);
  EXPECT_TRUE(attributes.cap.access_mem_types & UCS_BIT(UCS_MEMORY_TYPE_HOST));
  for (const GpuVendor& gpu : gpu_vendors()) {
    const bool own = gpu.vendor == GetParam().vendor;
    const bool listed = own || bench::device_count(gpu.plain) == 0;
    const std::uint64_t type = UCS_BIT(gpu.vendor->device_type);
    EXPECT_EQ((attributes.cap.access_mem_types & type) != 0, listed);
    EXPECT_EQ((attributes.cap.reg_mem_types & type) != 0, listed);
    EXPECT_EQ((attributes.cap.detect_mem_types & type) != 0, own);
    EXPECT_EQ((attributes.cap.alloc_mem_types & type) != 0, own);
  }
}

TEST_P(Domain, NamesTheTypeAndThePciDevice) {
  for (int device = 0; device < std::ssize(runtime->devices()); ++device) {
    for (const Memory kind : GetParam().kinds) {
      const Buffer buffer(kind, 3 * kMiB, device);
      const auto found = query(buffer.data() + 100, 3 * kMiB - 100);
      const bool managed = kind == Memory::cuda_managed || kind == Memory::cuda_pool;
      EXPECT_EQ(found.mem_type, managed ? GetParam().vendor->managed_type : GetParam().vendor->device_type);
      EXPECT_EQ(found.base_address, buffer.data());
      EXPECT_EQ(found.alloc_length, (kind == Memory::cuda_vmm ? 4 : 3) * kMiB);
      char name[UCS_SYS_BDF_NAME_MAX];
      EXPECT_EQ(ucs_topo_sys_device_bdf_name(found.sys_dev, name, sizeof name),
                runtime->devices()[device].pci_address);
    }
  }
  EXPECT_EQ(query(Buffer(GetParam().pinned, 100).data(), 100).mem_type, UCS_MEMORY_TYPE_HOST);
}

TEST_P(Domain, PresentsALargeAllocationInWindows) {
  const Buffer buffer(GetParam().plain, 100 * kMiB);
  EXPECT_EQ(query(buffer.data() + 40 * kMiB, 1).base_address, buffer.data() + 32 * kMiB);
  EXPECT_EQ(query(buffer.data() + 40 * kMiB, 1).alloc_length, 32 * kMiB);
  EXPECT_EQ(query(buffer.data() + 40 * kMiB, 59 * kMiB).alloc_length, 68 * kMiB);
}

TEST_P(Domain, UcxLearnsOfAFreeBeforeTheAddressIsUsedAgain) {
  std::vector<void*> freed;
  const ucm_event_callback_t record = [](ucm_event_type_t, ucm_event_t* event, void* list) {
    static_cast<std::vector<void*>*>(list)->push_back(event->mem_type.address);
  };
  ASSERT_EQ(ucm_set_event_handler(UCM_EVENT_MEM_TYPE_FREE | UCM_EVENT_FLAG_NO_INSTALL, 0, record, &freed),
            UCS_OK);
  std::vector<void*> seen;
  for (int round = 0; round < 8; ++round) {
    const Buffer buffer(GetParam().plain, 3 * kMiB);
    query(buffer.data(), 1);
    query(buffer.data(), 1);
    const auto earlier_lives = std::ranges::count(seen, buffer.data());
    EXPECT_GE(std::ranges::count(freed, buffer.data()), earlier_lives);
    seen.push_back(buffer.data());
    const std::size_t reports = freed.size();
    query(buffer.data(), 1);
    EXPECT_EQ(freed.size(), reports);
  }
  ucm_unset_event_handler(UCM_EVENT_MEM_TYPE_FREE, record, &freed);
  EXPECT_GT(std::ranges::count(seen, seen.back()), 1);
}

TEST_P(Domain, AllocatesWhatItThenDetects) {
  bench::select_device(GetParam().plain, 0);
  const uct_alloc_method_t method = UCT_ALLOC_METHOD_MD;
  uct_mem_alloc_params_t parameters{};
  parameters.field_mask = UCT_MEM_ALLOC_PARAM_FIELD_MEM_TYPE | UCT_MEM_ALLOC_PARAM_FIELD_MDS;
  parameters.mem_type = GetParam().vendor->device_type;
  parameters.mds = {&domain, 1};
  uct_allocated_memory_t memory{};
  ASSERT_EQ(uct_mem_alloc(kMiB, &method, 1, &parameters, &memory), UCS_OK);
  ucs_memory_type_t type = UCS_MEMORY_TYPE_HOST;
  EXPECT_EQ(uct_md_detect_memory_type(domain, memory.address, kMiB, &type), UCS_OK);
  EXPECT_EQ(type, parameters.mem_type);
  EXPECT_EQ(uct_mem_free(&memory), UCS_OK);
  EXPECT_EQ(query(memory.address, 1).mem_type, UCS_MEMORY_TYPE_HOST);
}

TEST_P(Domain, GivesTheCallerADmabufOfItsOwn) {
  if (!is_cuda()) GTEST_SKIP() << "on AMD this depends on the kernel: the Soft-RoCE suite tries both kinds";
  constexpr std::uint64_t kFields = UCT_MD_MEM_ATTR_FIELD_DMABUF_FD | UCT_MD_MEM_ATTR_FIELD_DMABUF_OFFSET;
  EXPECT_EQ(query(Buffer(Memory::cuda_pool, kMiB).data(), 100, kFields).dmabuf_fd, UCT_DMABUF_FD_INVALID);
  const Buffer buffer(Memory::cuda, kMiB);
  const auto found = query(buffer.data() + 123, 100, kFields);
  ASSERT_EQ(found.dmabuf_fd >= 0, runtime->devices()[0].exports_dmabuf == true);
  if (found.dmabuf_fd < 0) return;
  EXPECT_EQ(found.dmabuf_offset, (number(buffer.data()) + 123) % sysconf(_SC_PAGESIZE));
  EXPECT_EQ(close(found.dmabuf_fd), 0);
}

SKUA_FOR_EACH_VENDOR(Domain);

class CopyTransport : public Domain {
 protected:
  void SetUp() override {
    Domain::SetUp();
    if (domain == nullptr) return;
    ASSERT_EQ(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async_), UCS_OK);
    ASSERT_EQ(uct_worker_create(async_, UCS_THREAD_MODE_SINGLE, &worker_), UCS_OK);
    uct_iface_params_t parameters{};
    parameters.field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE;
    parameters.open_mode = UCT_IFACE_OPEN_MODE_DEVICE;
    parameters.mode.device = {GetParam().plugin, GetParam().vendor->copy_device};
    uct_iface_config_t* config = nullptr;
    ASSERT_EQ(uct_md_iface_config_read(domain, GetParam().plugin, nullptr, nullptr, &config), UCS_OK);
    ASSERT_EQ(uct_iface_open(domain, worker_, &parameters, config, &interface), UCS_OK);
    uct_config_release(config);
    uct_ep_params_t own{};
    own.field_mask = UCT_EP_PARAM_FIELD_IFACE;
    own.iface = interface;
    ASSERT_EQ(uct_ep_create(&own, &endpoint), UCS_OK);
    ASSERT_EQ(uct_md_mem_reg(domain, host.data(), host.size(), UCT_MD_MEM_ACCESS_ALL, &handle), UCS_OK);
    host.write_pattern(1);
  }

  void TearDown() override {
    if (endpoint != nullptr) {
      uct_ep_destroy(endpoint);
      uct_iface_close(interface);
      uct_md_mem_dereg(domain, handle);
      uct_worker_destroy(worker_);
      ucs_async_context_destroy(async_);
    }
    Domain::TearDown();
  }

  ucs_status_t put(std::byte* from, uct_mem_h registration, std::byte* to, std::size_t length) {
    const uct_iov_t iov{from, length, registration, 0, 1};
    return counted(uct_ep_put_zcopy(endpoint, &iov, 1, number(to), UCT_INVALID_RKEY, &completion));
  }

  ucs_status_t get(std::byte* to, uct_mem_h registration, std::byte* from, std::size_t length) {
    const uct_iov_t iov{to, length, registration, 0, 1};
    return counted(uct_ep_get_zcopy(endpoint, &iov, 1, number(from), UCT_INVALID_RKEY, &completion));
  }

  ucs_status_t wait(uct_completion_t& awaited) {
    while (awaited.count != 0) uct_worker_progress(worker_);
    return std::exchange(awaited.status, UCS_OK);
  }

  Buffer host{Memory::host, 4 * kMiB};
  uct_mem_h handle = nullptr;
  uct_iface_h interface = nullptr;
  uct_ep_h endpoint = nullptr;
  uct_completion_t completion{[](uct_completion_t*) {}, 0, UCS_OK};

 private:
  ucs_status_t counted(ucs_status_t status) {
    if (status == UCS_INPROGRESS) ++completion.count;
    return status;
  }

  ucs_async_context_t* async_ = nullptr;
  uct_worker_h worker_ = nullptr;
};

TEST_P(CopyTransport, TakesMoreCopiesThanAQueueHoldsAndFlushesBothDirections) {
  Buffer in(GetParam().plain, 2 * kMiB);
  Buffer out(GetParam().plain, 2 * kMiB);
  out.write_pattern(2);
  std::size_t at = 0;
  for (std::size_t index = 0; index < 3000; ++index) {
    const std::size_t length = index % 500 == 0 ? 70'000 : index % 37 + 1;
    ASSERT_EQ(put(host.data() + at, handle, in.data() + at, length), UCS_INPROGRESS);
    ASSERT_EQ(get(host.data() + 2 * kMiB + at, handle, out.data() + at, length), UCS_INPROGRESS);
    at += length;
  }
  EXPECT_EQ(uct_iface_event_arm(interface, UCT_EVENT_SEND_COMP), UCS_ERR_BUSY);
  uct_completion_t flushed{[](uct_completion_t*) {}, 1, UCS_OK};
  ASSERT_EQ(uct_ep_flush(endpoint, 0, &flushed), UCS_INPROGRESS);
  EXPECT_EQ(wait(flushed), UCS_OK);
  EXPECT_EQ(completion.count, 0);
  EXPECT_EQ(uct_iface_flush(interface, 0, nullptr), UCS_OK);
  EXPECT_EQ(uct_iface_event_arm(interface, UCT_EVENT_SEND_COMP), UCS_OK);
  EXPECT_TRUE(intact(in.check_pattern(1, 0, at)));
  EXPECT_TRUE(intact(host.check_pattern(2, 2 * kMiB, at)));
}

// UCP ends such a registration from its progress, where unpinning would wait for kernels.
TEST_P(CopyTransport, OneRequestsRegistrationPinsNothing) {
  if (sim::control() == nullptr) GTEST_SKIP() << "only a simulated driver counts its pins";
  Buffer gpu(GetParam().plain, kMiB);
  ASSERT_EQ(put(host.data(), nullptr, gpu.data(), 1), UCS_OK);  // makes the bounce buffer
  const long pins = sim::control()->live("pinned");
  uct_mem_h own = nullptr;
  ASSERT_EQ(uct_md_mem_reg(domain, host.data(), kMiB, UCT_MD_MEM_ACCESS_LOCAL_READ, &own), UCS_OK);
  EXPECT_EQ(put(host.data(), own, gpu.data(), kMiB), UCS_OK);
  EXPECT_EQ(sim::control()->live("pinned"), pins);
  EXPECT_EQ(uct_md_mem_dereg(domain, own), UCS_OK);
  EXPECT_TRUE(intact(gpu.check_pattern(1)));

  // As UCP registers a peer's staging buffer, for as long as the endpoint lives.
  const unsigned lasting = UCT_MD_MEM_ACCESS_RMA | UCT_MD_MEM_FLAG_HIDE_ERRORS;
  ASSERT_EQ(uct_md_mem_reg(domain, host.data(), kMiB, lasting, &own), UCS_OK);
  EXPECT_EQ(put(host.data(), own, gpu.data(), kMiB), UCS_INPROGRESS);
  EXPECT_EQ(wait(completion), UCS_OK);
  EXPECT_EQ(uct_md_mem_dereg(domain, own), UCS_OK);
}

TEST_P(CopyTransport, NothingOvertakesAFence) {
  Buffer gpu(GetParam().plain, kMiB);
  gpu.fill(std::byte{0});
  Buffer back(Memory::host, kMiB);
  if (sim::control() != nullptr) sim::control()->settings().delay_us *= 400;
  EXPECT_EQ(put(host.data(), handle, gpu.data(), kMiB), UCS_INPROGRESS);
  if (sim::control() != nullptr) sim::control()->settings().delay_us /= 400;
  ASSERT_EQ(uct_ep_fence(endpoint, 0), UCS_OK);
  ASSERT_EQ(uct_ep_get_short(endpoint, back.data(), kMiB, number(gpu.data()), UCT_INVALID_RKEY), UCS_OK);
  EXPECT_TRUE(intact(back.check_pattern(1)));
  EXPECT_EQ(wait(completion), UCS_OK);
}

TEST_P(CopyTransport, CopiesBetweenAnyTwoKindsOfUnregisteredMemory) {
  std::vector<std::pair<Memory, int>> places{{Memory::host, 0}};
  for (const GpuVendor& gpu : gpu_vendors()) {
    for (int device = 0; device < bench::device_count(gpu.plain); ++device)
      places.emplace_back(gpu.plain, device);
  }
  for (const auto& [source_kind, source_device] : places) {
    for (const auto& [kind, device] : places) {
      Buffer from(source_kind, kMiB + 3, source_device);
      Buffer to(kind, from.size(), device);
      from.write_pattern(3);
      ASSERT_GE(put(from.data(), nullptr, to.data(), from.size()), UCS_OK);
      EXPECT_EQ(wait(completion), UCS_OK);
      EXPECT_TRUE(intact(to.check_pattern(3)));
      from.write_pattern(4, 0, 9);
      ASSERT_EQ(uct_ep_put_short(endpoint, from.data(), 9, number(to.data()), UCT_INVALID_RKEY), UCS_OK);
      EXPECT_TRUE(intact(to.check_pattern(4, 0, 9)));
    }
  }
}

TEST_P(CopyTransport, AFailedCopyIsMadeAnotherWayOrReportedAndTheNextOneWorks) {
  if (sim::control() == nullptr) GTEST_SKIP() << "only a simulated driver fails on demand";
  Buffer gpu(GetParam().plain, kMiB);
  constexpr const char* kEveryWay = "cuMemcpy*,hsa_amd_memory_async_copy,hsa_memory_copy";
  for (const char* rule : {"async:1", "cuMemcpy*Async:1,hsa_amd_memory_async_copy:1", kEveryWay}) {
    gpu.fill(std::byte{0});
    sim::control()->fail(rule);
    ASSERT_EQ(put(host.data(), handle, gpu.data(), kMiB), UCS_INPROGRESS);
    EXPECT_EQ(wait(completion) == UCS_OK, rule != kEveryWay) << rule;
    sim::control()->fail("");
    EXPECT_EQ(!gpu.check_pattern(1), rule != kEveryWay) << rule;
    ASSERT_EQ(put(host.data(), handle, gpu.data(), kMiB), UCS_INPROGRESS);
    EXPECT_EQ(wait(completion), UCS_OK) << rule;
    EXPECT_TRUE(intact(gpu.check_pattern(1)));
  }
}

SKUA_FOR_EACH_VENDOR(CopyTransport);

}  // namespace
}  // namespace skua::test
