// Compares the ways in which a CUDA copy queue can work, with two processes on one GPU.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <optional>
#include <vector>

#include "gpu/cuda_application.h"
#include "md/cuda/queue.h"
#include "md/gpu/blocking_copier.h"

namespace skua::test {
namespace {

using md::Direction;
using md::cuda::Strategy;

constexpr std::size_t kRingBytes = std::size_t{32} << 20;
constexpr std::size_t kBatchesInFlight = 8;
constexpr std::size_t kSizes[] = {1,     8,     32,    255,    1024,   8192,   16384,
                                  24576, 32768, 65536, 131072, 262144, 524288, 2 << 20};

struct Named {
  const char* name;
  Strategy strategy;
};

constexpr Named kStrategies[] = {
    {"default", {}},
    {"rows", {.max_word_bytes = 0, .max_row_copies = 64, .always_rows = true}},
    {"plain", {.max_word_bytes = 0, .max_row_bytes = 0}},
    {"no batch", {.max_word_bytes = 0, .max_row_bytes = 0, .batch_call = false}},
    {"no watch", {.max_watched_bytes = 0}},
    {"no kernel", {.kernel = false}},
    {"events", {.flag = false}},
    {"shared fences", {.shares_fences = true}},
};

struct Shared {
  alignas(4096) std::byte ring[kRingBytes];
  alignas(128) std::atomic<std::uint64_t> arrived;
  alignas(128) std::atomic<std::uint64_t> turn;
  alignas(128) std::atomic<std::uint64_t> filled;
  alignas(128) std::atomic<std::uint64_t> drained;
  std::atomic<bool> failed;
};

template <class T>
T&& must(T&& result) {
  if (!result) throw std::runtime_error(result.error().message);
  return std::forward<T>(result);
}

double now_us() {
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

class Rank {
 public:
  Rank(Shared& shared, bool first) : shared_(shared), first_(first) {
    CUcontext context = nullptr;
    cuda_.require(cuda_.cuDevicePrimaryCtxRetain(&context, 0));
    cuda_.require(cuda_.cuCtxSetCurrent(context));
    cuda_.require(cuda_.cuMemAlloc(&device_, kRingBytes));
    cuda_.require(cuda_.cuMemHostRegister(shared.ring, kRingBytes, CU_MEMHOSTREGISTER_PORTABLE));
    const auto resources = std::make_shared<md::cuda::Resources>(
        cuda_, *must(md::cuda::Context::identify(cuda_, context)), false);
    must(resources->kernel.load(resources->gate));
    for (const Named& named : kStrategies) {
      const auto open = [&](Direction direction) {
        return Lane{std::move(*must(md::cuda::create_queue(resources, direction, named.strategy)))};
      };
      ways_.push_back({open(Direction::to_device), open(Direction::to_host)});
    }
  }

  void run() {
    table("one copy to the device, us", [&](Way& way, std::size_t size) { return alone(way.in, size); });
    table("one copy to the host, us", [&](Way& way, std::size_t size) { return alone(way.out, size); });
    table("ping-pong, us one way", [&](Way& way, std::size_t size) { return ping_pong(way, size, 1000); });
    for (const std::size_t batch : {1, 4, 16, 64}) {
      table(fmt::format("streaming in batches of {}, us a copy", batch), [&](Way& way, std::size_t size) {
        const std::size_t count = std::clamp<std::size_t>((std::size_t{128} << 20) / size / batch, 4, 200);
        return stream(way, size, batch, count) / static_cast<double>(count * batch);
      });
    }
    table("1 MiB (or 16 pieces, or one) from process to process in pieces of this size, us",
          [&](Way& way, std::size_t size) {
            constexpr int kRounds = 50;
            double total = 0;
            for (int round = 0; round < kRounds; ++round) {
              total += stream(way, size, 1, std::clamp<std::size_t>((std::size_t{1} << 20) / size, 1, 16));
            }
            return total / kRounds;
          });
    if (!cuda_.runs_kernels()) return;
    std::optional<BusyKernel> kernel;
    if (first_) kernel.emplace(cuda_, 20);
    table("one copy to the device beside a kernel, us",
          [&](Way& way, std::size_t size) { return alone(way.in, size); });
    table("ping-pong beside a kernel, us one way",
          [&](Way& way, std::size_t size) { return ping_pong(way, size, 20); });
  }

 private:
  struct Lane {
    std::unique_ptr<md::CopyQueue> queue;
    std::uint64_t submitted = 0;
  };
  struct Way {
    Lane in;
    Lane out;
  };

  template <class Measure>
  void table(const std::string& title, Measure measure) {
    std::string text = fmt::format("\n{}\n{:>8}", title, "bytes");
    for (const Named& named : kStrategies) text += fmt::format("{:>10}", named.name);
    for (const std::size_t size : kSizes) {
      text += fmt::format("\n{:8}", size);
      for (Way& way : ways_) {
        barrier();
        text += fmt::format("{:10.2f}", measure(way, size));
      }
    }
    if (first_) std::puts(text.c_str());
  }

  void await(const std::atomic<std::uint64_t>& counter, std::uint64_t value) const {
    while (counter < value) check_peer();
  }

  void check_peer() const {
    if (shared_.failed) throw std::runtime_error("the other process failed");
  }

  void barrier() {
    ++shared_.arrived;
    await(shared_.arrived, barriers_ += 2);
  }

  void submit(Lane& lane, std::size_t size, std::size_t count = 1) {
    const std::size_t stride = (size + 511) / 256 * 256;  // apart, as messages are
    std::array<md::Copy, md::CopyQueue::kMaxBatch> batch;
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t offset = (lane.submitted * count + i) % (kRingBytes / stride) * stride;
      batch[i] = {shared_.ring + offset, reinterpret_cast<std::uintptr_t>(shared_.ring + offset),
                  device_ + offset, size};
    }
    must(lane.queue->submit({batch.data(), count}));
    ++lane.submitted;
  }

  void copy(Lane& lane, std::size_t size) {
    submit(lane, size);
    must(md::wait_for(*lane.queue, lane.submitted));
  }

  double alone(Lane& lane, std::size_t size) {
    constexpr int kCopies = 200;
    if (!first_) return 0;
    copy(lane, size);
    const double start = now_us();
    for (int i = 0; i < kCopies; ++i) copy(lane, size);
    return (now_us() - start) / kCopies;
  }

  double ping_pong(Way& way, std::size_t size, int hops) {
    const double start = now_us();
    for (int hop = 0; hop < hops; ++hop, ++turns_) {
      if ((hop % 2 == 0) != first_) continue;
      await(shared_.turn, turns_);
      copy(way.in, size);
      copy(way.out, size);
      ++shared_.turn;
    }
    barrier();
    return (now_us() - start) / hops;
  }

  // The first process copies to the host, and the second what has landed there to the device.
  double stream(Way& way, std::size_t size, std::size_t batch, std::uint64_t count) {
    Lane& lane = first_ ? way.out : way.in;
    const std::uint64_t before = lane.submitted;
    const double start = now_us();
    for (std::uint64_t done = 0; done < count; check_peer()) {
      const std::uint64_t allowed =
          (first_ ? shared_.drained + kBatchesInFlight : shared_.filled.load()) - streamed_;
      if (lane.submitted - before < std::min(count, allowed)) submit(lane, size, batch);
      done = *must(lane.queue->finished()) - before;
      auto& counter = first_ ? shared_.filled : shared_.drained;
      if (counter != streamed_ + done) counter = streamed_ + done;
    }
    streamed_ += count;
    barrier();
    return now_us() - start;
  }

  CudaApplication cuda_;
  Shared& shared_;
  bool first_;
  CUdeviceptr device_ = 0;
  std::vector<Way> ways_;
  std::uint64_t barriers_ = 0;
  std::uint64_t turns_ = 0;
  std::uint64_t streamed_ = 0;
};

}  // namespace
}  // namespace skua::test

int main() {
  using skua::test::Shared;
  void* memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const pid_t child = memory == MAP_FAILED ? -1 : fork();
  if (child < 0) {
    std::perror("copy_strategies");
    return 1;
  }
  auto& shared = *static_cast<Shared*>(memory);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    skua::test::Rank(shared, child != 0).run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "copy_strategies: %s\n", error.what());
    shared.failed = true;
  }
  if (child != 0) waitpid(child, nullptr, 0);
  return shared.failed ? 1 : 0;
}
