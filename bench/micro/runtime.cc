// Questions to the GPU drivers: what a pointer is, which allocation holds it, and its dma-buf.
#include "md/gpu/vendors.h"
#include "micro/harness.h"

namespace skua::micro {
namespace {

constexpr std::size_t kSmallBuffer = std::size_t{64} << 10;

struct Classify {
  explicit Classify(Memory memory) : buffer(memory, kSmallBuffer) {}

  void operator()(State& state) const {
    const bool on_gpu = !is_host(buffer.memory());
    const std::byte* inside = buffer.data() + kSmallBuffer / 2;
    for (auto _ : state) expect(md::classify(inside).has_value() == on_gpu, "the pointer was misjudged");
  }

  Buffer buffer;
};

// The part of a cache hit that is the driver's.
struct BufferId {
  explicit BufferId(Memory memory) : buffer(memory, kSmallBuffer) {}

  void operator()(State& state) const {
    const md::Allocation allocation = allocation_of(buffer);
    const std::byte* start = buffer.data();
    for (auto _ : state) expect(allocation.runtime->allocation_id(start) == allocation.id, "the ID changed");
  }

  Buffer buffer;
};

// With the closing of the descriptor.
struct Export {
  Export(Memory memory, std::size_t size) : buffer(memory, size) {}

  void operator()(State& state) const {
    const md::Allocation allocation = allocation_of(buffer);
    must(allocation.runtime->prepare_for_rdma(allocation));
    for (auto _ : state)
      must(allocation.runtime->export_dmabuf(allocation, address_of(buffer), buffer.size()));
  }

  Buffer buffer;
};

}  // namespace

void add_runtime_benchmarks(std::span<const Gpu> gpus) {
  add_case<Classify>("classify/host", Memory::host);
  for (const Gpu& gpu : gpus) {
    const std::string_view vendor = name_of(gpu.memory);
    for (const std::string_view kind : {"", "-vmm", "-pool", "-managed", "-pinned"}) {
      if (kind == "-managed" && !gpu.runtime.has_managed_memory()) continue;
      const auto memory = bench::memory_named(fmt::format("{}{}", vendor, kind));
      if (!memory) continue;
      const std::string name = fmt::format("classify/{}", name_of(*memory));
      try {
        const Buffer trial(*memory, kSmallBuffer);
        add_case<Classify>(name, *memory);
      } catch (const std::runtime_error& error) {
        leave_out(name, error.what());  // not every driver has every kind
      }
    }
    add_case<BufferId>(fmt::format("buffer_id/{}", vendor), gpu.memory);
    if (gpu.device.exports_dmabuf == false) {
      leave_out(fmt::format("export/{}", vendor), "the driver exports no dma-bufs for this GPU");
      continue;
    }
    for (const std::size_t kib : {64, 2048, 65536})
      add_case<Export>(fmt::format("export/{}/{}K", vendor, kib), gpu.memory, kib << 10);
  }
}

}  // namespace skua::micro
