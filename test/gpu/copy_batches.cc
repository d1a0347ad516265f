// Times batches of copies on a real GPU, with the copy kernel and without, and what they cost an application.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "base/background.h"
#include "md/cuda/vendor.h"
#include "md/gpu/blocking_copier.h"
#include "md/gpu/bounce_buffer.h"
#include "memory/buffer.h"
#include "memory/compute_load.h"

namespace skua::test {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kKiB = 1024;
constexpr std::size_t kMiB = kKiB * kKiB;
constexpr std::size_t kBufferBytes = 256 * kMiB;

struct Shape {
  std::size_t count;
  std::size_t length;
};

template <class T>
T must(Result<T> result) {
  if (!result) throw std::runtime_error(result.error().message);
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

class Copier {
 public:
  enum Path : std::uint8_t { within_gpu, to_host, to_device };

  Copier(const char* with_kernel, const bench::Buffer& from, const bench::Buffer& to) {
    setenv("UCX_SKUA_COPY_KERNEL", with_kernel, 1);
    runtime_ = must(md::cuda::kVendor.open());
    const md::Allocation user = runtime_->classify(to.data()).value();
    host_.emplace(must(md::BounceBuffer::create(user, 8 * kMiB)));
    queues_[within_gpu] = must(runtime_->create_device_queue(user, user));
    queues_[to_host] = must(runtime_->create_queue(user, md::Direction::to_host));
    queues_[to_device] = must(runtime_->create_queue(user, md::Direction::to_device));
    from_ = reinterpret_cast<std::uintptr_t>(from.data());
    to_ = user.base;
    background::drain();
  }

  // The median, of at least 5 runs in `span`.
  double microseconds(Path path, Shape shape, Clock::duration span = std::chrono::milliseconds(10)) {
    std::vector<md::Copy> copies;
    for (std::size_t index = 0; index < shape.count; ++index) {
      const std::size_t at = index * (shape.length + 4 * kKiB);
      copies.push_back(path == within_gpu ? md::Copy{nullptr, from_ + at, to_ + at, shape.length}
                                          : host_->copy(at, to_ + at, shape.length));
    }
    std::vector<double> times;
    for (const auto end = Clock::now() + span; times.size() < 5 || Clock::now() < end;) {
      const Clock::time_point start = Clock::now();
      run(path, copies);
      times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

 private:
  void run(Path path, std::span<const md::Copy> copies) {
    md::CopyQueue& queue = *queues_[path];
    for (std::size_t count = 0; !copies.empty(); copies = copies.subspan(count), ++batches_[path]) {
      count = std::min(copies.size(), queue.max_batch());
      must(queue.submit(copies.first(count)));
    }
    must(md::wait_for(queue, batches_[path]));
  }

  std::unique_ptr<md::Runtime> runtime_;
  std::optional<md::BounceBuffer> host_;
  std::array<std::unique_ptr<md::CopyQueue>, 3> queues_;
  std::array<std::uint64_t, 3> batches_{};
  std::uintptr_t from_ = 0;
  std::uintptr_t to_ = 0;
};

void measure() {
  constexpr const char* kPaths[] = {"within the GPU", "to the host", "to the GPU"};
  const bench::Buffer from(bench::Memory::cuda, kBufferBytes);
  const bench::Buffer to(bench::Memory::cuda, kBufferBytes);
  Copier driver("n", from, to);
  Copier kernel("y", from, to);
  const auto row = [&](Copier::Path path, Shape shape) {
    std::printf("%-15s %4zu x %9zu %9.1f %9.1f\n", kPaths[path], shape.count, shape.length,
                driver.microseconds(path, shape), kernel.microseconds(path, shape));
  };
  std::printf("%-32s %9s %9s\n", "us a batch", "driver", "kernel");
  for (const Shape shape : {Shape{1, 8},
                            {1, kMiB},
                            {1, 16 * kMiB},
                            {1, 128 * kMiB},
                            {6, 64 * kKiB},
                            {6, kMiB},
                            {64, 64 * kKiB},
                            {64, 2 * kMiB},
                            {1024, 4 * kKiB},
                            {1024, 64 * kKiB}}) {
    row(Copier::within_gpu, shape);
  }
  for (const Copier::Path path : {Copier::to_host, Copier::to_device}) {
    for (const Shape shape :
         {Shape{1, 8}, {1, 4 * kKiB}, {16, 4 * kKiB}, {64, 64}, {64, 64 * kKiB}, {1024, 4 * kKiB}})
      row(path, shape);
  }

  std::printf("\nwithout pause, beside kernels that fill the GPU: us a batch, and those kernels' speed\n");
  const auto load = bench::start_compute_load(0);
  for (const auto& [path, shape] : {std::pair(Copier::within_gpu, Shape{6, 64 * kKiB}),
                                    {Copier::within_gpu, {1024, 64 * kKiB}},
                                    {Copier::to_host, {64, 4 * kKiB}},
                                    {Copier::to_device, {64, 4 * kKiB}}}) {
    std::printf("%-15s %4zu x %9zu", kPaths[path], shape.count, shape.length);
    for (Copier* copier : {&driver, &kernel}) {
      if (copier == &driver && shape.count > md::CopyQueue::kMaxBatch) {
        std::printf(" %15s", "");  // would take a second a batch
        continue;
      }
      load->restart_clock();
      const double time = copier->microseconds(path, shape, std::chrono::milliseconds(300));
      std::printf(" %9.1f %4.0f%%", time, 100 * load->relative_speed());
    }
    std::puts("");
  }
}

}  // namespace
}  // namespace skua::test

int main() {
  try {
    skua::test::measure();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "copy_batches: %s\n", error.what());
    return 1;
  }
}
