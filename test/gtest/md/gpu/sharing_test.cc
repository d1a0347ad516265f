// CUDA memory of another process, on the simulated driver and on real ones alike.
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <cstring>
#include <deque>

#include "gpu/cuda_application.h"
#include "gtest/md/gpu/gpu_fixture.h"
#include "gtest/support/sizes.h"
#include "md/gpu/blocking_copier.h"
#include "sim/control.h"

namespace skua::test {
namespace {

using bench::Buffer;
using bench::Memory;

constexpr int kOwnerSocket = 100;

enum class Source : std::uint8_t { plain, chunk, pool, relay };
constexpr Source kSources[] = {Source::plain, Source::chunk, Source::pool, Source::relay};

// A request to the owner, and its answer.
struct Message {
  enum : std::uint8_t { allocate, check, free_all } action;
  Source source = Source::plain;
  std::size_t length = 0;
  std::uint64_t seed = 0;
  bool succeeded = false;
  std::uintptr_t address = 0;
  md::DeviceId device{};
  decltype(md::SharedHandle::bytes) handle{};
};

// Sends or receives one message, with the descriptor if there is one.
bool pass(bool sending, int socket, Message& message, FileDescriptor& descriptor) {
  alignas(cmsghdr) std::byte space[CMSG_SPACE(sizeof(int))] = {};
  iovec data{&message, sizeof message};
  msghdr header{.msg_name = nullptr,
                .msg_namelen = 0,
                .msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = space,
                .msg_controllen = sizeof space,
                .msg_flags = 0};
  cmsghdr* rights = CMSG_FIRSTHDR(&header);
  int fd = descriptor.get();
  if (sending) {
    *rights = {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    if (!descriptor) header.msg_controllen = 0;
    return sendmsg(socket, &header, MSG_NOSIGNAL) == sizeof message;
  }
  if (recvmsg(socket, &header, MSG_CMSG_CLOEXEC) != sizeof message) return false;
  if (header.msg_controllen != 0) std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  descriptor = FileDescriptor(fd);
  return true;
}

// Memory of each kind that can be shared.
class Shareables {
 public:
  explicit Shareables(md::Runtime& runtime) : runtime_(runtime) {}
  Shareables(const Shareables&) = delete;
  Shareables& operator=(const Shareables&) = delete;
  ~Shareables() {
    for (const CUdeviceptr address : pooled_) cuda_.cuMemFree(address);
    if (pool_ != nullptr) cuda_.cuMemPoolDestroy(pool_);
  }

  md::Allocation add(Source source, std::size_t length, std::uint64_t seed) {
    const md::Allocation allocation = runtime_.classify(allocate(source, length)).value();
    std::vector<std::byte> bytes(length);
    bench::write_pattern(bytes, seed);
    EXPECT_TRUE(succeeded(
        runtime_.copy(allocation, md::Direction::to_device, bytes.data(), allocation.base, length)));
    return allocation;
  }

  bool holds(std::uintptr_t address, std::size_t length, std::uint64_t seed) const {
    std::vector<std::byte> bytes(length);
    const md::Allocation allocation = runtime_.classify(reinterpret_cast<void*>(address)).value();
    return runtime_.copy(allocation, md::Direction::to_host, bytes.data(), address, length) &&
           !bench::check_pattern(bytes, seed);
  }

 private:
  void* allocate(Source source, std::size_t length) {
    if (source == Source::relay) {
      auto mapping = runtime_.allocate_shareable(runtime_.classify(user_.data()).value(), length);
      if (!mapping) throw std::runtime_error(mapping.error().message);
      return reinterpret_cast<void*>(mappings_.emplace_back(std::move(*mapping))->address);
    }
    if (source != Source::pool)
      return buffers_.emplace_back(source == Source::plain ? Memory::cuda : Memory::cuda_vmm_fd, length)
          .data();
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    if (pool_ == nullptr) cuda_.require(cuda_.cuMemPoolCreate(&pool_, &properties));
    cuda_.require(cuda_.cuMemAllocFromPoolAsync(&pooled_.emplace_back(), length, pool_, nullptr));
    cuda_.require(cuda_.cuStreamSynchronize(nullptr));
    return reinterpret_cast<void*>(pooled_.back());
  }

  md::Runtime& runtime_;
  CudaApplication cuda_;
  Buffer user_{Memory::cuda, 1};
  std::deque<Buffer> buffers_;
  std::vector<std::unique_ptr<md::Mapping>> mappings_;
  std::vector<CUdeviceptr> pooled_;
  CUmemoryPool pool_ = nullptr;
};

// With SKUA_TEST_OWNER, this program runs no tests and serves its parent's.
struct OwnerRole : testing::Environment {
  void SetUp() override {
    if (std::getenv("SKUA_TEST_OWNER") == nullptr) return;
    const std::unique_ptr<md::Runtime> runtime = std::move(*md::cuda::kVendor.open());
    auto memory = std::make_unique<Shareables>(*runtime);
    Message message{};
    for (FileDescriptor descriptor; pass(false, kOwnerSocket, message, descriptor); descriptor.reset()) {
      if (message.action == Message::allocate) {
        const md::Allocation allocation = memory->add(message.source, message.length, message.seed);
        auto handle = runtime->export_memory(allocation);
        if (!handle) throw std::runtime_error(handle.error().message);
        message.address = allocation.base;
        message.device = runtime->devices()[0].id;
        message.handle = handle->bytes;
        descriptor = std::move(handle->descriptor);
      } else if (message.action == Message::check) {
        message.succeeded = memory->holds(message.address, message.length, message.seed);
      } else {
        memory.reset();
        memory = std::make_unique<Shareables>(*runtime);
      }
      pass(true, kOwnerSocket, message, descriptor);
    }
    std::_Exit(0);
  }
};
const auto* const kOwnerRole = testing::AddGlobalTestEnvironment(new OwnerRole);

class Owner {
 public:
  struct Shared {
    Message about;
    md::SharedHandle handle;
  };

  explicit Owner(const char* setting = "SKUA_TEST_OWNER=1") {
    int ends[2] = {-1, -1};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
    socket_ = FileDescriptor(ends[0]);
    const FileDescriptor theirs(ends[1]);
    const std::string program = fmt::format("/proc/{}/exe", getpid());
    const char* arguments[] = {"env",
                               "-u",
                               "GTEST_TOTAL_SHARDS",
                               "-u",
                               "GTEST_SHARD_INDEX",
                               "SKUA_TEST_OWNER=1",
                               setting,
                               program.c_str(),
                               "--gtest_brief=1",
                               nullptr};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, theirs.get(), kOwnerSocket);
    EXPECT_EQ(posix_spawnp(&process_, "env", &actions, nullptr, const_cast<char**>(arguments), environ), 0);
    posix_spawn_file_actions_destroy(&actions);
  }
  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;
  ~Owner() {
    socket_.reset();
    waitpid(process_, nullptr, 0);
  }

  Shared allocate(Source source, std::size_t length, std::uint64_t seed) {
    return ask({Message::allocate, source, length, seed});
  }
  bool holds(Message about, std::uint64_t seed) {
    about.action = Message::check;
    about.seed = seed;
    return ask(about).about.succeeded;
  }
  void free_all() { ask({Message::free_all}); }

 private:
  Shared ask(Message message) {
    FileDescriptor descriptor;
    if (!pass(true, socket_.get(), message, descriptor) || !pass(false, socket_.get(), message, descriptor))
      throw std::runtime_error("the owner has failed");
    return {message, {message.handle, std::move(descriptor)}};
  }

  FileDescriptor socket_;
  pid_t process_ = 0;
};

class Sharing : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (runtime == nullptr) return;
    local.emplace(Memory::cuda, 4 * kMiB);
    user = runtime->classify(local->data()).value();
    queue_ = std::move(*runtime->create_device_queue(user, user));
  }
  void TearDown() override {
    if (sim == nullptr) return;
    EXPECT_EQ(sim->live("import"), 0);
    sim->settings().no_peer_access = 0;
    sim->settings().no_import = false;
  }

  auto import(const Owner::Shared& shared) {
    return runtime->import_memory(user, shared.handle, shared.about.length);
  }

  void copy(std::uintptr_t to, std::uintptr_t from, std::size_t length) {
    const md::Copy whole{nullptr, from, to, length};
    ASSERT_TRUE(succeeded(queue_->submit({&whole, 1})));
    ASSERT_TRUE(succeeded(md::wait_for(*queue_, ++batches_)));
  }

  testing::AssertionResult reads(const md::Mapping& mapping, std::size_t length, std::uint64_t seed) {
    copy(user.base, mapping.address, length);
    return intact(local->check_pattern(seed, 0, length));
  }

  sim::Control* sim = sim::control();
  std::optional<Buffer> local;
  md::Allocation user;

 private:
  std::unique_ptr<md::CopyQueue> queue_;
  std::uint64_t batches_ = 0;
};

TEST_P(Sharing, OnlySomeKindsAreShareable) {
  for (const Memory kind : {Memory::cuda_vmm, Memory::cuda_pool, Memory::cuda_managed}) {
    const Buffer buffer(kind, kMiB);
    const md::Allocation allocation = runtime->classify(buffer.data()).value();
    EXPECT_FALSE(allocation.shareable) << bench::name_of(kind);
    EXPECT_FALSE(runtime->export_memory(allocation));
  }
}

// Small allocations share a block of the driver's, and each must outlast its neighbours' mappings.
TEST_P(Sharing, EachKindIsReadAndWrittenInPlace) {
  Owner owner;
  std::uint64_t seed = 0;
  for (const Source source : kSources) {
    std::deque<std::pair<Owner::Shared, std::unique_ptr<md::Mapping>>> all;
    for (const std::size_t length : {std::size_t{1001}, std::size_t{777}, 3 * kMiB + 5}) {
      Owner::Shared shared = owner.allocate(source, length, ++seed);
      EXPECT_TRUE(succeeded(runtime->check_peer_access(0, shared.about.device)));
      auto mapping = import(shared);
      ASSERT_TRUE(succeeded(mapping)) << int(source);
      EXPECT_TRUE(succeeded(import(shared))) << "a second mapping, which goes at once";
      all.emplace_back(std::move(shared), std::move(*mapping));
    }
    EXPECT_TRUE(sim == nullptr || sim->live("import") == 3);
    for (; !all.empty(); all.pop_front()) {
      const auto& [shared, mapping] = all.front();
      SCOPED_TRACE(fmt::format("source {}, {} bytes", int(source), shared.about.length));
      EXPECT_TRUE(reads(*mapping, shared.about.length, shared.about.seed));
      local->write_pattern(++seed);
      copy(mapping->address, user.base, shared.about.length);
      EXPECT_TRUE(owner.holds(shared.about, seed));
    }
  }
}

TEST_P(Sharing, AReusedAddressNeverShowsOldBytes) {
  Owner owner;
  for (const Source source : {Source::plain, Source::chunk}) {
    auto old = import(owner.allocate(source, 4 * kMiB, 1));
    ASSERT_TRUE(succeeded(old));
    owner.free_all();
    const Owner::Shared fresh = owner.allocate(source, 4 * kMiB, 2);
    EXPECT_TRUE(reads(**old, 4 * kMiB, 1));
    auto mapping = import(fresh);
    EXPECT_TRUE(sim == nullptr || bool(mapping) == (source == Source::chunk));
    if (!mapping) {
      EXPECT_EQ(mapping.error().status, UCS_ERR_BUSY) << mapping.error().message;
      old->reset();
      mapping = import(fresh);
    }
    ASSERT_TRUE(succeeded(mapping));
    EXPECT_TRUE(reads(**mapping, 4 * kMiB, 2));
  }
}

TEST_P(Sharing, AProcessImportsItsOwnMemory) {
  Shareables memory(*runtime);
  for (const Source source : kSources) {
    const auto handle = runtime->export_memory(memory.add(source, 5000, 3 + int(source)));
    ASSERT_TRUE(succeeded(handle));
    const auto mapping = runtime->import_memory(user, *handle, 5000);
    ASSERT_TRUE(succeeded(mapping));
    EXPECT_TRUE(reads(**mapping, 5000, 3 + int(source)));
    EXPECT_FALSE(runtime->import_memory(user, *handle, 100 * kMiB));
  }
  EXPECT_FALSE(runtime->import_memory(user, {}, 1));
}

TEST_P(Sharing, GpusGoByIdentityAndNeedPeerAccess) {
  if (sim == nullptr) GTEST_SKIP() << "only a simulated driver withholds access on demand";
  Owner owner("CUDA_VISIBLE_DEVICES=1");
  for (const Source source : kSources) {
    const Owner::Shared shared = owner.allocate(source, kMiB, 9);
    EXPECT_EQ(shared.about.device, runtime->devices()[1].id);
    EXPECT_NE(shared.about.device, runtime->devices()[0].id);
    sim->settings().no_peer_access = 2;
    EXPECT_FALSE(runtime->check_peer_access(0, shared.about.device));
    EXPECT_TRUE(succeeded(runtime->check_peer_access(1, shared.about.device)));
    EXPECT_FALSE(import(shared));
    sim->settings().no_peer_access = 0;
    sim->settings().no_import = true;
    EXPECT_FALSE(import(shared));
    sim->settings().no_import = false;
    const auto mapping = import(shared);
    ASSERT_TRUE(succeeded(mapping));
    EXPECT_TRUE(reads(**mapping, kMiB, 9));
  }
}

TEST_P(Sharing, AFailedImportLeaksNothing) {
  if (sim == nullptr) GTEST_SKIP() << "only a simulated driver fails on demand";
  Owner owner;
  for (const Source source : kSources) {
    const Owner::Shared shared = owner.allocate(source, kMiB, 9);
    const std::string live = sim->describe_live();
    for (int nth = 1; nth == 1 || sim->failures() != 0; ++nth) {
      sim->fail(fmt::format("cu[IM]*:{}", nth).c_str());
      EXPECT_TRUE(import(shared) || sim->failures() != 0);
      EXPECT_EQ(sim->describe_live(), live) << "call " << nth;
    }
    sim->fail("");
  }
}

SKUA_FOR_CUDA(Sharing);

}  // namespace
}  // namespace skua::test
