// Real RDMA writes, over Soft-RoCE, into simulated GPU memory.
#include <infiniband/verbs.h>
#include <unistd.h>

#include <cstring>

#include "gtest/sim/fixture.h"

namespace skua::sim {
namespace {

constexpr int kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

// A queue pair that is connected to itself.
class Verbs : public Simulation {
 protected:
  void SetUp() override {
    Simulation::SetUp();
    ibv_device** devices = ibv_get_device_list(nullptr);
    ASSERT_TRUE(devices != nullptr && devices[0] != nullptr);
    nic = ibv_open_device(devices[0]);
    ibv_free_device_list(devices);
    pd = ibv_alloc_pd(nic);
    cq = ibv_create_cq(nic, 4, nullptr, nullptr, 0);
    ibv_qp_init_attr shape{};
    shape.send_cq = shape.recv_cq = cq;
    shape.cap = {1, 1, 1, 1, 64};
    shape.qp_type = IBV_QPT_RC;
    qp = ibv_create_qp(pd, &shape);
    connect();
  }

  void TearDown() override {
    for (ibv_mr* mr : keys) OK(ibv_dereg_mr(mr));
    OK(ibv_destroy_qp(qp));
    OK(ibv_destroy_cq(cq));
    OK(ibv_dealloc_pd(pd));
    OK(ibv_close_device(nic));
    Simulation::TearDown();
  }

  void connect() {
    ibv_qp_attr to{};
    to.port_num = to.ah_attr.port_num = to.ah_attr.is_global = to.ah_attr.grh.sgid_index = 1;
    to.ah_attr.grh.hop_limit = 1;
    to.qp_access_flags = kAccess;
    to.path_mtu = IBV_MTU_1024;
    to.dest_qp_num = qp->qp_num;
    OK(ibv_query_gid(nic, 1, 1, &to.ah_attr.grh.dgid));
    const auto move = [&](ibv_qp_state state, int mask) {
      to.qp_state = state;
      OK(ibv_modify_qp(qp, &to, IBV_QP_STATE | mask));
    };
    move(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    move(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    move(IBV_QPS_RTS,
         IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
  }

  // These return errno, and keep the key.
  int keep(ibv_mr* mr) {
    if (mr == nullptr) return errno;
    keys.push_back(mr);
    return 0;
  }
  int by_pointer(CUdeviceptr address, std::size_t length) {
    return keep(ibv_reg_mr(pd, reinterpret_cast<void*>(address), length, kAccess));
  }
  int by_dmabuf(CUdeviceptr address, std::size_t length) {
    int fd = -1;
    OK(export_cuda(fd, address, length));
    const int error = keep(ibv_reg_dmabuf_mr(pd, 0, length, address, fd, kAccess));
    close(fd);
    return error;
  }

  // With the latest key. Returns the completion's status, or a negative errno.
  int write(std::uint64_t address, const char* text) {
    ibv_sge data{reinterpret_cast<std::uintptr_t>(text), static_cast<std::uint32_t>(std::strlen(text)), 0};
    ibv_send_wr request{};
    request.sg_list = &data;
    request.num_sge = 1;
    request.opcode = IBV_WR_RDMA_WRITE;
    request.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
    request.wr.rdma = {address, keys.at(keys.size() - 1)->rkey};
    ibv_send_wr* bad = nullptr;
    if (const int error = ibv_post_send(qp, &request, &bad)) return -error;
    ibv_wc completion{};
    while (ibv_poll_cq(cq, 1, &completion) == 0) usleep(100);
    return completion.status;
  }

  ibv_context* nic = nullptr;
  ibv_pd* pd = nullptr;
  ibv_cq* cq = nullptr;
  ibv_qp* qp = nullptr;
  std::vector<ibv_mr*> keys;
};

TEST_F(Verbs, ADmabufSpansVmmChunksAndNoMore) {
  const CUdeviceptr vmm = vmm_memory(true);
  OK(by_dmabuf(vmm + kChunk - kPage, 2 * kPage));
  OK(write(vmm + kChunk - 2, "seam"));
  EXPECT_EQ("seam", text_at(vmm + kChunk - 2, 4));
  EXPECT_NE(IBV_WC_SUCCESS, write(vmm + kChunk + kPage - 1, "no"));
  free_vmm(vmm);
}

TEST_F(Verbs, ARocmExportIsARealDmabufWithAnOffset) {
  char* device = rocm_memory(2 * kPage);
  const auto address = reinterpret_cast<std::uintptr_t>(device) + kPage + 5;
  int fd = -1;
  std::uint64_t offset = 0;
  OK(hsa_amd_portable_export_dmabuf(device + kPage + 5, 4, &fd, &offset));
  char name[64] = {};
  ASSERT_GT(readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), name, sizeof name - 1), 0);
  EXPECT_STREQ("/dmabuf:", name);
  EXPECT_EQ(EINVAL, keep(ibv_reg_dmabuf_mr(pd, 0, 4, address, fd, kAccess)));
  EXPECT_EQ(EINVAL, keep(ibv_reg_dmabuf_mr(pd, offset, kPage, address, fd, kAccess)));
  EXPECT_EQ(EINVAL, keep(ibv_reg_dmabuf_mr(pd, offset, 4, address, fd, kAccess | IBV_ACCESS_MW_BIND)));
  OK(keep(ibv_reg_dmabuf_mr(pd, offset, 4, address, fd, kAccess)));
  OK(hsa_amd_portable_close_dmabuf(fd));
  OK(write(address, "amd"));
  char landed[4] = {};
  OK(hsa_memory_copy(landed, device + kPage + 5, 3));
  EXPECT_STREQ("amd", landed);
  OK(hsa_amd_memory_pool_free(device));
}

TEST_F(Verbs, ABadDescriptorTellsWhetherTheNicImports) {
  EXPECT_EQ(EBADF, keep(ibv_reg_dmabuf_mr(pd, 0, kPage, 0, -1, kAccess)));
  sim.settings().nic_dmabuf = false;
  EXPECT_EQ(EOPNOTSUPP, keep(ibv_reg_dmabuf_mr(pd, 0, kPage, 0, -1, kAccess)));
}

TEST_F(Verbs, PointersNeedAPeerMemoryClient) {
  const CUdeviceptr device = cuda_memory(100);
  const CUdeviceptr vmm = vmm_memory(false);
  EXPECT_EQ(EFAULT, by_pointer(device + 1, 99));
  sim.settings().peermem = true;
  EXPECT_EQ(EFAULT, by_pointer(vmm, 99));
  OK(by_pointer(device + 1, 99));
  OK(write(device + 96, "peer"));
  EXPECT_EQ("peer", text_at(device + 96, 4));
  OK(cuMemFree(device));
  free_vmm(vmm);
}

TEST_F(Verbs, AStaleKeyMissesTheAddressesNextOwner) {
  const CUdeviceptr device = cuda_memory(kPage);
  OK(by_dmabuf(device, kPage));
  OK(cuMemFree(device));
  ASSERT_EQ(device, cuda_memory(kPage));
  OK(write(device, "stale"));
  EXPECT_NE("stale", text_at(device, 5));
  OK(cuMemFree(device));
}

TEST_F(Verbs, TheBarFillsAndEmpties) {
  sim.settings().bar_bytes = 3 * kPage;
  const CUdeviceptr device = cuda_memory(2 * kPage);
  OK(by_dmabuf(device, 2 * kPage));
  EXPECT_EQ(ENOMEM, by_dmabuf(device, 2 * kPage));
  EXPECT_EQ(1, sim.live("ibv_mr"));
  OK(ibv_dereg_mr(keys.at(0)));
  keys.clear();
  OK(by_dmabuf(device, 2 * kPage));
  OK(cuMemFree(device));
}

TEST_F(Verbs, WritesCanVanishOrFail) {
  const CUdeviceptr device = cuda_memory(kPage);
  sim.settings().drop_writes = true;
  OK(by_dmabuf(device, kPage));
  OK(write(device, "lost"));
  EXPECT_NE("lost", text_at(device, 4));

  sim.fail("ibv_post_send:1,ibv_query_port=19");
  ibv_port_attr port{};
  EXPECT_EQ(-ENOMEM, write(device, "x"));
  EXPECT_EQ(ENODEV, ibv_query_port(nic, 1, &port));

  sim.settings().acs = true;
  OK(by_dmabuf(device, kPage));
  EXPECT_NE(IBV_WC_SUCCESS, write(device, "x"));
  OK(cuMemFree(device));
}

}  // namespace
}  // namespace skua::sim
