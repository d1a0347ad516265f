#include <gtest/gtest.h>

#include <cstring>

#include "gtest/support/completion.h"
#include "gtest/support/log_capture.h"
#include "gtest/support/sizes.h"
#include "gtest/tl/transfer/model_network.h"
#include "memory/pattern.h"

namespace skua::test {
namespace {

constexpr std::size_t kGuard = 64;
constexpr std::byte kUntouched{0xa5};

constexpr Route kRoutes[] = {Route::dmabuf, Route::staged, Route::relay, Route::ipc};

enum class Place { host, gpu, unexportable_gpu };

// Registered, between guard bytes.
struct Buffer {
  Buffer(ModelNode& node, Place place, std::size_t size) : length(size) {
    const md::MemoryKind kind = place == Place::gpu ? md::MemoryKind::device : md::MemoryKind::pool;
    if (place == Place::host) host.resize(length + 2 * kGuard);
    address = kGuard + (place == Place::host ? reinterpret_cast<std::uintptr_t>(host.data())
                                             : ModelGpu::get().map(length + 2 * kGuard, kind));
    std::ranges::fill(with_guards(), kUntouched);
    registration = *node.registry.add(reinterpret_cast<void*>(address), length, UCT_MD_MEM_ACCESS_ALL);
    access = *node.registry.access(*registration, address, length);
    key = *node.registry.key(*registration, nullptr, SIZE_MAX);
  }

  std::span<std::byte> with_guards() const {
    return {ModelGpu::get().bytes_at(address - kGuard, length + 2 * kGuard), length + 2 * kGuard};
  }
  std::span<std::byte> bytes() const { return with_guards().subspan(kGuard, length); }
  static bool untouched(std::span<const std::byte> part) {
    return std::ranges::count(part, kUntouched) == std::ssize(part);
  }
  bool holds(std::uint64_t seed) const {
    return !bench::check_pattern(bytes(), seed) && untouched(with_guards().first(kGuard)) &&
           untouched(with_guards().last(kGuard));
  }

  std::vector<std::byte> host;
  std::uintptr_t address;
  std::size_t length;
  md::Registration* registration;
  md::Access access;
  md::RemoteKey key{0};
};

enum class Form { put, get, packed_put, unpacked_get };

struct Operation {
  Operation(ModelLink& over, Form how, Place here, Place there, std::size_t length, std::uint64_t pattern = 1)
      : link(over),
        form(how),
        local(link.node, here, length),
        remote(link.other->node, there, length),
        seed(pattern) {
    bench::write_pattern((is_put() ? local : remote).bytes(), seed);
    // The bytes must be in place at this very moment, and the source is then free.
    completion.then = [this] {
      was_right = arrived();
      std::ranges::fill((is_put() ? local : remote).bytes(), std::byte{0});
    };
  }

  bool is_put() const { return form == Form::put || form == Form::packed_put; }
  bool arrived() const { return (is_put() ? remote : local).holds(seed); }

  ucs_status_t start() {
    transfer::Engine& engine = link.node.engine;
    const transfer::LocalBuffer here{local.address, local.length, local.access};
    const transfer::RemoteBuffer there = link.to(remote.address, remote.key);
    if (form == Form::put) return engine.put(here, there, &completion);
    if (form == Form::get) return engine.get(here, there, &completion);
    if (form == Form::unpacked_get)
      return engine.get_unpacked(unpack, &local, local.length, there, &completion);
    const ssize_t packed = engine.put_packed(pack, &local, there);
    return packed < 0 ? static_cast<ucs_status_t>(packed) : UCS_INPROGRESS;
  }

  static std::size_t pack(void* to, void* buffer) {
    const auto bytes = static_cast<Buffer*>(buffer)->bytes();
    std::memcpy(to, bytes.data(), bytes.size());
    return bytes.size();
  }
  static void unpack(void* buffer, const void* from, std::size_t length) {
    std::memcpy(static_cast<Buffer*>(buffer)->bytes().data(), from, length);
  }

  ModelLink& link;
  Form form;
  Buffer local;
  Buffer remote;
  std::uint64_t seed;
  Completion completion;
  bool was_right = false;
};

class Engine : public testing::TestWithParam<Route> {
 protected:
  ~Engine() override { LogCapture::claim("staging instead of zero-copy"); }

  Operation& start(ModelLink& link, Form form, std::size_t length) {
    Operation& operation =
        operations.emplace_back(link, form, Place::unexportable_gpu, Place::unexportable_gpu, length);
    EXPECT_EQ(operation.start(), UCS_INPROGRESS);
    return operation;
  }
  ucs_status_t outcome(const Operation& operation) {
    return network.run_until([&] { return operation.completion.done(); }) ? operation.completion.status
                                                                          : UCS_INPROGRESS;
  }
  bool succeeds(const Operation& operation) { return outcome(operation) == UCS_OK && operation.was_right; }

  LogCapture log;
  std::deque<Operation> operations;
  ModelNetwork network{GetParam(), 1};
  ModelNode& a = network.add_node(1024 * kKiB);
  ModelNode& b = network.add_node(1024 * kKiB);
  ModelLink& link = network.connect(a, b);
};

// Three nodes flood each other with random transfers through random pools, the least of two fragments.
void flood(Route route, std::uint64_t seed) {
  std::deque<Operation> operations;
  ModelNetwork network(route, seed);
  const auto below = [&](std::size_t limit) { return network.random() % limit; };
  ModelGpu::get().pinning_fails = below(8) == 0;
  std::vector<ModelNode*> nodes;
  while (nodes.size() < 3) {
    const std::size_t fragment = 16 * kKiB << below(3);
    nodes.push_back(
        &network.add_node(std::max(64 * kKiB, fragment * (below(2) == 0 ? 2 : 2 << below(6))), fragment));
  }
  std::vector<ModelLink*> links;
  for (std::size_t i = 0; i < 6; ++i) {
    links.push_back(&network.connect(*nodes[i % 3], *nodes[(i + 1 + i / 3) % 3], 1 + below(2) * below(20)));
  }

  while (operations.size() < 40) {
    const auto form = static_cast<Form>(below(4));
    const std::size_t length =
        1 + below(form >= Form::packed_put ? transfer::kMaxBuffered : std::size_t{2} << below(18));
    Operation& operation = operations.emplace_back(*links[below(6)], form, static_cast<Place>(below(3)),
                                                   static_cast<Place>(below(3)), length, network.random());
    ucs_status_t status = UCS_ERR_NO_RESOURCE;
    network.run_until(
        [&] { return status != UCS_ERR_NO_RESOURCE || (status = operation.start()) != UCS_ERR_NO_RESOURCE; });
    ASSERT_EQ(status, UCS_INPROGRESS);
    network.run_until([] { return false; }, below(2) * below(100));
  }
  ASSERT_TRUE(network.run_until([&] { return std::ranges::none_of(links, &ModelLink::has_transfers); }))
      << "deadlock";
  for (const Operation& operation : operations) {
    ASSERT_TRUE(operation.form == Form::packed_put ? operation.arrived() : operation.was_right);
    ASSERT_EQ(operation.completion.status, UCS_OK);
  }
  for (const ModelNode* node : nodes) ASSERT_FALSE(node->engine.has_work());
}

TEST(EngineProperty, RandomFloodsArriveWhole) {
  const LogCapture log;
  const std::uint64_t first = testing::GTEST_FLAG(random_seed) * std::uint64_t{1000};
  for (std::uint64_t seed = first; seed < first + 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    flood(kRoutes[seed % std::size(kRoutes)], seed);
  }
  LogCapture::claim("staging instead of zero-copy");
  EXPECT_EQ(LogCapture::claim("cannot pin staging memory"), 1);
}

TEST_P(Engine, CountsEachByteOnceAtTheInitiator) {
  const auto before = Counters::totals();
  ASSERT_TRUE(succeeds(start(link, Form::put, 300'001)));
  const auto gained = [&](Counter counter) {
    return Counters::totals()[static_cast<std::size_t>(counter)] - before[static_cast<std::size_t>(counter)];
  };
  const Route taken = GetParam() == Route::dmabuf ? Route::staged : GetParam();
  for (const Route route : {Route::dmabuf, Route::staged, Route::host, Route::ipc, Route::relay}) {
    EXPECT_EQ(gained(bytes_counter(route)), route == taken ? 300'001 : 0) << name_of(route);
  }
  EXPECT_EQ(gained(Counter::served_bytes), taken == Route::staged ? 300'001 : 0);
}

TEST_P(Engine, SmallCopiesShareABatch) {
  for (int i = 0; i < 32; ++i) start(link, Form::put, 8);
  for (int polls = 0; polls < 2; ++polls) a.engine.progress();
  EXPECT_EQ(ModelGpu::get().batches, 1);
  for (const Operation& operation : operations) EXPECT_TRUE(succeeds(operation));
}

TEST_P(Engine, NeighboursLeaveTheGpuInOneCopyAndArriveApart) {
  constexpr std::size_t kSlice = 37;
  constexpr std::size_t kSlices = 2000;
  const Buffer from(a, Place::unexportable_gpu, kSlices * kSlice);
  const Buffer to(b, Place::host, kSlices * kSlice);
  bench::write_pattern(from.bytes(), 9);
  constexpr int kPlenty = 1 << 20;
  ModelGpu::get().copies_until_failure = kPlenty;
  // All but the last byte of each slice, in bursts that overlap each other in time.
  for (std::size_t slice = 0; slice < kSlices; ++slice) {
    const std::size_t at = (slice ^ 5) * kSlice;
    ASSERT_EQ(
        a.engine.put({from.address + at, kSlice - 1, from.access}, link.to(to.address + at, to.key), nullptr),
        UCS_INPROGRESS);
    if (slice % 7 == 0) network.run_until([] { return false; }, network.random() % 20);
    if (slice % 500 == 499) {
      ASSERT_TRUE(network.run_until([&] { return !link.has_transfers(); }));
    }
  }
  ASSERT_EQ(link.origin.take_error(), UCS_OK);
  EXPECT_LT(kPlenty - ModelGpu::get().copies_until_failure, kSlices / 2);
  for (std::size_t at = 0; at < to.length; ++at) {
    ASSERT_EQ(to.bytes()[at], at % kSlice == kSlice - 1 ? kUntouched : from.bytes()[at]) << at;
  }
}

TEST_P(Engine, StalledPeersLeaveRoomForTheOthers) {
  for (int i = 0; i < 16; ++i) {
    ModelNode& deaf = network.add_node(64 * kKiB);
    deaf.stalled = true;
    start(network.connect(a, deaf), Form::get, 600 * kKiB);
    for (int polls = 0; polls < 10; ++polls) a.engine.progress();
  }
  EXPECT_TRUE(succeeds(start(link, Form::put, 600 * kKiB)));
}

TEST_P(Engine, ADeadPeersShareComesBack) {
  for (int i = 0; i < 300; ++i) {
    ModelNode& deaf = network.add_node(64 * kKiB);
    deaf.stalled = true;
    ModelLink& doomed = network.connect(a, deaf);
    const Operation& operation = start(doomed, Form::get, 200 * kKiB);
    a.engine.progress();
    ASSERT_EQ(doomed.has_fragments(), GetParam() != Route::ipc);
    a.engine.abandon(doomed, UCS_ERR_CONNECTION_RESET);
    ASSERT_TRUE(operation.completion.done() && operation.completion.status == UCS_ERR_CONNECTION_RESET);
  }
}

TEST_P(Engine, ASilentInitiatorLeavesRoomForTheOthersRequests) {
  for (int i = 0; i < 4; ++i) {
    ModelNode& node = network.add_node(4096 * kKiB);
    ModelLink& from = network.connect(node, b);
    from.other->moves_nothing = true;
    const Operation& put =
        operations.emplace_back(from, Form::put, Place::host, Place::unexportable_gpu, 2048 * kKiB);
    ASSERT_EQ(operations.back().start(), UCS_INPROGRESS);
    network.run_until([&] { return put.completion.done(); }, 5000);
  }
  EXPECT_TRUE(succeeds(start(link, Form::put, 600 * kKiB)));
}

TEST_P(Engine, ARefusalFailsOnlyItsTransferAndIsKeptForTheFlush) {
  Operation& stray = operations.emplace_back(link, Form::put, Place::host, Place::unexportable_gpu, 100);
  stray.remote.address += 1;
  const ucs_status_t started = stray.start();
  stray.remote.address -= 1;
  EXPECT_EQ(started == UCS_INPROGRESS ? outcome(stray) : started, UCS_ERR_INVALID_ADDR);
  EXPECT_TRUE(Buffer::untouched(stray.remote.with_guards()));
  EXPECT_EQ(LogCapture::claim("the peer refused a put of 100 bytes: 100 bytes at"), 1);
  LogCapture::claim("refused a peer's put");
  EXPECT_TRUE(succeeds(start(link, Form::put, 100)));
  EXPECT_TRUE(link.other->notices.empty());
  for (const ucs_status_t kept : {UCS_ERR_INVALID_ADDR, UCS_OK}) {
    EXPECT_EQ(link.origin.take_error(), kept);
  }
}

TEST_P(Engine, ACopyThatKeepsFailingFailsItsTransferAtBothEnds) {
  for (const Form form : {Form::put, Form::get}) {
    for (const bool here : {true, false}) {
      const Operation& doomed = start(link, form, 400 * kKiB);
      ModelGpu::get().broken_byte = (here ? doomed.local : doomed.remote).address + 300 * kKiB;
      ASSERT_EQ(outcome(doomed), UCS_ERR_IO_ERROR);
      ASSERT_TRUE(succeeds(start(link, form, 400 * kKiB)));
      ASSERT_EQ(std::exchange(link.other->notices, {}).size(), 1);
      ASSERT_GE(LogCapture::claim("the model GPU failed"), 1);
      LogCapture::claim("GPU failed to copy");
    }
  }
}

TEST_P(Engine, AFailedCopySparesTheOthersOfItsBatch) {
  ModelLink& other = network.connect(a, network.add_node(1024 * kKiB));
  for (int i = 0; i < 20; ++i) start(i == 7 ? link : other, Form::put, 5000);
  ModelGpu::get().broken_byte = operations[7].local.address;
  for (const Operation& operation : operations) EXPECT_EQ(succeeds(operation), &operation.link == &other);
  LogCapture::claim("GPU");
}

// The copy runs first or is refused, at whichever moment the memory goes.
TEST_P(Engine, NothingLandsAfterDeregistrationOrInNewMemory) {
  for (std::size_t steps = 0; steps < 200; ++steps) {
    const bool frees = steps % 2 == 0;
    const Operation& put = start(link, Form::put, 1000);
    network.run_until([] { return false; }, steps / 2);
    if (frees) {
      // As a driver does, before it frees.
      for (int copies = 0; copies < 100; ++copies) ModelGpu::get().run_one(network.random);
      ModelGpu::get().map(put.remote.with_guards().size(), md::MemoryKind::pool, put.remote.address - kGuard);
    } else {
      b.registry.remove(put.remote.registration, true);
    }
    const bool had_arrived = put.arrived();
    std::ranges::fill(put.remote.with_guards(), kUntouched);
    const ucs_status_t status = outcome(put);
    ASSERT_TRUE(status == UCS_ERR_INVALID_ADDR || (status == UCS_OK && (had_arrived || frees))) << steps;
    ASSERT_TRUE(Buffer::untouched(put.remote.with_guards())) << steps;
  }
  EXPECT_GT(LogCapture::claim("the peer refused a put"), 0);
  LogCapture::claim("refused a peer's put");
}

TEST_P(Engine, AFullGpuStagesAndSaysSoOnce) {
  ModelGpu::get().is_full = true;
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(succeeds(start(link, Form::get, 300 * kKiB)));
  EXPECT_EQ(LogCapture::claim("gives no relay pool"), GetParam() == Route::relay ? 1 : 0);
}

TEST_P(Engine, RefusesRepliesAndRequestsOutOfTurn) {
  const auto takes = [&](ModelLink& at, const transfer::Message& message) {
    std::array<std::byte, transfer::kMaxMessageSize> bytes{};
    return bool(at.node.engine.receive(at, {bytes.data(), encode(message, bytes)}));
  };
  start(link, Form::get, 100);
  a.engine.progress();
  EXPECT_FALSE(takes(link, {.tag = 77}));
  EXPECT_FALSE(takes(network.connect(a, b), {.tag = 0}));
  EXPECT_FALSE(takes(link, {.kind = transfer::Message::Kind::mapping, .status = UCS_ERR_IO_ERROR}));

  // One more may ask for a mapping.
  std::size_t taken = 0;
  while (taken < 5000 && takes(*link.other, {.kind = transfer::Message::Kind::read, .length = 1})) ++taken;
  EXPECT_EQ(taken, transfer::kMaxRequests + 1);
}

INSTANTIATE_TEST_SUITE_P(, Engine, testing::ValuesIn(kRoutes),
                         [](const auto& route) { return name_of(route.param); });

// The copies that a short put takes, after a long one ran at 40 GB/s. Empty if this thread was held up.
std::optional<std::size_t> copies_after_a_long_put(bool to_another_gpu) {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  std::deque<Operation> puts;
  ModelNetwork network(Route::ipc, 1);
  ModelNode& near = network.add_node(1024 * kKiB);
  ModelLink& link = network.connect(near, network.add_node(1024 * kKiB));
  Operation& large = puts.emplace_back(link, Form::put, Place::gpu, Place::gpu, 50'000'000);
  Operation& small = puts.emplace_back(link, Form::put, Place::gpu, Place::gpu, 1000);
  large.completion.then = [] {};  // checking its bytes could outlast the measurement
  if (to_another_gpu) link.local_peer()->directory->key(large.remote.key.token()).device = {1};

  const Clock::time_point start = Clock::now();
  large.start();
  while (ModelGpu::get().batches == 0) near.engine.progress();
  for (const auto end = Clock::now() + 1250us; Clock::now() < end;) continue;
  near.engine.progress();
  if (Clock::now() - start > 4ms) return std::nullopt;
  EXPECT_TRUE(network.run_until([&] { return large.completion.done(); }));
  small.start();
  EXPECT_TRUE(network.run_until([&] { return small.was_right; }));
  return ModelGpu::get().batches - 1;
}

TEST(ChoosePath, TellsABusyGpuFromALinkBetweenTwo) {
  for (const bool to_another_gpu : {false, true}) {
    std::optional<std::size_t> copies;
    for (int tries = 0; tries < 20 && !copies; ++tries) copies = copies_after_a_long_put(to_another_gpu);
    if (!copies) GTEST_SKIP() << "this machine never ran the test for 4 ms without a pause";
    EXPECT_EQ(copies, to_another_gpu ? 1 : 2);
  }
}

using SharedPool = Engine;

TEST_P(SharedPool, CancelledFragmentsStayAsideUntilThePeerHasReplied) {
  b.stalled = true;
  const Operation& cancelled = start(link, Form::get, 300 * kKiB);
  a.engine.progress();
  a.engine.cancel(link, link.origin, UCS_ERR_CANCELED);
  EXPECT_TRUE(cancelled.completion.done() && link.has_fragments());

  const Operation& other = start(network.connect(a, network.add_node(1024 * kKiB)), Form::put, 900 * kKiB);
  b.stalled = false;
  EXPECT_TRUE(succeeds(other));
  EXPECT_TRUE(network.run_until([&] { return !link.has_fragments(); }));
  EXPECT_TRUE(Buffer::untouched(cancelled.local.with_guards()));
}

TEST_P(SharedPool, AWindowOutsideThePoolIsRefused) {
  const Buffer buffer(b, Place::host, 100);
  for (const std::uint64_t window : {1024 * kKiB - 99, UINT64_MAX - 10}) {
    std::array<std::byte, transfer::kMaxMessageSize> bytes{};
    const transfer::Message write{
        transfer::Message::Kind::write, 0, 100, buffer.key.token(), buffer.address, {window}};
    ASSERT_TRUE(b.engine.receive(*link.other, {bytes.data(), encode(write, bytes)}));
    b.engine.progress();
    EXPECT_TRUE(Buffer::untouched(buffer.with_guards()));
  }
  LogCapture::claim("outside its sender's pool");
}

INSTANTIATE_TEST_SUITE_P(, SharedPool, testing::Values(Route::staged, Route::relay));

}  // namespace
}  // namespace skua::test
