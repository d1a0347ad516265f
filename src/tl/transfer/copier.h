#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/queue.h"
#include "md/gpu/runtime.h"
#include "tl/transfer/gatherer.h"
#include "tl/transfer/pool.h"

namespace skua::transfer {

struct CopyJob {
  CopyJob* next = nullptr;
  md::Copy copy{};
  md::Allocation user;
  const std::byte* gathered = nullptr;  // where its bytes land instead, to be copied on by the processor
  std::uint64_t batch = 0;
  ucs_status_t status = UCS_OK;
};

// Runs copies between pools and GPUs, in batches, with one queue for each context and direction.
class Copier {
 public:
  // The job comes back through next_finished(). `user` is the GPU buffer's allocation.
  void add(CopyJob& job, const md::Allocation& user, md::Direction direction, Pool& pool, std::size_t offset,
           std::uintptr_t device, std::size_t length);

  // Starts what has been added since the last call.
  void submit();
  void poll();
  CopyJob* next_finished() { return finished_.empty() ? nullptr : &finished_.pop(); }

  // Waits until every job has finished.
  void drain();
  bool busy() const { return unfinished_ != 0 || !finished_.empty(); }

 private:
  struct Lane {
    const md::Runtime* runtime;
    std::uint64_t context;
    md::Direction direction;
    Gatherer gatherer = {};
    std::unique_ptr<md::CopyQueue> queue = {};  // null after a failure
    Queue<CopyJob> waiting = {};
    Queue<CopyJob> running = {};
    std::size_t waiting_bytes = 0;
    std::size_t running_bytes = 0;
    std::uint64_t batches_submitted = 0;
    std::uint64_t batches_finished = 0;
  };

  Lane* lane_for(const md::Allocation& user, md::Direction direction);
  void submit_batch(Lane& lane, std::size_t most_copies, std::size_t batch_bytes);
  void finish(CopyJob& job, ucs_status_t status);
  void finish_all(Queue<CopyJob>& jobs, ucs_status_t status);

  std::vector<Lane> lanes_;
  Queue<CopyJob> finished_;
  std::size_t unfinished_ = 0;
};

}  // namespace skua::transfer
