#include <algorithm>
#include <array>
#include <chrono>

#include "base/background.h"
#include "md/cuda/queue.h"
#include "md/cuda/stall_watch.h"
#include "md/cuda/stream.h"

namespace skua::md::cuda {
namespace {

using Clock = std::chrono::steady_clock;

// The kernel beats the copy engines from this many copies on, up to this mean length.
constexpr std::size_t kLeastCopies = 12;
constexpr std::size_t kLongestMean = std::size_t{64} << 10;

// Gives batches of many small copies to the kernel, and all others to the copy engines. A kernel may wait for
// a time slice, or for the end of one that fills the GPU and itself waits for these bytes. So a launch that
// does not start at once is cancelled, and the engines take its batch and the next ones.
class StagingQueue final : public CopyQueue {
 public:
  StagingQueue(std::shared_ptr<Resources> resources, Direction direction, std::unique_ptr<CopyQueue> engines)
      : resources_(std::move(resources)), direction_(direction), engines_(std::move(engines)) {}
  StagingQueue(const StagingQueue&) = delete;
  StagingQueue& operator=(const StagingQueue&) = delete;

  ~StagingQueue() override {
    if (launches_ == nullptr || !resources_->context.alive(resources_->driver)) return;
    while (finished_ != submitted_ && finished()) {
    }
    if (launches_->in_flight() != 0)
      background::dispose(std::move(launches_));  // cancelled, and still queued
  }

  Result<> submit(std::span<const Copy> copies) override {
    if (broken_) return *broken_;
    if (copies.size() > kMaxBatch || submitted_ - finished_ == kMaxInFlight)
      return fail(UCS_ERR_EXCEEDS_LIMIT, "too many copies for one queue");
    Batch& batch = at(submitted_);
    if (!suits_kernel(copies) || !launch(copies, batch)) SKUA_TRY(give_to_engines(copies, batch));
    ++submitted_;
    return {};
  }

  Result<std::uint64_t> finished() override {
    if (broken_) return *broken_;
    if (const Result<> polled = poll(); !polled) {
      broken_ = polled.error();
      stop();
      return *broken_;
    }
    return finished_;
  }

 private:
  struct Batch {
    kernel::Status* status = nullptr;  // null if the engines have it
    std::uint64_t number = 0;          // among the launches, or among the engines' batches
    std::vector<Copy> copies;          // of a launch
  };

  Batch& at(std::uint64_t number) { return batches_[number % kMaxInFlight]; }

  Result<> give_to_engines(std::span<const Copy> copies, Batch& batch) {
    batch.status = nullptr;
    SKUA_TRY(engines_->submit(copies));
    batch.number = given_to_engines_++;
    return {};
  }

  bool suits_kernel(std::span<const Copy> copies) {
    if (copies.size() < kLeastCopies) return false;
    std::size_t bytes = 0;
    for (const Copy& copy : copies) bytes += copy.length;
    if (bytes > copies.size() * kLongestMean) return false;
    resources_->request_kernel();
    return resources_->kernel.loaded() && !stalls_.wants_detour();
  }

  // The engines also copy memory that the GPU sees elsewhere, or whose pin has died with another context.
  bool are_mapped(std::span<const Copy> copies) const {
    std::uintptr_t base = 0;
    std::size_t size = 0;
    return std::ranges::all_of(copies, [&](const Copy& copy) {
      const auto is_inside = [&] {
        return copy.host_on_gpu >= base && copy.host_on_gpu + copy.length <= base + size;
      };
      CUdeviceptr on_gpu = 0;
      return is_inside() ||
             (ask(resources_->driver, copy.host, Question{CU_POINTER_ATTRIBUTE_DEVICE_POINTER, &on_gpu},
                  Question{CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, &base},
                  Question{CU_POINTER_ATTRIBUTE_RANGE_SIZE, &size}) &&
              on_gpu == copy.host_on_gpu && is_inside());
    });
  }

  bool launch(std::span<const Copy> copies, Batch& batch) {
    const ContextScope scope(resources_->driver, resources_->context.handle);
    if (!scope || !are_mapped(copies)) return false;
    if (launches_ == nullptr) {
      auto stream = std::make_unique<Stream>(resources_);
      if (!stream->open(0)) return false;
      launches_ = std::move(stream);
    }
    // In a shared stream, a launch that waits would hold up the engines' copies as well.
    if (!launches_->is_exclusive() || !launches_->poll() || launches_->finished() < cancelled_up_to_)
      return false;
    batch.status = launches_->status();
    batch.number = launches_->finished() + launches_->in_flight();
    batch.copies.assign(copies.begin(), copies.end());
    if (launches_->in_flight() == 0) next_is_due_ = Clock::now();
    return launches_->start_kernel(copies, direction_, true);
  }

  Result<> poll() {
    const auto by_engines = engines_->finished();
    SKUA_TRY(by_engines);
    for (; finished_ != submitted_; ++finished_) {
      Batch& batch = at(finished_);
      if (batch.status != nullptr) SKUA_TRY(poll_launch(batch));
      if (batch.number >= (batch.status != nullptr ? launches_->finished() : *by_engines)) break;
    }
    return {};
  }

  Result<> poll_launch(Batch& batch) {
    const std::uint64_t before = launches_->finished();
    SKUA_TRY(launches_->poll());
    const Clock::time_point now = Clock::now();
    if (launches_->finished() != before) next_is_due_ = now;
    if (batch.number < launches_->finished()) {
      if (batch.status->outcome == kernel::kSkipped) return give_to_engines(batch.copies, batch);
      stalls_.copy_took({});
    } else if (now - next_is_due_ > StallWatch::kStall && !has_started(batch) &&
               batch.status->cancelled == 0) {
      stalls_.copy_took(now - next_is_due_);
      for (std::uint64_t number = finished_; number != submitted_; ++number) {
        if (Batch& later = at(number); cancel(later)) SKUA_TRY(give_to_engines(later.copies, later));
      }
    }
    return {};
  }

  static bool has_started(const Batch& batch) { return std::atomic_ref(batch.status->started).load() != 0; }

  // Each side writes its word and then reads the other's. If the launch has not started after our write, it
  // will copy nothing. Otherwise its outcome tells.
  bool cancel(Batch& batch) {
    if (batch.status == nullptr) return false;
    std::atomic_ref(batch.status->cancelled).store(1);
    cancelled_up_to_ = std::max(cancelled_up_to_, batch.number + 1);
    return !has_started(batch);
  }

  // After an error nothing may go on copying.
  void stop() {
    engines_.reset();
    if (launches_ == nullptr || !resources_->context.alive(resources_->driver)) return;
    bool running = false;
    for (; finished_ != submitted_; ++finished_)
      running |= at(finished_).status != nullptr && !cancel(at(finished_));
    if (running) launches_->wait_if_alive();
  }

  std::shared_ptr<Resources> resources_;
  Direction direction_;
  std::unique_ptr<CopyQueue> engines_;
  std::unique_ptr<Stream> launches_;  // made at the first one
  std::array<Batch, kMaxInFlight> batches_;
  std::uint64_t submitted_ = 0;
  std::uint64_t finished_ = 0;
  std::uint64_t given_to_engines_ = 0;
  std::uint64_t cancelled_up_to_ = 0;  // among the launches
  Clock::time_point next_is_due_;      // since when the oldest unfinished launch could have started
  StallWatch stalls_;
  std::optional<Error> broken_;
};

}  // namespace

Result<std::unique_ptr<CopyQueue>> create_queue(const std::shared_ptr<Resources>& resources,
                                                Direction direction, Strategy strategy) {
  auto engines = create_engine_queue(resources, direction, strategy);
  if (!engines || !strategy.kernel) return engines;
  return std::unique_ptr<CopyQueue>(
      std::make_unique<StagingQueue>(resources, direction, std::move(*engines)));
}

}  // namespace skua::md::cuda
