#pragma once

#include <fstream>
#include <list>

#include "gtest/support/log_capture.h"
#include "gtest/tl/wire/uct_pair.h"
#include "sim/control.h"

// For the Soft-RoCE machine, where a pair's `a` is on rxe0 and its `b` across the cable on rxe1.
namespace skua::test {

// rxe2 and rxe3, with only their link-local addresses.
inline constexpr const char* kSecondCable =
    "ip link add veth2 mtu 9000 type veth peer name veth3 mtu 9000 && "
    "for i in 2 3; do ip link set veth$i up && rdma link add rxe$i type rxe netdev veth$i; done";
inline constexpr const char* kNoSecondCable =
    "rdma link delete rxe2; rdma link delete rxe3; ip link delete veth2";

inline long packets_from(const std::string& device) {
  std::this_thread::sleep_for(30ms);  // the kernel caches counters for 10
  long count = -1;
  std::ifstream("/sys/class/infiniband/" + device + "/ports/1/hw_counters/sent_pkts") >> count;
  return count;
}

// Each work request of a few bytes is one packet.
template <class Work>
long requests_for(Work work) {
  const long before = packets_from("rxe0");
  EXPECT_EQ(work(), UCS_OK);
  return packets_from("rxe0") - before;
}

struct Ends : UctPair {
  // Puts a fresh pattern, and gets another. Wrong bytes fail the test.
  ucs_status_t round_trip(Memory here = Memory::host, Memory there = Memory::host,
                          std::size_t length = 20'001) {
    Guarded& local = buffer(here, length);
    Guarded& remote = buffer(there, length);
    const uct_iov_t iov = a.add(local).iov;
    const uct_rkey_t key = b->add(remote).key;
    local.write(++seed);
    if (const ucs_status_t status = put(iov, remote.address(), key); status != UCS_OK) return status;
    EXPECT_TRUE(remote.holds(seed));
    remote.write(++seed);
    if (const ucs_status_t status = get(iov, remote.address(), key); status != UCS_OK) return status;
    EXPECT_TRUE(local.holds(seed));
    return UCS_OK;
  }

  void reconnect() { a.destroy(std::exchange(endpoint, a.connect(*b))); }
  void idle(std::chrono::milliseconds time) {
    until([] { return false; }, time);
  }

  std::uint64_t seed = 0;
};

class RcTest : public testing::Test {
 protected:
  RcTest() {
    set("SKUA_WIRE", "skua_rc");
    // Pinning is slow in the machine.
    set("UCX_SKUA_RC_RECEIVE_BUFFERS", "64");
    set("UCX_SKUA_STAGE_BYTES", "256K");
    set("UCX_SKUA_FORCE_DMABUF", "y");
  }
  ~RcTest() override {
    sim.fail("");
    sim.settings() = usual_;
    while (!environment_.empty()) environment_.pop_back();
    for (const std::string& command : undo_) shell(command);
    EXPECT_EQ(sim.live("ibv_*"), uses_rdmacm ? sim.live("ibv_context") : 0) << sim.describe_live();
    LogCapture::claim("staging instead of zero-copy");
    // On a busy machine, with the short timeouts of these tests, the first path can be too slow to answer.
    LogCapture::claim("so skua_rc uses the one from");
  }

  void set(const char* name, const char* value) { environment_.emplace_back(name, value); }

  static void shell(const std::string& command) {
    EXPECT_EQ(std::system(("export PATH=$PATH:/usr/sbin LD_PRELOAD=; " + command).c_str()), 0) << command;
  }
  void shell(const std::string& command, const std::string& undo) {
    shell(command);
    undo_.push_back(undo);
  }

  static inline bool uses_rdmacm = false;  // which never closes its devices

  LogCapture log;
  sim::Control& sim = *sim::control();

 private:
  const sim::Settings usual_ = sim.settings();
  std::list<ScopedEnvironment> environment_;
  std::vector<std::string> undo_;
};

}  // namespace skua::test
