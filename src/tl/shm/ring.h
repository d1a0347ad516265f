#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

// A queue of records in shared memory, with one writer and one reader. Each record starts a cache line with
// a header word that is zero until the record is complete, so a short message crosses in one line.
namespace skua::shm {

enum class RecordKind : std::uint8_t { message = 1, engine = 2, wrap = 3 };

struct RingControl {
  alignas(128) std::atomic<std::uint64_t> consumed;
  alignas(128) std::atomic<std::uint32_t> polled;  // the reader looks without being rung for
};

class Ring {
 public:
  static constexpr std::size_t kLine = 64;
  static constexpr std::size_t kHeader = 8;

  // `data` is a power of two long, and starts zeroed.
  Ring(RingControl& control, std::span<std::byte> data)
      : control_(control), data_(data.data()), size_(data.size()) {}

 protected:
  static constexpr std::size_t room_for(std::size_t length) {
    return (kHeader + length + kLine - 1) & ~(kLine - 1);
  }
  std::size_t offset() const { return position_ & (size_ - 1); }
  std::atomic_ref<std::uint64_t> header_at(std::uint64_t position) const {
    return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(data_ + (position & (size_ - 1))));
  }

  RingControl& control_;
  std::byte* data_;
  std::size_t size_;
  std::uint64_t position_ = 0;
  std::uint64_t consumed_ = 0;  // as last read, or written
};

class RingWriter : public Ring {
 public:
  using Ring::Ring;

  // Where up to `length` bytes can be written, or null while the ring is full.
  std::byte* reserve(std::size_t length) {
    const std::size_t room = room_for(length);
    const std::size_t skipped = offset() + room > size_ ? size_ - offset() : 0;
    const std::uint64_t end = position_ + skipped + room + kLine;
    if (end - consumed_ > size_) [[unlikely]] {
      consumed_ = control_.consumed.load(std::memory_order_acquire);
      if (end - consumed_ > size_) return nullptr;
    }
    if (skipped != 0) [[unlikely]] {
      publish(RecordKind::wrap, 0, 0, skipped);
    }
    return data_ + offset() + kHeader;
  }

  // Returns whether the reader must be rung for.
  bool commit(RecordKind kind, std::uint8_t id, std::size_t length) {
    publish(kind, id, length, room_for(length));
    return control_.polled.load() == 0 && control_.polled.exchange(1) == 0;
  }

 private:
  // Sequentially consistent, as RingReader::stop_polling() is: one of the two sees the other's store.
  void publish(RecordKind kind, std::uint8_t id, std::size_t length, std::size_t room) {
    header_at(position_ + room).store(0, std::memory_order_relaxed);
    header_at(position_).store(length | (std::uint64_t{id} << 32) |
                               (std::uint64_t{static_cast<std::uint8_t>(kind)} << 40));
    position_ += room;
  }
};

class RingReader : public Ring {
 public:
  struct Record {
    RecordKind kind;
    std::uint8_t id;
    std::span<std::byte> bytes;
  };
  enum class Outcome { empty, record, damaged };

  using Ring::Ring;

  bool empty() const { return header_at(position_).load(std::memory_order_acquire) == 0; }

  // The record stays valid until pop().
  Outcome peek(Record& record) {
    std::uint64_t header = header_at(position_).load(std::memory_order_acquire);
    if (static_cast<RecordKind>(header >> 40) == RecordKind::wrap && offset() != 0) [[unlikely]] {
      position_ += size_ - offset();
      header = header_at(position_).load(std::memory_order_acquire);
    }
    if (header == 0) return Outcome::empty;
    const auto length = static_cast<std::uint32_t>(header);
    if (room_for(length) > size_ - offset() || (header >> 48) != 0) return Outcome::damaged;
    record = {static_cast<RecordKind>(header >> 40),
              static_cast<std::uint8_t>(header >> 32),
              {data_ + offset() + kHeader, length}};
    return Outcome::record;
  }

  void pop(const Record& record) {
    position_ += room_for(record.bytes.size());
    if (position_ - consumed_ >= size_ / 8)
      control_.consumed.store(consumed_ = position_, std::memory_order_release);
  }

  // Asks the writer to ring for the next record. False if that has come already: go on polling.
  bool stop_polling() {
    control_.polled.store(0);
    return header_at(position_).load() == 0;
  }
};

}  // namespace skua::shm
