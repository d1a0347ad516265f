#include "gtest/tl/rc/bed.h"
#include "md/registry/remote_key.h"

// Each buffer takes the best route that works for it, whatever the other side's does.
namespace skua::test {
namespace {

class Routes : public RcTest {
 protected:
  static Route route_of(Ends& ends, Memory memory, std::size_t length = 100) {
    return md::RemoteKey(ends.b->add(ends.buffer(memory, length)).key).route();
  }

  // In either role, and twice, with one warning in all.
  static void expect_staged(Memory memory, const std::string& code, std::size_t length = 20'001) {
    SCOPED_TRACE(code);
    Ends ends;
    EXPECT_EQ(route_of(ends, memory, length), Route::staged);
    EXPECT_EQ(ends.round_trip(memory, Memory::host, length), UCS_OK);
    EXPECT_EQ(ends.round_trip(Memory::host, memory, length), UCS_OK);
    EXPECT_EQ(ends.round_trip(memory, memory, length), UCS_OK);
    EXPECT_EQ(LogCapture::claim("[" + code + "] Fix: "), 1);
  }
};

TEST_F(Routes, TheSettingOrdersThem) {
  sim.settings().peermem = true;
  for (const auto& [order, first] : {std::pair{"dmabuf,peermem,staged", Route::dmabuf},
                                     {"peermem,dmabuf", Route::peermem},
                                     {"staged", Route::staged}}) {
    SCOPED_TRACE(order);
    set("UCX_SKUA_ROUTES", order);
    Ends ends;
    EXPECT_EQ(route_of(ends, Memory::cuda), first);
    EXPECT_EQ(route_of(ends, Memory::rocm), first);
    EXPECT_EQ(ends.round_trip(Memory::cuda, Memory::rocm), UCS_OK);
  }
}

TEST_F(Routes, ARefusedDmabufTakesPeerMemoryInSilence) {
  sim.settings().peermem = true;
  Ends ends;
  sim.fail("*_reg_dmabuf_mr=14");
  EXPECT_EQ(route_of(ends, Memory::cuda), Route::peermem);
  EXPECT_EQ(ends.round_trip(Memory::cuda, Memory::rocm), UCS_OK);
  EXPECT_EQ(LogCapture::claim("staging"), 0);
}

TEST_F(Routes, ManagedMemoryIsStaged) { expect_staged(Memory::cuda_managed, "managed-memory"); }
TEST_F(Routes, VmmWithoutTheRdmaFlagIsStaged) { expect_staged(Memory::cuda_vmm_nordma, "buffer-no-rdma"); }

TEST_F(Routes, ABufferLargerThanTheBarIsStaged) {
  sim.settings().bar_bytes = 64 << 10;
  expect_staged(Memory::cuda, "bar-full", 200'001);
}

TEST_F(Routes, ATopologyThatTheDriverRefusesIsStaged) {
  sim.fail("*_reg_dmabuf_mr=524");
  expect_staged(Memory::cuda, "topology-refused");
}

TEST_F(Routes, IdleRegistrationsMakeRoomInAFullBar) {
  sim.settings().bar_bytes = kMiB;
  Ends ends;
  for (int round = 0; round < 4; ++round) {
    const auto registered = ends.b->add(ends.buffer(Memory::cuda, 600'000));
    EXPECT_EQ(md::RemoteKey(registered.key).route(), Route::dmabuf);
    ends.b->remove(registered.iov.memh);
  }
}

TEST_F(Routes, WithoutStagingARefusedBufferFailsWithTheCauseAndOthersGoOn) {
  set("UCX_SKUA_ROUTES", "dmabuf,peermem");
  Ends ends;
  EXPECT_EQ(ends.round_trip(Memory::cuda_pool, Memory::cuda), UCS_ERR_UNSUPPORTED);
  EXPECT_GE(LogCapture::claim("[pool-memory]"), 1);
  EXPECT_EQ(ends.round_trip(Memory::cuda, Memory::cuda_pool), UCS_ERR_UNSUPPORTED);
  EXPECT_GE(LogCapture::claim("leaves out staged"), 1);
  EXPECT_EQ(ends.flush(), UCS_ERR_UNSUPPORTED);
  EXPECT_EQ(ends.round_trip(Memory::cuda, Memory::rocm), UCS_OK);
}

}  // namespace
}  // namespace skua::test
