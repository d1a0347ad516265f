#pragma once

#include <uct/api/uct.h>

#include <deque>
#include <memory>

#include "md/gpu/runtime.h"

namespace skua::tl::copy {

// A CopyQueue without limits: copies that come while it is busy wait here, and then go as one batch.
class Channel {
 public:
  // The copies that one queue can serve.
  struct Key {
    const md::Runtime* runtime;
    std::uint64_t context;
    std::uint64_t source_context;  // between two ranges of GPU memory
    bool from_gpu;
    bool to_gpu;

    bool operator==(const Key&) const = default;
  };

  Channel(Key key, std::unique_ptr<md::CopyQueue> queue) : key_(key), queue_(std::move(queue)) {}

  const Key& key() const { return key_; }
  bool idle() const { return operations_.empty(); }
  bool broken() const { return failure_ != UCS_OK; }

  // Only progress() runs completions, in order. They may be null.
  void add(const md::Copy& copy, uct_completion_t* completion);
  void add_flush(uct_completion_t* completion);
  unsigned progress();

  // Waits until no copy is left to do.
  ucs_status_t drain();

 private:
  struct Operation {
    md::Copy copy;  // of no length for a flush
    uct_completion_t* completion;
    std::uint64_t batches;  // it is over when this many have finished
  };

  void submit_waiting();
  void submit_batch();
  void poll();

  Key key_;
  std::unique_ptr<md::CopyQueue> queue_;
  std::deque<Operation> operations_;
  std::size_t waiting_ = 0;  // the last so many operations are not submitted yet
  std::size_t waiting_bytes_ = 0;
  std::uint64_t submitted_ = 0;
  std::uint64_t finished_ = 0;
  ucs_status_t failure_ = UCS_OK;
};

}  // namespace skua::tl::copy
