#pragma once

#include <uct/api/uct.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <initializer_list>
#include <span>

#include "tl/rc/queue_pair.h"
#include "tl/transfer/link.h"

namespace skua::rc {

class Channel;

// What is to be done when an operation has completed.
struct Continuation {
  uct_completion_t* completion = nullptr;
  transfer::Fragment* ticket = nullptr;
  SendBuffer* buffer = nullptr;
  uct_unpack_callback_t unpack = nullptr;  // takes what was read into the buffer
  void* unpack_argument = nullptr;
  ibv_sge local = {};
  bool needs_landing = false;  // a read into GPU memory that a kernel may not see yet
  bool awaits_reply = false;   // a read that went as a request
  ucs_status_t status = UCS_OK;
};

// One work request, with all that is needed to post it again on another queue pair. Its keys are those of the
// two home rails. A short message sets only the fields up to `bytes`.
struct Operation {
  enum class Kind : std::uint8_t {
    send,
    write,
    read,
    probe,   // a write of no bytes, which the peer's NIC acknowledges
    marker,  // no work request: it completes with the signalled one before it
  };
  enum class Local : std::uint8_t { bytes, pieces, sink };
  enum class Remote : std::uint8_t { address, sink, source };
  enum Flag : std::uint8_t {
    kSignalled = 1,
    kFenced = 2,
    kControl = 4,     // belongs to one queue pair, and is not repeated on the next
    kBorrowed = 8,    // the memory is not the connection's own
    kPastReads = 32,  // has waited for the reads that went as requests
    kCancelled = 16,  // is not to be posted again
    kCounted = 64,    // a put that the peer counts like a message
  };

  struct Head {
    std::uint32_t label = 0;
    Kind kind = Kind::send;
    Local local = Local::bytes;
    Remote remote = Remote::address;
    std::uint8_t flags = 0;
  };

  Operation() = default;
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation() = default;

  bool has(Flag flag) const { return (head.flags & flag) != 0; }
  bool takes_credit() const { return head.kind == Kind::send ? !has(kControl) : has(kCounted); }
  bool is_put() const { return head.kind == Kind::write && head.remote == Remote::address; }
  std::size_t length() const;

  void carry(std::span<const std::byte> payload);
  void carry(std::initializer_list<std::uint64_t> words);
  void gather(std::span<const ibv_sge> from, bool borrowed);

  // Only a signalled operation has a continuation.
  void signal(const Continuation& next_step = {});

  Operation* next = nullptr;
  Channel* owner = nullptr;
  Head head;
  ibv_sge own_piece{reinterpret_cast<std::uintptr_t>(bytes), 0, 0};
  std::byte bytes[kMaxShort];

  std::array<ibv_sge, kMaxPieces> pieces{};
  std::size_t piece_count = 0;
  RemoteAddress remote;

  Continuation then;
  SendBuffer* bounce = nullptr;  // holds `bytes`, where the queue pair has too little inline room
  const QueuePair* posted_on = nullptr;
  int requests = 0;               // that end with it
  std::uint32_t last_packet = 0;  // counted from the oldest operation that was in doubt
};

// First in, first out.
class OperationList {
 public:
  OperationList() = default;
  OperationList(const OperationList&) = delete;
  OperationList& operator=(const OperationList&) = delete;
  ~OperationList() = default;

  bool empty() const { return first_ == nullptr; }
  Operation* first() const { return first_; }

  void push(Operation& operation) {
    operation.next = nullptr;
    *end_ = &operation;
    end_ = &operation.next;
  }

  // Takes off all up to `last`, and gives the first. They stay linked.
  Operation& pop_through(const Operation& last) {
    if (last.next == nullptr) end_ = &first_;
    return *std::exchange(first_, last.next);
  }
  Operation& pop() { return pop_through(*first_); }

  void append(OperationList& other) {
    while (!other.empty()) push(other.pop());
  }

 private:
  Operation* first_ = nullptr;
  Operation** end_ = &first_;
};

// An interface's operations. They are reused and never freed, so that steady traffic allocates nothing.
class OperationPool {
 public:
  bool has_idle() const { return idle_ != nullptr; }
  Operation& take_idle() { return *std::exchange(idle_, idle_->next); }

  Operation& take(Channel* owner, Operation::Head head) {
    if (!has_idle()) grow();
    Operation& operation = take_idle();
    operation.owner = owner;
    operation.head = head;
    operation.own_piece.length = 0;
    return operation;
  }

  void give_back(Operation& first, Operation& last) {
    last.posted_on = nullptr;
    last.next = std::exchange(idle_, &first);
  }

 private:
  void grow();

  Operation* idle_ = nullptr;
  std::deque<Operation> all_;
};

}  // namespace skua::rc
