// The registration cache, on GPU buffers. The NIC does nothing, so these are skua's and the GPU driver's
// costs alone. The route is peer memory: by dma-buf a miss also pays for an export, and a hit is the same.
#include <algorithm>
#include <random>
#include <vector>

#include <uct/api/uct.h>
#include "md/registry/registry.h"
#include "micro/harness.h"

namespace skua::micro {
namespace {

constexpr std::size_t kEntryBytes = 256;
constexpr std::size_t kMostAllocations = 1000;  // beyond that, entries share them
constexpr std::uint64_t kRights = UCT_MD_MEM_ACCESS_ALL;

class IdleNic final : public md::Nic {
 public:
  using Registered = Result<std::unique_ptr<md::NicMemory>>;

  md::NicAnswers answers() const override { return {}; }
  Registered register_pointer(std::uintptr_t /*address*/, std::size_t /*length*/,
                              std::uint64_t /*rights*/) override {
    ++registrations;
    return std::make_unique<md::NicMemory>();
  }
  Registered register_dmabuf(const md::Dmabuf& /*dmabuf*/, std::uintptr_t address, std::size_t length,
                             std::uint64_t rights) override {
    return register_pointer(address, length, rights);
  }

  std::int64_t registrations = 0;
};

Settings peer_memory_only() {
  Settings settings;
  settings.routes = {Route::peermem};
  return settings;
}

// A registry that caches `capacity` entries, and `count` ranges for it, in a random order.
class Ranges {
 protected:
  Ranges(Memory memory, std::size_t capacity, std::size_t count)
      : registry_(peer_memory_only(), &nic_, {.entries = capacity}) {
    const std::size_t allocations = std::min(count, kMostAllocations);
    const std::size_t size = (count + allocations - 1) / allocations * kEntryBytes;
    for (std::size_t i = 0; i < allocations; ++i) buffers_.emplace_back(memory, size);
    for (std::size_t i = 0; i < count; ++i)
      starts_.push_back(buffers_[i % allocations].data() + i / allocations * kEntryBytes);
    std::ranges::shuffle(starts_, std::mt19937(1));
  }

  md::Registration* add(std::size_t index) {
    return must(registry_.add(starts_[index], kEntryBytes, kRights));
  }
  void add_and_remove(std::size_t index) { registry_.remove(add(index), false); }
  void fill_cache() {
    for (std::size_t index = 0; index < starts_.size(); ++index) add_and_remove(index);
  }

  // Times `step` on the first `visited` ranges in turn.
  template <class Step>
  void visit(State& state, std::size_t visited, bool misses, Step step) {
    const std::int64_t before = nic_.registrations;
    for (auto _ : state) {
      step(next_);
      if (++next_ == visited) next_ = 0;
    }
    expect(nic_.registrations - before == (misses ? state.iterations() : 0),
           misses ? "a miss was a hit" : "a hit was a miss");
  }

  std::vector<Buffer> buffers_;
  std::vector<std::byte*> starts_;
  IdleNic nic_;
  md::Registry registry_;
  std::size_t next_ = 0;
};

// What every transfer pays: the keys of a registration that UCP holds, after a check of the buffer's ID.
class Use : Ranges {
 public:
  Use(Memory memory, std::size_t entries, std::size_t visited)
      : Ranges(memory, entries, entries), visited_(visited) {
    for (std::size_t index = 0; index < entries; ++index) held_.push_back(add(index));
  }

  void operator()(State& state) {
    visit(state, visited_, false, [&](std::size_t index) {
      const auto address = reinterpret_cast<std::uintptr_t>(starts_[index]);
      const auto access = registry_.access(*held_[index], address, kEntryBytes);
      expect(access && access->direct, "the buffer is not zero-copy");
    });
  }

 private:
  std::size_t visited_;
  std::vector<md::Registration*> held_;
};

// A range that nobody holds is registered again, after the same check, and given back.
class Hit : Ranges {
 public:
  Hit(Memory memory, std::size_t entries, std::size_t visited)
      : Ranges(memory, entries, entries), visited_(visited) {
    fill_cache();
  }

  void operator()(State& state) {
    visit(state, visited_, false, [&](std::size_t index) { add_and_remove(index); });
  }

 private:
  std::size_t visited_;
};

// One range more than fit, so that each is the one that was evicted last.
class Miss : Ranges {
 public:
  Miss(Memory memory, std::size_t entries) : Ranges(memory, entries, entries + 1) { fill_cache(); }

  void operator()(State& state) {
    visit(state, starts_.size(), true, [&](std::size_t index) { add_and_remove(index); });
  }
};

}  // namespace

void add_cache_benchmarks(std::span<const Gpu> gpus) {
  benchmark::AddCustomContext("cache", "with a NIC that does nothing");
  for (const Gpu& gpu : gpus) {
    const std::string_view vendor = name_of(gpu.memory);
    if (gpu.device.supports_rdma == false) {
      leave_out(fmt::format("cache/{}", vendor), "this GPU has no GPUDirect RDMA, so nothing is cached");
      continue;
    }
    for (const std::size_t entries : {10, 1000, 100000}) {
      const auto name = [&](const char* what) {
        return fmt::format("cache/{}/{}/{}", vendor, what, entries);
      };
      add_case<Use>(name("use_one"), gpu.memory, entries, 1);
      add_case<Use>(name("use_all"), gpu.memory, entries, entries);
      add_case<Hit>(name("hit_one"), gpu.memory, entries, 1);
      add_case<Hit>(name("hit_all"), gpu.memory, entries, entries);
      add_case<Miss>(name("miss"), gpu.memory, entries);
    }
  }
}

}  // namespace skua::micro
