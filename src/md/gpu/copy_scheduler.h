#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/fork.h"
#include "base/queue.h"
#include "md/gpu/runtime.h"

namespace skua::md {

class CopyJob {
 public:
  virtual ~CopyJob() = default;

  // Takes the leases on the copy's memory just before it starts, or refuses.
  virtual bool acquire() { return true; }

  // Gives them back when the copy has ended, on any thread. False if one was taken away meanwhile.
  virtual bool release() { return true; }

  CopyJob* next = nullptr;
  Copy copy{};
  const Allocation* user = nullptr;  // of the GPU buffer; between two, of the one whose context copies
  bool is_pipelined = false;         // another copy within GPUs waits for this one
  bool crosses_gpus = false;         // and so may be no faster than PCIe
  ucs_status_t status = UCS_OK;      // UCS_ERR_INVALID_ADDR where a lease was refused or lost

 private:
  friend class CopyScheduler;

  const std::byte* gathered_ = nullptr;  // where its bytes land instead, to be copied on by the processor
  std::uint64_t batch_ = 0;
  std::uint64_t round_ = 0;
};

// The one place where GPU copies are queued, batched and seen to finish. One thread at a time may call.
class CopyScheduler {
 public:
  CopyScheduler();
  CopyScheduler(const CopyScheduler&) = delete;
  CopyScheduler& operator=(const CopyScheduler&) = delete;
  ~CopyScheduler();

  // Every job comes back through collect(). Host memory that is not `pinned` is copied at once.
  void add(CopyJob& job, Direction direction, bool pinned);

  // From the GPU memory at copy.host_on_gpu, which is `other`'s or is mapped for it. False, and the job
  // is not taken, if the driver has no queue for that.
  bool add_within_gpus(CopyJob& job, const Allocation& destination, const Allocation& source);

  // Starts what has been added. With `gather`, copies within GPUs wait for as long as more keep coming.
  void submit(bool gather);
  Queue<CopyJob> collect();
  bool busy() const { return unfinished_ != 0; }

  // A delay is being measured, by calls of collect(). Nothing waits for that.
  bool is_probing() const { return probing_; }

  // Ends the jobs that are `unwanted` and have not started, with UCS_ERR_CANCELED.
  void cancel(const std::function<bool(const CopyJob&)>& unwanted);

  // Of copies within `user`'s GPU, beyond that of staging there and back.
  std::chrono::nanoseconds extra_delay_within(const Allocation& user) const;

  // A peer has met that delay on the same GPU.
  void adopt_delay(const Allocation& user, std::chrono::nanoseconds delay);

  // Staging has taken `extra` more than such a copy would on a free GPU.
  void add_detour(const Allocation& user, std::chrono::nanoseconds extra, bool is_time_sliced);

  // Has every scheduler of the process notice its finished copies, so that their leases come back. Any
  // thread may call.
  static void poll_all();

 private:
  enum class Kind : std::uint8_t { to_host, to_device, within_gpus };
  struct Lane;

  Lane* lane_for(Kind kind, const Allocation& destination, const Allocation& source);
  void enqueue(Lane& lane, CopyJob& job);
  void submit(Lane& lane, bool gather);
  void submit_batch(Lane& lane, Queue<CopyJob>& from, std::size_t most_copies, std::size_t most_bytes);
  void probe(Lane& lane);
  void poll(Lane& lane);
  void recover(Lane& lane, Queue<CopyJob> jobs, const Error& error);
  void finish(CopyJob& job, ucs_status_t status);

  std::mutex mutex_;  // against poll_all(): of the queues, the jobs that have started, and finished_
  std::vector<std::unique_ptr<Lane>> lanes_;
  Queue<CopyJob> finished_;
  std::size_t unfinished_ = 0;
  bool has_unstarted_ = false;
  bool probing_ = false;
  std::uint64_t round_ = 0;
  std::vector<Copy> batch_;
  ProcessMark process_;
};

}  // namespace skua::md
