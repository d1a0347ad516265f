#include <algorithm>
#include <vector>

#include "base/log.h"
#include "md/cuda/queue.h"
#include "md/cuda/stream.h"

namespace skua::md::cuda {
namespace {

// From this mean length on the driver's copies are as fast, and between two GPUs they take no processors.
constexpr std::size_t kDriverCopyBytes = std::size_t{32} << 20;

// From here a lone one is as fast too, and several processes' copies follow each other more closely.
constexpr std::size_t kLoneDriverCopyBytes = std::size_t{12} << 20;

bool suits_kernel(std::span<const Copy> batch) {
  std::size_t bytes = 0;
  for (const Copy& copy : batch) bytes += copy.length;
  return bytes < (batch.size() == 1 ? kLoneDriverCopyBytes : batch.size() * kDriverCopyBytes);
}

class DeviceQueue final : public CopyQueue {
 public:
  DeviceQueue(const std::shared_ptr<Resources>& resources, bool use_kernel)
      : resources_(*resources), stream_(resources), use_kernel_(use_kernel) {}

  Result<> open() {
    const ContextScope scope(resources_.driver, resources_.context.handle);
    SKUA_TRY(scope);
    SKUA_TRY(stream_.open(use_kernel_ ? CopyKernel::kTableBytes : 0));
    if (use_kernel_) resources_.request_kernel();
    return {};
  }

  std::size_t max_batch() const override { return has_kernel() ? CopyKernel::kMaxBatch : kMaxBatch; }

  Result<> submit(std::span<const Copy> batch) override {
    if (broken_) return *broken_;
    if (batch.size() > max_batch() || stream_.in_flight() == kMaxInFlight)
      return fail(UCS_ERR_EXCEEDS_LIMIT, "too many copies for one queue");
    const ContextScope scope(resources_.driver, resources_.context.handle);
    SKUA_TRY(scope);
    if (has_kernel() && suits_kernel(batch) && stream_.start_kernel(batch, Direction::to_device, false))
      return {};
    auto started = start_by_driver(batch);
    if (!started) stream_.wait();
    return started;
  }

  // In a shared stream, a probe would hold up the copies that it is meant to spare.
  bool takes_probes() const override { return has_kernel() && stream_.is_exclusive() && !probe_failed_; }

  bool submit_probe() override {
    const ContextScope scope(resources_.driver, resources_.context.handle);
    const auto scratch = reinterpret_cast<std::uintptr_t>(stream_.scratch());
    const Copy byte{nullptr, scratch, scratch + 1, 1};
    probe_failed_ = !scope || !stream_.start_kernel({&byte, 1}, Direction::to_device, false);
    return !probe_failed_;
  }

  Result<std::uint64_t> finished() override {
    if (broken_) return *broken_;
    if (const auto polled = stream_.poll(); !polled) {
      broken_ = polled.error();
      stream_.wait_if_alive();
      return *broken_;
    }
    return stream_.finished();
  }

 private:
  bool has_kernel() const { return use_kernel_ && resources_.kernel.loaded(); }

  Result<> start_by_driver(std::span<const Copy> batch) {
    SKUA_TRY(stream_.start_copies(batch, Direction::to_device, true));
    return stream_.end_with_event();  // behind these copies a flag comes 3 us later
  }

  Resources& resources_;
  Stream stream_;
  bool use_kernel_;
  bool probe_failed_ = false;
  std::optional<Error> broken_;
};

// The driver finds a way between any two GPUs for memory that has a context. VMM and pool memory is open only
// to the GPUs that it was granted to, and for the others goes through the host before submit() returns.
class CrossGpuQueue final : public CopyQueue {
 public:
  CrossGpuQueue(std::unique_ptr<CopyQueue> direct, Resources& resources, const Allocation& destination,
                const Allocation& source)
      : direct_(std::move(direct)), resources_(resources), destination_(destination), source_(source) {}

  Result<> submit(std::span<const Copy> batch) override {
    std::vector<Copy> direct;
    for (const Copy& copy : batch) {
      if (is_open(copy.host_on_gpu) && is_open(copy.host_on_gpu + copy.length - 1)) {
        direct.push_back(copy);
      } else {
        SKUA_TRY(copy_through_host(copy));
      }
    }
    return direct_->submit(direct);
  }

  Result<std::uint64_t> finished() override { return direct_->finished(); }

 private:
  static constexpr std::size_t kStepBytes = std::size_t{1} << 20;

  bool is_open(std::uintptr_t address) const {
    CUcontext owner = nullptr;
    resources_.driver.cuPointerGetAttribute(static_cast<void*>(&owner), CU_POINTER_ATTRIBUTE_CONTEXT,
                                            address);
    return owner != nullptr || has_access(resources_.driver, resources_.context.handle, address);
  }

  Result<> copy_through_host(const Copy& copy) const {
    if (log::first_time("no access between GPUs")) {
      log::diag(
          "a copy between two GPUs goes through the host, since its source is closed to the other GPU. "
          "Fix: grant access with cuMemSetAccess or cudaMemPoolSetAccess");
    }
    Runtime& runtime = *source_.runtime;
    std::vector<std::byte> host(std::min(copy.length, kStepBytes));
    for (std::size_t at = 0; at < copy.length; at += host.size()) {
      const std::size_t length = std::min(host.size(), copy.length - at);
      SKUA_TRY(runtime.copy(source_, Direction::to_host, host.data(), copy.host_on_gpu + at, length));
      SKUA_TRY(runtime.copy(destination_, Direction::to_device, host.data(), copy.device + at, length));
    }
    return {};
  }

  std::unique_ptr<CopyQueue> direct_;
  Resources& resources_;
  Allocation destination_;
  Allocation source_;
};

}  // namespace

Result<std::unique_ptr<CopyQueue>> create_device_queue(const std::shared_ptr<Resources>& resources,
                                                       const Allocation& destination,
                                                       const Allocation& source) {
  const bool one_context = context_of(destination).id == context_of(source).id;
  auto queue = std::make_unique<DeviceQueue>(resources, one_context);
  SKUA_TRY(queue->open());
  if (one_context) return std::unique_ptr<CopyQueue>(std::move(queue));
  return std::unique_ptr<CopyQueue>(
      std::make_unique<CrossGpuQueue>(std::move(queue), *resources, destination, source));
}

}  // namespace skua::md::cuda
