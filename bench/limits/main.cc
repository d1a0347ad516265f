// What the driver and the link allow two processes on one NVIDIA GPU, with no transport between them:
// the floor for staged latency and the ceiling for staged bandwidth. Prints one JSON object.
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "memory/cuda_driver.h"

namespace skua::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kMiB = 1 << 20;
constexpr std::size_t kRingBytes = 32 * kMiB;
constexpr std::size_t kDeviceBytes = 64 * kMiB;
constexpr std::size_t kFragmentsInFlight = 8;
constexpr std::size_t kSmall = 8;
constexpr std::size_t kBatch = 64;
constexpr auto kPatience = std::chrono::seconds(20);

struct Shared {
  std::array<std::byte, kRingBytes> ring;
  alignas(128) std::atomic<std::uint64_t> arrived;
  alignas(128) std::atomic<std::uint64_t> turn;
  alignas(128) std::atomic<std::uint64_t> filled;
  alignas(128) std::atomic<std::uint64_t> drained;
  alignas(128) std::atomic<bool> failed;
};

// The ways to put eight bytes on a GPU. Where processes share it, a plain copy waits for a time slice.
enum class Upload : std::uint8_t { none, plain, two_rows, stream_write };

double microseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

class Rank {
 public:
  Rank(Shared& shared, bool first) : shared_(shared), first_(first), buffer_(Memory::cuda, kDeviceBytes) {
    device_ = reinterpret_cast<CUdeviceptr>(buffer_.data());
    CALL(cuMemHostRegister, shared.ring.data(), kRingBytes, CU_MEMHOSTREGISTER_DEVICEMAP);
    CALL(cuMemHostGetDevicePointer, &ring_, shared.ring.data(), 0);
    CALL(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
    for (CUevent& event : events_) CALL(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  }

  // The median time for one process to pass eight bytes of GPU memory to the other.
  double hop_us(Upload upload, std::size_t round_trips) {
    std::vector<double> times;
    barrier();
    for (std::size_t i = 0; i < round_trips; ++i, turn_ += 2) {
      const Clock::time_point start = Clock::now();
      const std::uint64_t mine = turn_ + (first_ ? 0 : 1);
      wait_until([&] { return shared_.turn == mine; });
      if (upload != Upload::none) {
        start_upload(upload);
        CALL(cuStreamSynchronize, stream_);
      }
      CALL(cuMemcpyAsync, ring_, device_, kSmall, stream_);
      CALL(cuStreamSynchronize, stream_);
      shared_.turn = mine + 1;
      times.push_back(microseconds_since(start) / 2);
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  }

  // Small copies to the GPU, with one completion for each batch. The first rank measures alone.
  double copies_per_s(std::size_t batches) {
    barrier();
    const Clock::time_point start = Clock::now();
    for (std::size_t i = 0; first_ && i < batches; ++i) {
      start_batch();
      CALL(cuStreamSynchronize, stream_);
    }
    const double rate = batches * kBatch * 1e6 / microseconds_since(start);
    barrier();
    return rate;
  }

  // The first rank copies fragments into the ring, and the second copies them out.
  double pipeline_gb_s(std::size_t fragment, std::size_t bytes) {
    auto& mine = first_ ? shared_.filled : shared_.drained;
    std::uint64_t done = mine;
    std::uint64_t started = done;
    const std::uint64_t end = done + std::max(kFragmentsInFlight, bytes / fragment);
    const double total = static_cast<double>(end - done) * fragment;
    barrier();
    const Clock::time_point start = Clock::now();
    wait_until([&] {
      const std::uint64_t allowed = first_ ? shared_.drained + kFragmentsInFlight : shared_.filled.load();
      if (started < std::min(allowed, end)) start_fragment(started++, fragment);
      if (done < started && has_happened(events_[done % kFragmentsInFlight])) mine = ++done;
      return done == end;
    });
    barrier();
    return total / 1e3 / microseconds_since(start);
  }

 private:
  template <class Condition>
  void wait_until(Condition done) const {
    const Clock::time_point deadline = Clock::now() + kPatience;
    for (unsigned polls = 1; !done(); ++polls) {
      if (polls % 65536 != 0) continue;
      if (shared_.failed || Clock::now() > deadline)
        throw std::runtime_error("the other process has stopped");
      sched_yield();
    }
  }

  void barrier() {
    arrivals_ += 2;
    ++shared_.arrived;
    wait_until([&] { return shared_.arrived >= arrivals_; });
  }

  static bool has_happened(CUevent event) {
    const CUresult state = DRIVER(cuEventQuery)(event);
    if (state != CUDA_ERROR_NOT_READY) check_cuda("cuEventQuery", state);
    return state == CUDA_SUCCESS;
  }

  void start_fragment(std::uint64_t number, std::size_t length) {
    const CUdeviceptr device = device_ + number * length % kDeviceBytes;
    const CUdeviceptr host = ring_ + number % kFragmentsInFlight * length;
    CALL(cuMemcpyAsync, first_ ? host : device, first_ ? device : host, length, stream_);
    CALL(cuEventRecord, events_[number % kFragmentsInFlight], stream_);
  }

  void start_upload(Upload upload) {
    if (upload == Upload::plain) return CALL(cuMemcpyAsync, device_, ring_, kSmall, stream_);
    if (upload == Upload::stream_write) {
      std::uint64_t value = 0;
      std::memcpy(&value, shared_.ring.data(), sizeof value);
      return CALL(cuStreamWriteValue64, stream_, device_, value, 0);
    }
    CUDA_MEMCPY2D rows{};
    rows.srcMemoryType = rows.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
    rows.srcDevice = ring_;
    rows.dstDevice = device_;
    rows.Height = 2;
    rows.WidthInBytes = rows.dstPitch = kSmall / 2;
    rows.srcPitch = rows.dstPitch + 256;
    CALL(cuMemcpy2DAsync, &rows, stream_);
  }

  void start_batch() {
    std::array<CUdeviceptr, kBatch> to{};
    std::array<CUdeviceptr, kBatch> from{};
    std::array<std::size_t, kBatch> lengths{};
    for (std::size_t i = 0; i < kBatch; ++i) {
      to[i] = device_ + 2 * kSmall * i;
      from[i] = ring_ + 2 * kSmall * i;
      lengths[i] = kSmall;
    }
#if CUDA_VERSION >= 13000
    int driver = 0;
    CALL(cuDriverGetVersion, &driver);
    if (driver >= 13000) {
      CUmemcpyAttributes attributes{};
      attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
      std::size_t applies_from = 0;
      return CALL(cuMemcpyBatchAsync, to.data(), from.data(), lengths.data(), kBatch, &attributes,
                  &applies_from, 1, stream_);
    }
#endif
    for (std::size_t i = 0; i < kBatch; ++i) CALL(cuMemcpyAsync, to[i], from[i], lengths[i], stream_);
  }

  Shared& shared_;
  bool first_;
  Buffer buffer_;
  CUdeviceptr device_ = 0;
  CUdeviceptr ring_ = 0;
  CUstream stream_ = nullptr;
  std::array<CUevent, kFragmentsInFlight> events_{};
  std::uint64_t arrivals_ = 0;
  std::uint64_t turn_ = 0;
};

void measure(Shared& shared, bool first, std::size_t effort) {
  Rank rank(shared, first);
  const double to_host = rank.hop_us(Upload::none, 5 * effort);
  const double plain = rank.hop_us(Upload::plain, effort);
  const double two_rows = rank.hop_us(Upload::two_rows, 5 * effort);
  const double stream_write = rank.hop_us(Upload::stream_write, 5 * effort);
  rank.copies_per_s(1);
  const double copies = rank.copies_per_s(5 * effort);
  double pipeline = 0;
  for (const std::size_t fragment : {kMiB / 2, 2 * kMiB, kRingBytes / kFragmentsInFlight}) {
    pipeline = std::max(pipeline, rank.pipeline_gb_s(fragment, effort * 32 * kMiB));
  }
  if (!first) return;
  std::array<char, 128> name{};
  CUdevice device = 0;
  CALL(cuCtxGetDevice, &device);
  CALL(cuDeviceGetName, name.data(), name.size(), device);
  std::printf(
      R"({"gpu":"%s","hop_us":%g,"plain_hop_us":%g,"hop_to_host_us":%g,"copies_per_s":%g,"pipeline_gb_s":%g})"
      "\n",
      name.data(), std::min({plain, two_rows, stream_write}), plain, to_host, copies, pipeline);
}

int run(std::size_t effort, int first_cpu, int second_cpu) {
  void* mapping = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const pid_t child = mapping == MAP_FAILED ? -1 : fork();
  if (child < 0) {
    std::perror("skua_limits");
    return 1;
  }
  if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
  cpu_set_t cpus{};
  CPU_SET(child != 0 ? first_cpu : second_cpu, &cpus);
  sched_setaffinity(0, sizeof cpus, &cpus);

  Shared& shared = *static_cast<Shared*>(mapping);
  try {
    measure(shared, child != 0, effort);
  } catch (const std::exception& error) {
    if (!shared.failed.exchange(true)) std::fprintf(stderr, "skua_limits: %s\n", error.what());
  }
  if (child != 0) waitpid(child, nullptr, 0);
  return shared.failed ? 1 : 0;
}

}  // namespace
}  // namespace skua::bench

int main(int argc, char** argv) {
  const int effort = argc == 4 ? std::atoi(argv[1]) : 0;
  if (effort < 1) {
    std::fputs("usage: skua_limits EFFORT CPU CPU    (an effort of 100 takes about a second)\n", stderr);
    return 2;
  }
  return skua::bench::run(effort, std::atoi(argv[2]), std::atoi(argv[3]));
}
