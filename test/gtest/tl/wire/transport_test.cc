#include <poll.h>

#include <cstring>
#include <deque>

#include "gtest/support/log_capture.h"
#include "gtest/tl/wire/uct_pair.h"
#include "sim/control.h"

// What UCT promises of a transport.
namespace skua::test {
namespace {

std::size_t pack_bytes(void* to, void* from) {
  const auto& bytes = *static_cast<std::span<const std::byte>*>(from);
  std::ranges::copy(bytes, static_cast<std::byte*>(to));
  return bytes.size();
}

class Transport : public testing::Test, protected LogCapture, protected UctPair {
 protected:
  ~Transport() override { LogCapture::claim("staging instead of zero-copy"); }
};

std::vector<Memory> memories_here() {
  std::vector<Memory> all{Memory::host,         Memory::cuda,      Memory::cuda_vmm,
                          Memory::cuda_managed, Memory::cuda_pool, Memory::rocm};
  std::erase_if(all, [](Memory memory) { return bench::device_count(memory) == 0; });
  return all;
}

TEST_F(Transport, PutsAndGetsBetweenEveryPairOfMemories) {
  std::uint64_t seed = 0;
  for (const Memory here : memories_here()) {
    for (const Memory there : memories_here()) {
      for (const std::size_t length : {std::size_t{1}, std::size_t{4099}, std::size_t{300'001}}) {
        SCOPED_TRACE(testing::Message() << name_of(here) << " and " << name_of(there) << ", " << length);
        Guarded local(here, length);
        Guarded remote(there, length);
        const auto ours = a.add(local);
        const auto theirs = b->add(remote);
        local.write(++seed);
        ASSERT_EQ(put(ours.iov, remote.address(), theirs.key), UCS_OK);
        ASSERT_TRUE(remote.holds(seed));
        remote.write(++seed);
        ASSERT_EQ(get(ours.iov, remote.address(), theirs.key), UCS_OK);
        ASSERT_TRUE(local.holds(seed));
        a.remove(ours.iov.memh);
        b->remove(theirs.iov.memh);
      }
    }
  }
}

TEST_F(Transport, ShortAndBufferedFormsReachEveryMemory) {
  for (const Memory there : memories_here()) {
    SCOPED_TRACE(name_of(there));
    const std::size_t brief = a.attributes.cap.put.max_short;
    const std::size_t length = std::min(a.attributes.cap.put.max_bcopy, a.attributes.cap.get.max_bcopy);
    Guarded& local = buffer(Memory::host, length);
    Guarded& remote = buffer(there, length);
    const uct_rkey_t key = b->add(remote).key;
    local.write(1);
    std::span<const std::byte> rest(local.data() + brief, length - brief);
    ASSERT_EQ(insist([&] { return uct_ep_put_short(endpoint, local.data(), brief, remote.address(), key); }),
              UCS_OK);
    ASSERT_EQ(
        insist([&] { return uct_ep_put_bcopy(endpoint, pack_bytes, &rest, remote.address() + brief, key); }),
        UCS_OK);
    local.clear();
    ASSERT_EQ(flush(), UCS_OK);
    ASSERT_TRUE(remote.holds(1));

    const auto unpack = [](void* to, const void* from, std::size_t size) { std::memcpy(to, from, size); };
    ASSERT_EQ(finish([&](Completion* done) {
                return uct_ep_get_bcopy(endpoint, unpack, local.data(), length, remote.address(), key, done);
              }),
              UCS_OK);
    ASSERT_TRUE(local.holds(1));
  }
}

// Message n has the pattern n, and a length and form that follow from n.
struct Sender : uct_pending_req_t {
  static std::size_t length_of(std::uint64_t n, const uct_iface_attr_t& limits) {
    return 8 + n * 7919 % ((n % 3 == 2 ? limits.cap.am.max_bcopy : limits.cap.am.max_short) - 7);
  }

  ucs_status_t send() const {
    std::vector<std::byte> bytes(length_of(number, *limits));
    bench::write_pattern(bytes, number);
    std::span<const std::byte> all(bytes);
    std::uint64_t header = 0;
    std::memcpy(&header, bytes.data(), sizeof header);
    const uct_iov_t parts[] = {{bytes.data(), 3, nullptr, 0, 1},
                               {bytes.data() + 3, bytes.size() - 3, nullptr, 0, 1}};
    if (number % 3 == 0)
      return uct_ep_am_short(endpoint, UctSide::kMessageId, header, bytes.data() + 8, bytes.size() - 8);
    if (number % 3 == 1) return uct_ep_am_short_iov(endpoint, UctSide::kMessageId, parts, 2);
    return static_cast<ucs_status_t>(
        std::min<ssize_t>(0, uct_ep_am_bcopy(endpoint, UctSide::kMessageId, pack_bytes, &all, 0)));
  }

  uct_ep_h endpoint;
  const uct_iface_attr_t* limits;
  std::uint64_t number;
};

TEST_F(Transport, MessagesKeepTheirOrderThroughThePendingQueue) {
  constexpr std::uint64_t kCount = 1500;
  std::uint64_t received = 0;
  b->on_message = [&](std::span<const std::byte> bytes) {
    EXPECT_EQ(bytes.size(), Sender::length_of(received, a.attributes));
    EXPECT_FALSE(bench::check_pattern(bytes, received++));
  };
  std::deque<Sender> senders;
  std::size_t queued = 0;
  // The peer's responder may keep up with a slow sender, until it holds all that it may.
  for (std::uint64_t n = 0; n < kCount || (queued == 0 && n < 100 * kCount); ++n) {
    Sender& sender = senders.emplace_back(Sender{{}, endpoint, &a.attributes, n});
    sender.func = [](uct_pending_req_t* request) { return static_cast<Sender*>(request)->send(); };
    if (n < kCount && n % 300 == 299) uct_worker_progress(b->worker);
    if (sender.send() == UCS_OK) continue;
    ASSERT_EQ(uct_ep_pending_add(endpoint, &sender, 0), UCS_OK);
    ++queued;
  }
  EXPECT_GT(queued, 0);
  EXPECT_TRUE(until([&] { return received == senders.size(); }));
}

// UCP asks only the interfaces whether a worker is flushed, also while its own requests are queued.
TEST_F(Transport, AnInterfaceFlushWaitsForThePendingQueue) {
  b->on_message = [](std::span<const std::byte>) {};
  for (const char* cause : {"connecting", "no room"}) {
    SCOPED_TRACE(cause);
    Sender sender{{}, endpoint, &a.attributes, 0};
    sender.func = [](uct_pending_req_t* request) {
      const ucs_status_t status = static_cast<Sender*>(request)->send();
      if (status == UCS_OK) request->func = nullptr;
      return status;
    };
    while (sender.send() == UCS_OK) continue;
    ASSERT_EQ(uct_ep_pending_add(endpoint, &sender, 0), UCS_OK);
    EXPECT_TRUE(until([&] { return uct_iface_flush(a.interface, 0, nullptr) == UCS_OK; }));
    EXPECT_EQ(sender.func, nullptr);
    uct_ep_pending_purge(endpoint, nullptr, nullptr);
  }
}

TEST_F(Transport, NothingOvertakesAStagedPutAfterAFence) {
  Guarded& local = buffer(gpu_memory(), 3 * kMiB);
  Guarded& remote = buffer(staged_memory(), local.size());
  const uct_iov_t from = a.add(local).iov;
  const uct_rkey_t key = b->add(remote).key;
  for (std::uint64_t seed = 1; seed <= 2; ++seed) {
    bool signalled = false;
    b->on_message = [&](std::span<const std::byte>) {
      EXPECT_TRUE(remote.holds(seed));
      signalled = true;
    };
    local.write(seed);
    ASSERT_EQ(insist([&] { return uct_ep_put_zcopy(endpoint, &from, 1, remote.address(), key, nullptr); }),
              UCS_INPROGRESS);
    ASSERT_EQ(seed == 1 ? uct_ep_fence(endpoint, 0) : uct_iface_fence(a.interface, 0), UCS_OK);
    ASSERT_EQ(signal(), UCS_OK);
    ASSERT_TRUE(until([&] { return signalled; }));
  }
}

using FailedPut = Transport;

// A rendezvous says "done" in this way, and the receiver would take a buffer without its bytes.
TEST_F(FailedPut, HoldsBackTheMessageBehindItsFence) {
  sim::Control* sim = sim::control();
  if (sim == nullptr) GTEST_SKIP() << "only a simulated driver fails on demand";
  Guarded& local = buffer(Memory::host, 100'000);
  Guarded& remote = buffer(staged_memory(), local.size());
  const uct_iov_t from = a.add(local).iov;
  const uct_rkey_t key = b->add(remote).key;
  ASSERT_EQ(put(from, remote.address(), key), UCS_OK);
  b->on_message = [](std::span<const std::byte>) { ADD_FAILURE() << "the message has arrived"; };
  sim->fail("async:1+");
  EXPECT_EQ(uct_ep_put_zcopy(endpoint, &from, 1, remote.address(), key, nullptr), UCS_INPROGRESS);
  EXPECT_EQ(uct_ep_fence(endpoint, 0), UCS_OK);
  EXPECT_EQ(signal(), UCS_ERR_IO_ERROR);
  sim->fail("");
  EXPECT_EQ(a.failures.size(), 1);
  EXPECT_GT(LogCapture::claim("skua"), 0);
}

TEST_F(Transport, AnInterfaceFlushWaitsForStagedBytes) {
  Guarded& local = buffer(Memory::host, kMiB);
  Guarded& remote = buffer(staged_memory(), kMiB);
  const uct_iov_t from = a.add(local).iov;
  const uct_rkey_t key = b->add(remote).key;
  local.write(1);
  insist([&] { return uct_ep_put_zcopy(endpoint, &from, 1, remote.address(), key, nullptr); });
  ASSERT_TRUE(until([&] { return uct_iface_flush(a.interface, 0, nullptr) == UCS_OK; }));
  EXPECT_TRUE(remote.holds(1));
}

TEST_F(Transport, OldHandlesReachTheMemoryThatNowLiesBehindThem) {
  std::optional<Guarded> local(std::in_place, gpu_memory(), kMiB);
  std::optional<Guarded> remote(std::in_place, gpu_memory(), kMiB);
  const uct_iov_t from = a.add(*local).iov;
  const uct_iov_t to = b->add(*remote).iov;
  for (std::uint64_t seed = 1; seed <= 3; ++seed) {
    local.emplace(gpu_memory(), kMiB);
    remote.emplace(gpu_memory(), kMiB);
    if (local->data() != from.buffer || remote->data() != to.buffer)
      GTEST_SKIP() << "the driver gave new addresses";
    local->write(seed);
    ASSERT_EQ(put(from, remote->address(), b->key_of(to.memh)), UCS_OK);
    ASSERT_TRUE(remote->holds(seed));
  }
}

TEST_F(Transport, AStagedTargetRefusesWhatWasNotRegistered) {
  Guarded& local = buffer(Memory::host, 1000);
  Guarded& remote = buffer(staged_memory(), 1000);
  const uct_iov_t from = a.add(local).iov;
  const auto whole = b->add(remote);
  local.write(1);
  EXPECT_EQ(put(from, remote.address() + 1, whole.key), UCS_ERR_INVALID_ADDR);
  EXPECT_EQ(put(from, remote.address(), b->add(remote, UCT_MD_MEM_ACCESS_REMOTE_GET).key), UCS_ERR_REJECTED);
  b->remove(whole.iov.memh);
  EXPECT_EQ(get(from, remote.address(), whole.key), UCS_ERR_INVALID_ADDR);
  EXPECT_EQ(finish([&](Completion* done) { return uct_ep_flush(endpoint, UCT_FLUSH_FLAG_REMOTE, done); }),
            UCS_OK);
  EXPECT_EQ(flush(), UCS_ERR_INVALID_ADDR);
  insist([&] { return uct_ep_put_short(endpoint, local.data(), 8, remote.address(), whole.key); });
  EXPECT_EQ(flush(), UCS_ERR_INVALID_ADDR);
  EXPECT_TRUE(remote.is_blank() && local.holds(1));
  EXPECT_EQ(LogCapture::claim("the peer refused"), 4);
  LogCapture::claim("refused a peer's");
  EXPECT_EQ(put(from, remote.address(), b->add(remote).key), UCS_OK);
}

// UCP's flush of a worker takes an error from the first answer only.
TEST_F(Transport, AnInterfaceFlushReportsAPutThatFailsWhileItIsAsked) {
  sim::Control* sim = sim::control();
  if (sim == nullptr) GTEST_SKIP() << "only a simulated driver fails on demand";
  Guarded& remote = buffer(staged_memory(), 1000);
  const uct_rkey_t key = b->add(remote).key;
  const auto put_and_flush = [&] {
    insist([&] { return uct_ep_put_short(endpoint, &key, 7, remote.address(), key); });
    return uct_iface_flush(a.interface, 0, nullptr);
  };
  put_and_flush();
  ASSERT_EQ(flush(), UCS_OK);
  sim->fail("cuMemcpy*,cuStream*Op*,cuLaunch*,hsa_amd_memory_async_copy*,hsa_memory_copy");
  // The wait is bounded, and this machine may be slow. A late error must still come, and only once.
  ucs_status_t first_answer = UCS_INPROGRESS;
  for (int tries = 0; tries < 50 && first_answer == UCS_INPROGRESS; ++tries) {
    first_answer = put_and_flush();
    int errors = UCS_STATUS_IS_ERR(first_answer) ? 1 : 0;
    EXPECT_TRUE(until([&] {
      const ucs_status_t answer = uct_iface_flush(a.interface, 0, nullptr);
      errors += UCS_STATUS_IS_ERR(answer) ? 1 : 0;
      return answer == UCS_OK;
    }));
    EXPECT_EQ(errors, 1) << "in try " << tries;
  }
  // No wait could have been enough if an endpoint's flush, which has no bound, takes longer each time.
  auto quickest = std::chrono::steady_clock::duration::max();
  b_is_stalled = true;
  for (int tries = 0; tries < 10 && first_answer == UCS_INPROGRESS; ++tries) {
    const auto start = std::chrono::steady_clock::now();
    insist([&] { return uct_ep_put_short(endpoint, &key, 7, remote.address(), key); });
    EXPECT_TRUE(UCS_STATUS_IS_ERR(flush()));
    quickest = std::min(quickest, std::chrono::steady_clock::now() - start);
  }
  sim->fail("");
  EXPECT_GE(LogCapture::claim("the peer refused a put"), 1);
  LogCapture::claim("");
  if (first_answer == UCS_INPROGRESS && quickest > 25ms)
    GTEST_SKIP() << "no error was lost, but here a put takes " << quickest / 1ms << " ms to fail";
  EXPECT_TRUE(UCS_STATUS_IS_ERR(first_answer));
}

template <class Word>
void check_atomics(UctPair& pair, Memory memory) {
  bench::Buffer words(memory, 3 * sizeof(Word));
  words.fill(std::byte{0x0f});
  const auto address = reinterpret_cast<std::uint64_t>(words.data()) + sizeof(Word);
  const uct_rkey_t key = pair.b->add(words.data(), words.size()).key;
  uct_ep_h endpoint = pair.endpoint;
  const auto post = [&](uct_atomic_op_t operation, Word value) {
    return pair.insist([&] {
      return sizeof(Word) == 4 ? uct_ep_atomic32_post(endpoint, operation, value, address, key)
                               : uct_ep_atomic64_post(endpoint, operation, value, address, key);
    });
  };
  const auto fetch = [&](uct_atomic_op_t operation, Word value, Word compare = 0) {
    Word old = 0;
    EXPECT_EQ(UCS_OK, pair.finish([&](Completion* done) {
      if constexpr (sizeof(Word) == 4) {
        return operation == UCT_ATOMIC_OP_CSWAP
                   ? uct_ep_atomic_cswap32(endpoint, compare, value, address, key, &old, done)
                   : uct_ep_atomic32_fetch(endpoint, operation, value, &old, address, key, done);
      } else {
        return operation == UCT_ATOMIC_OP_CSWAP
                   ? uct_ep_atomic_cswap64(endpoint, compare, value, address, key, &old, done)
                   : uct_ep_atomic64_fetch(endpoint, operation, value, &old, address, key, done);
      }
    }));
    return old;
  };
  constexpr Word kAll = ~Word{0};
  EXPECT_EQ(fetch(UCT_ATOMIC_OP_SWAP, kAll), kAll / 0xff * 0x0f);
  for (int i = 0; i < 20; ++i) EXPECT_EQ(post(UCT_ATOMIC_OP_ADD, 2), UCS_OK);
  EXPECT_EQ(fetch(UCT_ATOMIC_OP_ADD, 1), 39);
  EXPECT_EQ(fetch(UCT_ATOMIC_OP_OR, 0x0c), 40);
  EXPECT_EQ(fetch(UCT_ATOMIC_OP_AND, 0x0f), 0x2c);
  EXPECT_EQ(fetch(UCT_ATOMIC_OP_XOR, 0x05), 0x0c);
  EXPECT_EQ(fetch(UCT_ATOMIC_OP_CSWAP, 1, 8), 9);
  EXPECT_EQ(fetch(UCT_ATOMIC_OP_CSWAP, 6, 9), 9);
  for (const auto operation : {UCT_ATOMIC_OP_OR, UCT_ATOMIC_OP_XOR}) EXPECT_EQ(post(operation, 3), UCS_OK);
  EXPECT_EQ(fetch(UCT_ATOMIC_OP_ADD, 0), 4);
  EXPECT_FALSE(words.check_fill(std::byte{0x0f}, 0, sizeof(Word)));
  EXPECT_FALSE(words.check_fill(std::byte{0x0f}, 2 * sizeof(Word), sizeof(Word)));
  // UCP aborts if starting an atomic fails.
  EXPECT_EQ(uct_ep_atomic32_post(endpoint, UCT_ATOMIC_OP_ADD, 1, address + 1, key), UCS_OK);
  EXPECT_EQ(pair.flush(), UCS_ERR_INVALID_ADDR);
  EXPECT_GE(LogCapture::claim("not aligned"), 1);
}

TEST_F(Transport, EveryAtomicWorksOnEveryMemory) {
  for (const Memory memory : memories_here()) {
    SCOPED_TRACE(name_of(memory));
    check_atomics<std::uint32_t>(*this, memory);
    check_atomics<std::uint64_t>(*this, memory);
  }
}

TEST_F(Transport, CancellingCompletesWhatIsInFlightAndSparesOtherEndpoints) {
  Guarded& local = buffer(staged_memory(), 20 * kMiB);
  Guarded& remote = buffer(staged_memory(), local.size());
  const uct_iov_t to = a.add(local).iov;
  const uct_rkey_t key = b->add(remote).key;
  Completion& doomed = completions.emplace_back();
  ASSERT_EQ(insist([&] { return uct_ep_get_zcopy(endpoint, &to, 1, remote.address(), key, &doomed); }),
            UCS_INPROGRESS);
  uct_worker_progress(a.worker);
  EXPECT_EQ(finish([&](Completion* done) { return uct_ep_flush(endpoint, UCT_FLUSH_FLAG_CANCEL, done); }),
            UCS_OK);
  EXPECT_TRUE(doomed.done() && doomed.status == UCS_ERR_CANCELED);
  a.destroy(std::exchange(endpoint, a.connect(*b)));

  Guarded& other = buffer(Memory::host, kMiB);
  Guarded& copy = buffer(staged_memory(), kMiB);
  other.write(1);
  ASSERT_EQ(put(a.add(other).iov, copy.address(), b->add(copy).key), UCS_OK);
  EXPECT_TRUE(copy.holds(1));
  EXPECT_TRUE(a.failures.empty());
}

TEST_F(Transport, AMessageWakesASleepingReceiver) {
  int received = 0;
  b->on_message = [&](std::span<const std::byte>) { ++received; };
  pollfd event{-1, POLLIN, 0};
  ASSERT_EQ(uct_iface_event_fd_get(b->interface, &event.fd), UCS_OK);
  for (int round = 1; round <= 3; ++round) {
    ASSERT_TRUE(until([&] {
      return uct_iface_event_arm(b->interface, UCT_EVENT_RECV) == UCS_OK && poll(&event, 1, 0) == 0;
    }));
    bool sent = false;
    ASSERT_TRUE(eventually([&] { return uct_worker_progress(a.worker); },
                           [&] {
                             sent = sent ||
                                    uct_ep_am_short(endpoint, UctSide::kMessageId, 0, nullptr, 0) == UCS_OK;
                             return sent && poll(&event, 1, 0) == 1;
                           }));
    ASSERT_TRUE(until([&] { return received == round; }));
  }
}

TEST_F(Transport, APeerThatHasClosedFailsTheNextOperation) {
  b->on_message = [](std::span<const std::byte>) {};
  ASSERT_EQ(signal(), UCS_OK);
  until([] { return false; }, 50ms);
  b.reset();
  until([] { return false; }, 50ms);
  EXPECT_TRUE(a.failures.empty());
  EXPECT_TRUE(until([&] { return signal(), !a.failures.empty(); }));
  EXPECT_LT(signal(), 0);
  EXPECT_EQ(a.failures.size(), 1);
  LogCapture::claim(wire_name());
}

TEST_F(Transport, RefusesOversizedMessagesAndForeignAddresses) {
  const std::vector<std::byte> payload(a.attributes.cap.am.max_short);
  EXPECT_EQ(insist([&] {
              return uct_ep_am_short(endpoint, UctSide::kMessageId, 0, payload.data(), payload.size());
            }),
            UCS_ERR_INVALID_PARAM);
  EXPECT_EQ(LogCapture::claim("more than"), 1);
  std::ranges::fill(b->address, std::byte{0xee});
  EXPECT_THROW(a.connect(*b), std::runtime_error);
  EXPECT_EQ(LogCapture::claim("skua"), 1);
}

}  // namespace
}  // namespace skua::test
