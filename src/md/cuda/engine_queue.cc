#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <optional>

#include "md/cuda/queue.h"
#include "md/cuda/stall_watch.h"
#include "md/cuda/stream.h"
#include "md/gpu/queueing_delay.h"

namespace skua::md::cuda {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kMaxWords = 254;  // a call takes fewer than 256 operations, and the last is the flag
constexpr std::size_t kMostTimedWords = 32;  // more may take as long as a stall
constexpr unsigned kBatchesUntilAlone = 4;   // the first copy of a burst looks like a lone one
// Stream writes in a burst that take longer than this on average wait for other processes' fences.
constexpr std::chrono::microseconds kSlowFences{18};
constexpr std::size_t kRowAlignment = 64;
constexpr std::size_t kRowBytesPerBatch = std::size_t{32} << 10;
constexpr std::size_t kRowsAreQuicker = std::size_t{12} << 10;  // from here, even on a GPU of one's own

// The host pitch for two rows of a copy. It must differ from the width, or the driver joins the rows again.
constexpr std::size_t pitch_for(std::size_t length) {
  return (length / 2 / kRowAlignment + 1) * kRowAlignment;
}
constexpr std::size_t row_space_for(std::size_t length) { return 2 * pitch_for(length) + kRowAlignment; }

class Queue final : public CopyQueue {
 public:
  Queue(const std::shared_ptr<Resources>& resources, Direction direction, Strategy strategy)
      : driver_(resources->driver),
        context_(resources->context),
        direction_(direction),
        strategy_(strategy),
        stream_(resources) {}

  Result<> open();
  Result<> submit(std::span<const Copy> batch) override;
  Result<std::uint64_t> finished() override;

 private:
  struct Batch;

  // Which of the ways round a plain copy a batch takes, where they fit.
  struct Ways {
    bool words;
    bool rows;
  };

  // Of the oldest unfinished batch. Only a poll that finds it running counts: a late one is the caller's
  // delay.
  struct Timing {
    StallWatch* watch;
    Clock::time_point start;
    Clock::duration unfinished_after{};
  };

  Result<> start(std::span<const Copy> copies);
  bool is_alone() const { return lone_batches_ >= kBatchesUntilAlone; }
  bool fits_words(const Copy& copy, std::size_t copies) const;
  Ways choose_ways(std::span<const Copy> copies);
  void start_timing(StallWatch& watch);
  void add_words(const Copy& copy, Batch& batch) const;
  bool start_rows(const Copy& copy, std::byte* space);
  bool start_two_rows(CUdeviceptr device, const std::byte* host, std::size_t width, std::size_t host_pitch);

  const Driver& driver_;
  Context context_;
  Direction direction_;
  Strategy strategy_;
  Stream stream_;
  unsigned lone_batches_ = kBatchesUntilAlone;  // in a row
  StallWatch plain_stalls_;
  StallWatch word_stalls_;
  QueueingDelay fences_;
  bool takes_words_ = true;  // the batch that is being started
  std::optional<Timing> timing_;
  std::optional<Error> broken_;
};

// What is left for the calls that copies share. The arrays are not cleared: that would cost more than a copy.
struct Queue::Batch {
  std::size_t plain_count = 0;
  std::size_t word_count = 0;
  std::array<Copy, kMaxBatch> plain;
  std::array<CUstreamBatchMemOpParams, kMaxWords + 1> words;
};

Result<> Queue::open() {
  const ContextScope scope(driver_, context_.handle);
  SKUA_TRY(scope);
  if (direction_ == Direction::to_host) strategy_.max_word_bytes = strategy_.max_row_bytes = 0;
  if (direction_ == Direction::to_device) strategy_.max_watched_bytes = 0;
  SKUA_TRY(stream_.open(strategy_.max_row_bytes == 0 ? 0 : kRowBytesPerBatch));
  strategy_.flag = strategy_.flag && stream_.try_stream_write();
  if (!strategy_.flag) strategy_.max_word_bytes = 0;
  return {};
}

Result<> Queue::submit(std::span<const Copy> batch) {
  if (broken_) return *broken_;
  if (batch.size() > kMaxBatch || stream_.in_flight() == kMaxInFlight) {
    return fail(UCS_ERR_EXCEEDS_LIMIT, "too many copies for one queue");
  }
  const ContextScope scope(driver_, context_.handle);
  SKUA_TRY(scope);
  auto started = start(batch);
  if (!started && started.error().status == UCS_ERR_INVALID_PARAM && strategy_.max_word_bytes != 0) {
    // Which memory stream writes reach is not documented. Copying the same bytes twice does no harm.
    strategy_.max_word_bytes = 0;
    stream_.wait();
    started = start(batch);
  }
  if (!started) {
    timing_.reset();
    stream_.wait();
  }
  return started;
}

Result<> Queue::start(std::span<const Copy> copies) {
  SKUA_TRY(stream_.stop_watching());
  const bool lone = stream_.in_flight() == 0 && copies.size() == 1;
  lone_batches_ = lone ? std::min(lone_batches_ + 1, kBatchesUntilAlone) : 0;
  if (lone && copies[0].length <= strategy_.max_watched_bytes) return stream_.start_watched(copies[0]);
  takes_words_ = is_alone() || !strategy_.shares_fences || fences_.expected() == Clock::duration();
  const Ways ways = choose_ways(copies);
  std::size_t row_space = ways.rows ? kRowBytesPerBatch : 0;
  Batch batch;
  std::size_t bytes = 0;  // of plain copies
  for (const Copy& copy : copies) {
    if (ways.words && fits_words(copy, copies.size()) && batch.word_count + copy.length / 4 <= kMaxWords) {
      add_words(copy, batch);
      continue;
    }
    if (copy.length >= 2 && copy.length <= strategy_.max_row_bytes &&
        row_space_for(copy.length) <= row_space) {
      row_space -= row_space_for(copy.length);
      if (start_rows(copy, stream_.scratch() + row_space)) continue;
    }
    batch.plain[batch.plain_count++] = copy;
    bytes += copy.length;
  }
  SKUA_TRY(stream_.start_copies(std::span(batch.plain).first(batch.plain_count), direction_,
                                strategy_.batch_call));
  const bool streaming = bytes > strategy_.most_flag_bytes || !is_alone();
  if ((streaming && batch.word_count == 0) || !strategy_.flag) return stream_.end_with_event();
  return stream_.end_with_flag(std::span(batch.words).first(batch.word_count + 1));
}

// Each stream write brings a fence of 0.75 us, so in a long batch only a single word beats the batch call.
bool Queue::fits_words(const Copy& copy, std::size_t copies) const {
  if (!takes_words_) return false;
  const bool few_words =
      copies <= strategy_.max_row_copies || (copy.length <= 8 && copy.device % copy.length == 0);
  return copy.length <= strategy_.max_word_bytes && (copy.device | copy.length) % 4 == 0 && few_words;
}

Queue::Ways Queue::choose_ways(std::span<const Copy> copies) {
  std::size_t words = 0;
  std::size_t small = 0;
  std::size_t longest = 0;
  for (const Copy& copy : copies) {
    if (fits_words(copy, copies.size())) {
      ++words;
    } else if (copy.length <= strategy_.max_row_bytes) {
      ++small;
      longest = std::max(longest, copy.length);
    }
  }
  if (words != 0 && word_stalls_.wants_detour()) return {.words = false, .rows = true};
  if (words == copies.size() && words <= kMostTimedWords) start_timing(word_stalls_);
  if (small == 0 || small > strategy_.max_row_copies) return {.words = true, .rows = false};
  const bool rows = strategy_.always_rows || longest >= kRowsAreQuicker || plain_stalls_.wants_detour() ||
                    small != copies.size();
  if (!rows) start_timing(plain_stalls_);
  return {.words = true, .rows = rows};
}

// The time of anything but small copies of one kind on an idle queue says nothing about stalls.
void Queue::start_timing(StallWatch& watch) {
  if (stream_.in_flight() == 0) timing_ = Timing{&watch, Clock::now()};
}

void Queue::add_words(const Copy& copy, Batch& batch) const {
  for (std::size_t at = 0; at < copy.length;) {
    const std::size_t width = (copy.device + at) % 8 == 0 && copy.length - at >= 8 ? 8 : 4;
    std::uint64_t value = 0;
    std::memcpy(&value, copy.host + at, width);
    batch.words[batch.word_count++] = stream_write(copy.device + at, value, width);
    at += width;
  }
}

// Two equal rows cannot cover an odd length: its last two bytes follow, as two rows of one byte.
bool Queue::start_rows(const Copy& copy, std::byte* space) {
  const std::size_t width = copy.length / 2;
  const std::size_t pitch = pitch_for(copy.length);
  std::memcpy(space, copy.host, width);
  std::memcpy(space + pitch, copy.host + width, width);
  if (!start_two_rows(copy.device, space, width, pitch)) return false;
  if (copy.length % 2 == 0) return true;
  std::byte* tail = space + 2 * pitch;
  constexpr std::size_t kTailPitch = kRowAlignment / 2;
  tail[0] = copy.host[copy.length - 2];
  tail[kTailPitch] = copy.host[copy.length - 1];
  return start_two_rows(copy.device + copy.length - 2, tail, 1, kTailPitch);
}

bool Queue::start_two_rows(CUdeviceptr device, const std::byte* host, std::size_t width,
                           std::size_t host_pitch) {
  CUDA_MEMCPY2D rows{};
  rows.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
  rows.dstMemoryType = CU_MEMORYTYPE_DEVICE;  // see Driver::start_copy
  rows.srcDevice = reinterpret_cast<CUdeviceptr>(host);
  rows.srcPitch = host_pitch;
  rows.dstDevice = device;
  rows.dstPitch = rows.WidthInBytes = width;
  rows.Height = 2;
  return driver_.cuMemcpy2DAsync(&rows, stream_.handle()) == CUDA_SUCCESS;
}

Result<std::uint64_t> Queue::finished() {
  if (broken_) return *broken_;
  const std::uint64_t before = stream_.finished();
  const Clock::time_point now = timing_ ? Clock::now() : Clock::time_point();
  if (const auto polled = stream_.poll(); !polled) {
    broken_ = polled.error();
    stream_.wait_if_alive();
    return *broken_;
  }
  if (timing_ && stream_.finished() == before) {
    timing_->unfinished_after = now - timing_->start;
  } else if (timing_) {
    timing_->watch->copy_took(timing_->unfinished_after);
    if (timing_->watch == &word_stalls_ && !is_alone())
      fences_.record(timing_->unfinished_after - kSlowFences + QueueingDelay::kNegligible, now);
    timing_.reset();
  }
  return stream_.finished();
}

}  // namespace

Result<std::unique_ptr<CopyQueue>> create_engine_queue(const std::shared_ptr<Resources>& resources,
                                                       Direction direction, Strategy strategy) {
  auto queue = std::make_unique<Queue>(resources, direction, strategy);
  SKUA_TRY(queue->open());
  return std::unique_ptr<CopyQueue>(std::move(queue));
}

}  // namespace skua::md::cuda
