// Puts between two transfer engines that share a pool, as on skua_shm, in one thread and with no wire
// between. On host memory, small ones show the engine's own cost.

#include <chrono>

#include "micro/harness.h"
#include "tl/transfer/engine.h"

namespace skua::micro {
namespace {

constexpr std::chrono::seconds kPatience{30};
constexpr unsigned kPollsPerClockRead = 1 << 16;

// A worker with one registered buffer, and its end of the link.
class Node final : public transfer::Link {
 public:
  Node(Memory memory, std::size_t size, const std::shared_ptr<transfer::HostPool>& pool)
      : buffer(memory, size),
        registry(staging_only(), nullptr),
        registration(*must(registry.add(buffer.data(), size, UCT_MD_MEM_ACCESS_ALL))),
        engine(registry, counters, {[pool] { return Result(transfer::WirePool{pool}); }, true}),
        peer{pool, nullptr} {}
  ~Node() override { engine.abandon(*this, UCS_ERR_CANCELED); }

  bool send(std::span<const std::byte> message) override {
    if (unread_ == sent_.size()) return false;
    sent_[unread_++].assign(message.begin(), message.end());
    return true;
  }
  transfer::LocalPeer* local_peer() override { return &peer; }

  void progress(Node& other) {
    for (const auto& message : std::span(other.sent_).first(std::exchange(other.unread_, 0)))
      must(engine.receive(*this, message));
    if (engine.has_work()) engine.progress();
  }

  Buffer buffer;
  Counters counters;
  md::Registry registry;
  md::Registration& registration;
  transfer::Engine engine;
  transfer::LocalPeer peer;
  transfer::Origin origin;

 private:
  static Settings staging_only() {
    Settings settings;
    settings.routes = {Route::staged};
    return settings;
  }

  std::array<std::vector<std::byte>, transfer::kMaxRequests> sent_;
  std::size_t unread_ = 0;
};

// An iteration is one put, and `window` of them start before the first is waited for.
class Put {
 public:
  Put(Memory memory, std::size_t size, std::size_t window)
      : size_(size),
        window_(window),
        pool_(must(transfer::HostPool::create(Settings::read().stage_bytes))),
        source_(memory, size * window, pool_),
        target_(memory, size * window, pool_),
        access_(
            must(source_.registry.access(source_.registration, address_of(source_.buffer), size * window))),
        key_(must(target_.registry.key(target_.registration, nullptr, SIZE_MAX))) {
    source_.peer.directory = must(target_.registry.directory());
    target_.peer.directory = must(source_.registry.directory());
    put_window();  // pins the pool and makes the queues
  }

  void operator()(State& state) {
    source_.buffer.write_pattern(++seed_);
    while (state.KeepRunningBatch(static_cast<std::int64_t>(window_))) put_window();
    if (const auto wrong = target_.buffer.check_pattern(seed_)) throw std::runtime_error(wrong->describe());
    state.SetBytesProcessed(state.iterations() * static_cast<std::int64_t>(size_));
  }

 private:
  void put_window() {
    completion_ = {[](uct_completion_t* /*self*/) {}, static_cast<int>(window_), UCS_OK};
    auto deadline = std::chrono::steady_clock::time_point::max();
    std::size_t started = 0;
    for (unsigned polls = 1; completion_.count != 0; ++polls) {
      while (started < window_ && start(started * size_)) ++started;
      source_.progress(target_);
      target_.progress(source_);
      if (polls % kPollsPerClockRead != 0) continue;
      const auto now = std::chrono::steady_clock::now();
      deadline = std::min(deadline, now + kPatience);
      expect(now < deadline, "a put did not complete");
    }
    expect(completion_.status == UCS_OK, "a put failed");
  }

  bool start(std::size_t offset) {
    const ucs_status_t status = source_.engine.put(
        {address_of(source_.buffer) + offset, size_, access_},
        {source_, source_.origin, address_of(target_.buffer) + offset, key_}, &completion_);
    expect(status == UCS_INPROGRESS || status == UCS_ERR_NO_RESOURCE, "a put was refused");
    return status == UCS_INPROGRESS;
  }

  std::size_t size_;
  std::size_t window_;
  uct_completion_t completion_{};  // outlives the engines, which cancel what an error has left
  std::shared_ptr<transfer::HostPool> pool_;
  Node source_;
  Node target_;
  md::Access access_;
  md::RemoteKey key_;
  std::uint64_t seed_ = 0;
};

void add_puts(Memory memory) {
  constexpr std::pair<std::size_t, std::size_t> kSizesAndWindows[] = {
      {8, 1}, {8, 64}, {64 << 10, 1}, {64 << 10, 64}, {1 << 20, 1}, {1 << 20, 16}, {16 << 20, 1}};
  for (const auto& [size, window] : kSizesAndWindows)
    add_case<Put>(fmt::format("staging/{}/{}/window:{}", name_of(memory), size, window), memory, size,
                  window);
}

}  // namespace

void add_staging_benchmarks(std::span<const Gpu> gpus) {
  add_puts(Memory::host);
  for (const Gpu& gpu : gpus) add_puts(gpu.memory);
}

}  // namespace skua::micro
