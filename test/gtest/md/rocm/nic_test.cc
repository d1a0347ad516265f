// VMM buffers of several chunks on skua_rc, in the Soft-RoCE machine.
#include <cstring>

#include "base/counters.h"
#include "gtest/md/rocm/hsa.h"
#include "gtest/tl/rc/bed.h"
#include "md/gpu/vendors.h"

namespace skua::test {
namespace {

constexpr std::size_t kChunk = 2 * kMiB;

std::uint64_t count(Counter counter) { return Counters::totals()[static_cast<std::size_t>(counter)]; }

// skua knows no vendor before that.
void load_plugins() {
  uct_component_h* components = nullptr;
  unsigned found = 0;
  ASSERT_EQ(uct_query_components(&components, &found), UCS_OK);
  uct_release_component_list(components);
}

// VMM memory with a chunk for each page, of which any can be replaced.
class Pages {
 public:
  static constexpr std::size_t kSize = 4096;

  explicit Pages(std::size_t count) : handles_(count) {
    load_plugins();
    const bench::Buffer on_gpu(Memory::rocm, 1);
    gpu_ = {md::classify(on_gpu.data()).value().context};
    const auto take_first = [](hsa_amd_memory_pool_t pool, void* found) {
      *static_cast<hsa_amd_memory_pool_t*>(found) = pool;
      return HSA_STATUS_INFO_BREAK;
    };
    HSA(hsa_amd_agent_iterate_memory_pools)(gpu_, take_first, &pool_);
    EXPECT_EQ(HSA(hsa_amd_vmem_address_reserve)(&start_, size(), 0, 0), HSA_STATUS_SUCCESS);
    for (std::size_t index = 0; index < count; ++index) map(index);
  }
  ~Pages() {
    for (std::size_t index = 0; index < handles_.size(); ++index) unmap(index);
    HSA(hsa_amd_vmem_address_free)(start_, size());
  }

  std::byte* page(std::size_t index) const { return static_cast<std::byte*>(start_) + index * kSize; }
  std::uint64_t address(std::size_t index) const { return reinterpret_cast<std::uint64_t>(page(index)); }
  std::size_t size() const { return handles_.size() * kSize; }
  void replace(std::size_t index) { unmap(index), map(index); }

  // By the GPU's copy engine.
  void download(bench::Buffer& to) const {
    for (std::size_t index = 0; index < handles_.size(); ++index) {
      const md::Allocation chunk = md::classify(page(index)).value();
      ASSERT_TRUE(
          chunk.runtime->copy(chunk, md::Direction::to_host, to.data() + index * kSize, chunk.base, kSize));
    }
  }

 private:
  void map(std::size_t index) {
    const hsa_amd_memory_access_desc_t access{HSA_ACCESS_PERMISSION_RW, gpu_};
    ASSERT_EQ(HSA(hsa_amd_vmem_handle_create)(pool_, kSize, MEMORY_TYPE_PINNED, 0, &handles_[index]),
              HSA_STATUS_SUCCESS);
    ASSERT_EQ(HSA(hsa_amd_vmem_map)(page(index), kSize, 0, handles_[index], 0), HSA_STATUS_SUCCESS);
    ASSERT_EQ(HSA(hsa_amd_vmem_set_access)(page(index), kSize, &access, 1), HSA_STATUS_SUCCESS);
  }
  void unmap(std::size_t index) {
    EXPECT_EQ(HSA(hsa_amd_vmem_unmap)(page(index), kSize), HSA_STATUS_SUCCESS);
    EXPECT_EQ(HSA(hsa_amd_vmem_handle_release)(handles_[index]), HSA_STATUS_SUCCESS);
  }

  std::vector<hsa_amd_vmem_alloc_handle_t> handles_;
  hsa_agent_t gpu_{};
  hsa_amd_memory_pool_t pool_{};
  void* start_ = nullptr;
};

class NicChunks : public RcTest {
 protected:
  struct Side {
    Side(UctSide& owner, Memory memory, std::size_t length, unsigned rights = UCT_MD_MEM_ACCESS_ALL)
        : buffer(memory, length), registered(owner.add(buffer.data(), length, rights)), owner_(owner) {}
    ~Side() { deregister(); }

    void deregister() {
      if (registered.iov.memh != nullptr) owner_.remove(std::exchange(registered.iov.memh, nullptr));
    }
    std::uint64_t at(std::size_t offset) const {
      return reinterpret_cast<std::uint64_t>(buffer.data()) + offset;
    }
    uct_iov_t iov(std::size_t offset, std::size_t length) const {
      return {buffer.data() + offset, length, registered.iov.memh, 0, 1};
    }

    bench::Buffer buffer;
    UctSide::Registered registered;

   private:
    UctSide& owner_;
  };

  static void round_trip(Ends& ends, Side& local, std::size_t here, Side& remote, std::size_t there,
                         std::size_t length) {
    local.buffer.write_pattern(++ends.seed, here, length);
    ASSERT_EQ(ends.put(local.iov(here, length), remote.at(there), remote.registered.key), UCS_OK);
    EXPECT_FALSE(remote.buffer.check_pattern(ends.seed, there, length));
    remote.buffer.write_pattern(++ends.seed, there, length);
    ASSERT_EQ(ends.get(local.iov(here, length), remote.at(there), remote.registered.key), UCS_OK);
    EXPECT_FALSE(local.buffer.check_pattern(ends.seed, here, length));
  }
};

TEST_F(NicChunks, GoZeroCopyWhereverTheBordersFall) {
  set("UCX_SKUA_ROUTES", "dmabuf");
  Ends ends;
  // The rights that UCP gives the buffer of a rendezvous.
  Side local(ends.a, Memory::rocm_vmm, 2 * kChunk,
             UCT_MD_MEM_ACCESS_LOCAL_READ | UCT_MD_MEM_ACCESS_LOCAL_WRITE);
  Side remote(*ends.b, Memory::rocm_vmm, 2 * kChunk);
  const std::uint64_t staged = count(Counter::staged_bytes);
  const std::uint64_t direct = count(Counter::dmabuf_bytes);
  constexpr std::size_t kLength = 9001;
  constexpr std::size_t kStarts[] = {kChunk - kLength, kChunk - 5000, kChunk - 1, kChunk};
  for (const std::size_t here : kStarts) {
    for (const std::size_t there : kStarts) round_trip(ends, local, here, remote, there, kLength);
  }
  EXPECT_EQ(count(Counter::staged_bytes), staged);
  EXPECT_EQ(count(Counter::dmabuf_bytes) - direct, 2 * 16 * kLength);
}

TEST_F(NicChunks, NeedNothingOfTheTargetOnceTheirKeysAreKnown) {
  set("UCX_SKUA_RESPONDER_THREAD", "n");
  Ends ends;
  Side local(ends.a, Memory::host, 9 * kChunk);
  Side remote(*ends.b, Memory::rocm_vmm, 9 * kChunk);  // more than one reply holds
  round_trip(ends, local, 1, remote, kChunk - 3, 7 * kChunk + 6);
  ends.b_is_stalled = true;
  for (std::size_t border = 1; border < 9; ++border)
    round_trip(ends, local, 0, remote, border * kChunk - 9, 20);
  const std::uint64_t word = 0x1122334455667788;
  ASSERT_EQ(uct_ep_put_short(ends.endpoint, &word, sizeof word, remote.at(kChunk), remote.registered.key),
            UCS_OK);
  ASSERT_EQ(ends.flush(), UCS_OK);
  std::uint64_t landed = 0;
  remote.buffer.download(kChunk, std::as_writable_bytes(std::span(&landed, 1)));
  EXPECT_EQ(landed, word);
}

TEST_F(NicChunks, TakeAShortPutAcrossABorderAndAnAtomic) {
  Ends ends;
  Side remote(*ends.b, Memory::rocm_vmm, 2 * kChunk);
  const std::array<std::uint64_t, 2> words{5, 6};
  const uct_rkey_t key = remote.registered.key;
  ASSERT_EQ(ends.insist([&] {
    return uct_ep_put_short(ends.endpoint, &words, sizeof words, remote.at(kChunk - 8), key);
  }),
            UCS_OK);
  ASSERT_EQ(ends.flush(), UCS_OK);
  ASSERT_EQ(ends.insist([&] {
    return uct_ep_atomic64_post(ends.endpoint, UCT_ATOMIC_OP_ADD, 1, remote.at(kChunk), key);
  }),
            UCS_OK);
  ASSERT_EQ(ends.flush(), UCS_OK);
  std::array<std::uint64_t, 2> landed{};
  remote.buffer.download(kChunk - 8, std::as_writable_bytes(std::span(landed)));
  EXPECT_EQ(landed, (std::array<std::uint64_t, 2>{5, 7}));
}

TEST_F(NicChunks, MeetAPeerThatStages) {
  set("UCX_SKUA_ROUTES", "staged");
  UctSide stages(1);
  set("UCX_SKUA_ROUTES", "dmabuf,staged");
  Ends ends;
  Side chunks(ends.a, Memory::rocm_vmm, 2 * kChunk);
  Side plain(stages, Memory::rocm, 70'001);
  ends.endpoint = ends.a.connect(stages);
  const std::uint64_t direct = count(Counter::dmabuf_bytes);
  round_trip(ends, chunks, kChunk - 30'000, plain, 0, 70'001);
  EXPECT_EQ(count(Counter::dmabuf_bytes) - direct, 2 * 70'001);
}

TEST_F(NicChunks, RefuseARangeBeyondThemAndAStaleKey) {
  Ends ends;
  Side local(ends.a, Memory::host, 100);
  Side remote(*ends.b, Memory::rocm_vmm, 2 * kChunk);
  const uct_rkey_t key = remote.registered.key;
  Side gone(*ends.b, Memory::rocm_vmm, 2 * kChunk);
  gone.deregister();
  for (const auto& [address, bad] :
       {std::pair{remote.at(2 * kChunk - 50), key}, {gone.at(0), gone.registered.key}}) {
    EXPECT_EQ(ends.get(local.iov(0, 100), address, bad), UCS_ERR_INVALID_ADDR);
    EXPECT_EQ(ends.flush(), UCS_ERR_INVALID_ADDR);
    EXPECT_EQ(LogCapture::claim("the peer refused a get"), 1);
  }
  LogCapture::claim("refused a peer's get");
  round_trip(ends, local, 0, remote, kChunk - 50, 100);
}

TEST_F(NicChunks, GiveOutNoKeyOfAChunkThatWasReplaced) {
  Pages remote(3);
  Ends ends;
  Side local(ends.a, Memory::host, 100);
  const uct_rkey_t key = ends.b->add(remote.page(0), remote.size()).key;
  remote.replace(1);
  EXPECT_EQ(ends.put(local.iov(0, 100), remote.address(0), key), UCS_OK);
  EXPECT_EQ(ends.put(local.iov(0, 100), remote.address(1), key), UCS_ERR_INVALID_ADDR);
  EXPECT_EQ(ends.flush(), UCS_ERR_INVALID_ADDR);
  EXPECT_EQ(LogCapture::claim("the peer refused a put"), 1);
  LogCapture::claim("refused a peer's put");
}

TEST_F(NicChunks, APeerThatLeavesBeforeItAnswersFailsTheEndpoint) {
  set("UCX_SKUA_RESPONDER_THREAD", "n");
  Ends ends;
  Side local(ends.a, Memory::host, 100);
  const bench::Buffer remote(Memory::rocm_vmm, 2 * kChunk);
  const uct_rkey_t key = ends.b->add(remote.data(), remote.size()).key;
  ASSERT_EQ(ends.round_trip(), UCS_OK);
  const uct_iov_t iov = local.iov(0, 100);
  const auto address = reinterpret_cast<std::uint64_t>(remote.data());
  ends.b_is_stalled = true;
  ASSERT_EQ(uct_ep_get_zcopy(ends.endpoint, &iov, 1, address, key, nullptr), UCS_ERR_NO_RESOURCE);
  ends.idle(100ms);
  ends.b.reset();
  EXPECT_TRUE(ends.until([&] { return !ends.a.failures.empty(); }));
  LogCapture::claim("the peer has");
}

// The default model is a W7900, and the register is a word of the stand-in's.
TEST_F(NicChunks, AreFlushedFromTheHdpBeforeAMessageIsDelivered) {
  Ends ends;
  Side local(ends.a, Memory::host, 100);
  Side remote(*ends.b, Memory::rocm_vmm, 2 * kChunk);
  ASSERT_EQ(ends.put(local.iov(0, 100), remote.at(kChunk - 50), remote.registered.key), UCS_OK);
  hsa_amd_hdp_flush_t hdp{};
  ASSERT_EQ(HSA(hsa_agent_get_info)({md::classify(remote.buffer.data()).value().context},
                                    static_cast<hsa_agent_info_t>(HSA_AMD_AGENT_INFO_HDP_FLUSH), &hdp),
            HSA_STATUS_SUCCESS);
  std::optional<std::uint32_t> flushed;
  ends.b->on_message = [&](std::span<const std::byte>) { flushed = *hdp.HDP_MEM_FLUSH_CNTL; };
  *hdp.HDP_MEM_FLUSH_CNTL = 0;
  ASSERT_EQ(ends.signal(), UCS_OK);
  ASSERT_TRUE(ends.until([&] { return flushed.has_value(); }));
  EXPECT_EQ(flushed, 1U);
}

using ManyNicChunks = NicChunks;

TEST_F(ManyNicChunks, AreStagedFromThe1024thPartOn) {
  // The borders alternate, so each part is half a page.
  const Pages local(520);
  const Pages remote(521);
  Ends ends;
  Side host(ends.a, Memory::host, remote.size());
  const uct_iov_t iov = ends.a.add(local.page(0), local.size()).iov;
  const uct_rkey_t key = ends.b->add(remote.page(0), remote.size()).key;
  constexpr std::size_t kHalf = Pages::kSize / 2;
  host.buffer.write_pattern(1, 0, local.size());
  ASSERT_EQ(ends.put(host.iov(0, local.size()), remote.address(0) + kHalf, key), UCS_OK);
  remote.download(host.buffer);
  EXPECT_FALSE(host.buffer.check_pattern(1, kHalf, local.size()));

  const std::uint64_t direct = count(Counter::dmabuf_bytes);
  ASSERT_EQ(ends.get(iov, remote.address(0) + kHalf, key), UCS_OK);
  EXPECT_EQ(count(Counter::dmabuf_bytes) - direct, 1023 * kHalf);
  local.download(host.buffer);
  EXPECT_FALSE(host.buffer.check_pattern(1, 0, local.size()));
}

}  // namespace
}  // namespace skua::test
