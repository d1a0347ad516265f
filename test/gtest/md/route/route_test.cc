#include <gtest/gtest.h>
#include <sys/inotify.h>

#include <cerrno>
#include <cstdio>

#include "base/file_descriptor.h"
#include "md/cuda/vendor.h"
#include "md/gpu/vendors.h"
#include "md/rocm/vendor.h"
#include "md/route/decision.h"
#include "md/route/path.h"
#include "md/route/plan.h"

namespace skua::md {
namespace {

using host::State;

host::PciPlace place(const char* bus, std::uint64_t bridge_id, std::vector<host::Bridge> bridges) {
  host::PciPlace made;
  made.root_bus = bus;
  made.bridges = std::move(bridges);
  made.host_bridge = {"0000:00:00.0", 0x8086, bridge_id};
  return made;
}

// A pair with every fact known and in favour of dma-buf, and no peer-memory client.
Pairing ideal(const RouteRules& rules) {
  Pairing pairing{rules, {"6.16.3", {State::yes, ""}, {State::yes, ""}}, {"AuthenticAMD", 25}};
  pairing.stack.has_version.state = pairing.stack.peer_memory.state = State::no;
  pairing.gpu.place = place("a", 0, {{"1"}});
  pairing.nic = {"bnxt_re0", place("a", 0, {{"2"}})};
  pairing.device = {"GPU", "", true, true};
  pairing.nic_imports_dmabuf = true;
  return pairing;
}

void dkms(Pairing& pairing, const char* version) {
  pairing.stack.has_version.state = State::yes;
  pairing.stack.version = version;
}

std::string codes(const std::vector<Reason>& reasons) {
  std::string text;
  for (const Reason& reason : reasons) text += (text.empty() ? "" : " ") + reason.code;
  return text;
}

TEST(RouteDecision, Dmabuf) {
  struct Row {
    const RouteRules& rules;
    void (*change)(Pairing&);
    bool possible;
    const char* reasons;
  };
  const RouteRules& amd = rules_of("rocm");
  const RouteRules& nvidia = rules_of("cuda");
  // clang-format off
  const Row rows[] = {
      {amd, [](Pairing&) {}, true, ""},
      {amd, [](Pairing& p) { p.kernel.p2pdma.state = State::no; }, false, "p2pdma-off"},
      {amd, [](Pairing& p) { p.kernel.move_notify.state = State::no; }, false, "move-notify-off"},
      {amd, [](Pairing& p) { p.kernel = {}; }, true, "p2pdma-unknown move-notify-unknown vram-pinning-unknown"},
      {amd, [](Pairing& p) { p.cpu.family = 21; }, false, "pcie-path-refused"},
      {amd, [](Pairing& p) { p.cpu = {}; }, true, "pcie-path-unknown"},
      {amd, [](Pairing& p) { p.kernel.release = "6.15.0-rc1"; }, true, ""},
      {amd, [](Pairing& p) { p.kernel.release = "6.14.14"; }, false, "vram-pinning-unsupported"},
      {amd, [](Pairing& p) { p.kernel.release = "6.2.0"; dkms(p, "6.14.14"); }, true, ""},
      {amd, [](Pairing& p) { dkms(p, "6.14.9"); }, false, "vram-pinning-unsupported"},
      {amd, [](Pairing& p) { dkms(p, "6.8.5"); p.nic.name = "mlx5_0"; }, true, ""},
      {amd, [](Pairing& p) { dkms(p, "6.8.5"); p.nic.name = "rdmap1s0"; p.nic.place.driver = "efa"; }, false, "vram-pinning-unsupported"},
      {amd, [](Pairing& p) { dkms(p, "6.8.5"); p.nic.name = "irdma0"; }, false, "vram-pinning-unsupported"},
      {amd, [](Pairing& p) { dkms(p, "6.8.5"); p.nic.name = "ionic_0"; }, true, "vram-pinning-unknown"},
      {amd, [](Pairing& p) { p.gpu.memory_bytes = 1000; p.gpu.visible_bytes = 990; }, true, ""},
      {amd, [](Pairing& p) { p.gpu.memory_bytes = 1000; p.gpu.bar_bytes = 500; }, false, "vram-beyond-bar"},
      {amd, [](Pairing& p) { p.nic_imports_dmabuf = false; }, false, "nic-no-dmabuf"},
      {nvidia, [](Pairing& p) { p.kernel.p2pdma.state = p.kernel.move_notify.state = State::no; }, true, ""},
      {nvidia, [](Pairing& p) { p.device.name = "GeForce RTX 5090"; }, true, ""},
      {nvidia, [](Pairing& p) { p.stack.banner = "NVIDIA UNIX x86_64 Kernel Module"; }, true, ""},
      {nvidia, [](Pairing& p) { p.device.exports_dmabuf = false; }, false, "gpu-no-dmabuf"},
      {nvidia, [](Pairing& p) { p.device.supports_rdma = false; }, false, "gpu-no-rdma"},
      {rules_of("third"), [](Pairing& p) { p.kernel.p2pdma.state = State::no; }, true, ""}};
  // clang-format on
  for (const Row& row : rows) {
    SCOPED_TRACE(&row - rows);
    Pairing pairing = ideal(row.rules);
    row.change(pairing);
    const Verdict verdict = judge_routes({}, pairing)[0];
    EXPECT_EQ(verdict.worth_trying, row.possible);
    EXPECT_EQ(codes(verdict.reasons), row.reasons);
  }
}

TEST(RouteDecision, ForcingOverrulesFilesButNotDrivers) {
  Settings forced;
  forced.force_dmabuf = true;
  Pairing pairing = ideal(rules_of("rocm"));
  pairing.kernel.p2pdma.state = State::no;
  EXPECT_TRUE(judge_routes(forced, pairing)[0].worth_trying);
  pairing.device.exports_dmabuf = false;
  EXPECT_FALSE(judge_routes(forced, pairing)[0].worth_trying);
}

TEST(RouteDecision, PeerMemoryIsTriedWithoutAnEntry) {
  const Verdict verdict = judge_routes({}, ideal(rules_of("cuda")))[1];
  EXPECT_TRUE(verdict.worth_trying);
  EXPECT_FALSE(verdict.expected);
}

TEST(RouteDecision, PathsThatTheKernelAccepts) {
  const host::Cpu intel{"GenuineIntel", 6};
  const host::Cpu arm{"other", {}};
  const auto below = [](const char* port, State acs) {
    return place("a", 0x3e30, {{"root", State::yes}, {"up", State::no}, {port, acs}});
  };
  const std::tuple<host::Cpu, host::PciPlace, host::PciPlace, State> rows[] = {
      {{"AuthenticAMD", 0x17}, place("a", 0, {}), place("b", 0, {}), State::yes},
      {intel, place("a", 0x2030, {}), place("b", 0x09a2, {}), State::yes},
      {intel, place("a", 0x2030, {}), place("b", 0x3e30, {}), State::no},
      {intel, place("a", 0x2f00, {}), place("a", 0x2f00, {}), State::yes},
      {intel, place("a", 0x2f00, {}), place("b", 0x2f00, {}), State::no},
      {intel, place("a", 0x3e30, {}), {}, State::unknown},
      {arm, place("a", 0, {}), place("b", 0, {}), State::no},
      {arm, below("1", State::no), below("2", State::no), State::yes},
      {arm, below("1", State::no), below("2", State::yes), State::no},
      {arm, below("1", State::unknown), below("2", State::no), State::unknown}};
  for (const auto& row : rows) {
    const auto& [cpu, a, b, accepted] = row;
    EXPECT_EQ(kernel_accepts_path(cpu, a, b), accepted) << &row - rows;
    EXPECT_EQ(kernel_accepts_path(cpu, b, a), accepted) << &row - rows;
  }
}

TEST(RouteDecision, APathFaultNamesTheBridges) {
  const Reason fault = path_fault(place("a", 0, {{"root"}, {"up", State::no}, {"left", State::yes}}),
                                  place("a", 0, {{"root"}, {"up", State::no}, {"right"}}));
  EXPECT_TRUE(
      fault.text.ends_with("left (ACS redirect: yes), up (ACS redirect: no), right (ACS redirect: unknown)"))
      << fault.text;
  EXPECT_NE(fault.fix.find("pci=disable_acs_redir=left;right"), std::string::npos) << fault.fix;
}

TEST(RouteDecision, Refusals) {
  const host::Limits tight{65536};
  const host::Limits exempt{65536, 0, true};
  const std::tuple<Route, int, host::Limits, const char*> rows[] = {
      {Route::dmabuf, 524, {}, "topology-refused"},        {Route::dmabuf, EOPNOTSUPP, {}, "nic-no-dmabuf"},
      {Route::peermem, EFAULT, {}, "peer-memory-missing"}, {Route::dmabuf, ENOMEM, exempt, "bar-full"},
      {Route::peermem, ENOMEM, tight, "memlock-low"},      {Route::dmabuf, EMFILE, {}, "out-of-descriptors"},
      {Route::dmabuf, EINVAL, {}, "registration-refused"}};
  for (const auto& [route, number, limits, code] : rows) {
    const Reason reason =
        judge_refusal(route, ideal(rules_of("cuda")), limits, system_failure("the call", number));
    EXPECT_EQ(reason.code, code);
    EXPECT_TRUE(reason.text.starts_with("the call failed")) << reason.text;
  }
}

TEST(RouteDecision, MemlockNamesTheLimitAndTheNeed) {
  const Reason reason = judge_memlock({65536, 1 << 20}, 30 << 20).value_or(Reason{});
  EXPECT_TRUE(reason.text.ends_with("is 64 KiB, and at least 32 MiB is needed")) << reason.text;
  EXPECT_FALSE(judge_memlock({host::Limits::kUnlimited}, 30 << 20));
  EXPECT_FALSE(judge_memlock({}, 30 << 20));
}

// On the simulated drivers, with a kernel config of its own whose reading can be seen.
class Planning : public testing::Test {
 protected:
  void SetUp() override {
    for (const Vendor* vendor : {&cuda::kVendor, &rocm::kVendor}) {
      add_vendor(*vendor);
      if (!runtime_of(*vendor)) GTEST_SKIP() << "needs with-build --sim cuda,rocm";
    }
    settings_.kernel_config = testing::TempDir() + "config.XXXXXX";
    const FileDescriptor file(mkstemp(settings_.kernel_config.data()));
    dprintf(file.get(), "CONFIG_PCI_P2PDMA=y\n# CONFIG_DMABUF_MOVE_NOTIFY is not set\n");
    ASSERT_GE(inotify_add_watch(watcher_.get(), settings_.kernel_config.c_str(), IN_OPEN), 0);
  }
  void TearDown() override { std::remove(settings_.kernel_config.c_str()); }

  // The routes, then the reasons.
  std::string plan(const Vendor& vendor, MemoryKind kind = MemoryKind::device, bool capable = true) const {
    const Allocation allocation{.runtime = *runtime_of(vendor), .kind = kind, .rdma_capable = capable};
    const RoutePlan plan = plan_routes(settings_, allocation, {"mlx5_test", true});
    std::string text;
    for (const Route route : plan.routes) text += std::string(name_of(route)) + " ";
    return text + "/ " + codes(plan.reasons);
  }

  bool config_was_read() const {
    char events[256];
    return read(watcher_.get(), events, sizeof events) > 0;
  }

  Settings settings_;
  FileDescriptor watcher_{inotify_init1(IN_NONBLOCK)};
};

TEST_F(Planning, ReadsTheHostOnceAndOnlyWhenARouteDependsOnIt) {
  EXPECT_EQ(plan(cuda::kVendor), "dmabuf peermem staged / ");
  EXPECT_EQ(plan(rocm::kVendor, MemoryKind::managed, false), "staged / managed-memory");
  settings_.routes = {Route::staged, Route::peermem};
  EXPECT_EQ(plan(rocm::kVendor), "staged peermem / ");
  EXPECT_FALSE(config_was_read());

  settings_.routes = Settings().routes;
  for (const bool first : {true, false}) {
    EXPECT_EQ(plan(rocm::kVendor), "peermem staged / move-notify-off");
    EXPECT_EQ(config_was_read(), first);
  }
}

TEST_F(Planning, TheVendorTableAgreesWithEachPlugin) {
  for (const Vendor* vendor : {&cuda::kVendor, &rocm::kVendor}) {
    const RouteRules& rules = rules_of(vendor->name);
    EXPECT_EQ(rules.memory_types, 1U << vendor->device_type | 1U << vendor->managed_type);
    EXPECT_STREQ(rules.copy_device, vendor->copy_device);
  }
}

TEST_F(Planning, MemoryThatMustNotBeExportedIsStaged) {
  EXPECT_EQ(plan(cuda::kVendor, MemoryKind::pool), "staged / pool-memory");
  EXPECT_EQ(plan(cuda::kVendor, MemoryKind::vmm, false), "staged / buffer-no-rdma");
  settings_.routes = {Route::dmabuf};
  EXPECT_EQ(plan(cuda::kVendor, MemoryKind::managed), "/ managed-memory");
}

}  // namespace
}  // namespace skua::md
