#include <ucs/sys/topo/base/topo.h>

#include "gtest/tl/rc/bed.h"

// Under with_data_direct of test/suites/rc.bash. The first NVIDIA GPU needs no flush of its own.
namespace skua::test {
namespace {

class DataDirect : public RcTest {
 protected:
  DataDirect() {
    set("UCX_SKUA_ROUTES", "dmabuf");
    set("UCX_SKUA_RC_RELAXED_ORDERING", "off");
  }

  // How many of a round trip's two buffers went to the Data Direct function.
  std::uint64_t registrations_for(Memory memory) {
    Ends ends;
    const std::uint64_t before = sim.calls("mlx5dv_reg_dmabuf_mr");
    EXPECT_EQ(ends.round_trip(memory, memory), UCS_OK) << name_of(memory);
    return sim.calls("mlx5dv_reg_dmabuf_mr") - before;
  }
};

TEST_F(DataDirect, ServesTheGpuBesideItAndNoOtherMemory) {
  EXPECT_EQ(registrations_for(Memory::cuda), 2);
  EXPECT_EQ(registrations_for(Memory::cuda_vmm), 2);
  EXPECT_EQ(registrations_for(Memory::host), 0);
  EXPECT_EQ(registrations_for(Memory::rocm), 0);

  Ends ends;
  const std::uint64_t exports = sim.calls("pcie_export");
  bench::Buffer far(Memory::cuda, 1000, 1);
  Guarded& source = ends.buffer(Memory::host, far.size());
  source.write(7);
  const auto target = ends.b->add(far.data(), far.size());
  EXPECT_EQ(ends.put(ends.a.add(source).iov, reinterpret_cast<std::uintptr_t>(far.data()), target.key),
            UCS_OK);
  EXPECT_FALSE(far.check_pattern(7));
  EXPECT_EQ(sim.calls("pcie_export"), exports);
  ends.b->remove(target.iov.memh);
}

TEST_F(DataDirect, EachWriteToItIsFlushed) {
  for (const auto& [setting, requests] : {std::pair{"on", 2}, {"off", 1}}) {
    SCOPED_TRACE(setting);
    set("UCX_SKUA_RC_DATA_DIRECT", setting);
    Ends ends;
    ASSERT_EQ(ends.round_trip(), UCS_OK);
    Guarded& remote = ends.buffer(Memory::cuda, 100);
    const uct_iov_t local = ends.a.add(ends.buffer(Memory::cuda, 100)).iov;
    const uct_rkey_t key = ends.b->add(remote).key;
    EXPECT_EQ(requests_for([&] { return ends.put(local, remote.address(), key); }), requests);
    EXPECT_EQ(requests_for([&] { return ends.get(local, remote.address(), key); }), requests);
  }
}

TEST_F(DataDirect, AfterARefusalTheNicsOwnFunctionServes) {
  sim.fail("pcie_export");
  EXPECT_EQ(registrations_for(Memory::cuda), 0);
  EXPECT_EQ(sim.failures(), 2);
  sim.fail("mlx5dv_reg_dmabuf_mr");
  EXPECT_EQ(registrations_for(Memory::cuda), 2);
  EXPECT_EQ(sim.failures(), 2);
}

TEST_F(DataDirect, FollowsTheSitesSettingUnlessItHasItsOwn) {
  set("UCX_IB_DIRECT_NIC", "n");
  EXPECT_EQ(registrations_for(Memory::cuda), 0);
  set("UCX_SKUA_RC_DATA_DIRECT", "on");
  EXPECT_EQ(registrations_for(Memory::cuda), 2);
}

// The test pairs the GPU and the NIC in UCX's topology, as UCX's CUDA and mlx5 domains would.
TEST_F(DataDirect, UcxsOwnVerbsGetTheDmabufThatItNeeds) {
  const auto pair_nic = reinterpret_cast<ucs_status_t (*)(ucs_sys_device_t, ucs_sys_device_t)>(
      dlsym(RTLD_DEFAULT, "ucs_topo_sys_device_set_sys_dev_aux"));
  const auto pair_gpu = reinterpret_cast<ucs_status_t (*)(ucs_sys_device_t)>(
      dlsym(RTLD_DEFAULT, "ucs_topo_sys_device_enable_aux_path"));
  if (pair_nic == nullptr || pair_gpu == nullptr) GTEST_SKIP() << "this UCX knows no Data Direct";
  set("SKUA_WIRE", "skua_cuda");
  const bench::Buffer buffer(Memory::cuda, 4096);
  const UctSide copies(0);
  uct_md_mem_attr_t found{};
  const auto is_exported_over_pcie = [&] {
    const std::uint64_t before = sim.calls("pcie_export");
    found.field_mask = UCT_MD_MEM_ATTR_FIELD_SYS_DEV | UCT_MD_MEM_ATTR_FIELD_DMABUF_FD;
    EXPECT_EQ(uct_md_mem_query(copies.domain(), buffer.data(), buffer.size(), &found), UCS_OK);
    EXPECT_EQ(close(found.dmabuf_fd), 0);
    return sim.calls("pcie_export") > before;
  };
  const auto device_on = [](std::uint8_t bus) {
    const ucs_sys_bus_id_t id{0, bus, 0, 0};
    ucs_sys_device_t device = UCS_SYS_DEVICE_ID_UNKNOWN;
    EXPECT_EQ(ucs_topo_find_device_by_bus_id(&id, &device), UCS_OK);
    return device;
  };
  EXPECT_FALSE(is_exported_over_pcie());
  ASSERT_EQ(pair_gpu(found.sys_dev), UCS_OK);
  ASSERT_EQ(pair_nic(device_on(0xb0), device_on(0xb1)), UCS_OK);
  EXPECT_TRUE(is_exported_over_pcie());
}

}  // namespace
}  // namespace skua::test
