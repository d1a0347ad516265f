#pragma once

#include <span>

#include "perftest/plan.h"

namespace skua::perftest {

// One allocation with room for several messages, used in turn. Under --verify they lie between guards.
class Slots {
 public:
  // A source and its target need different guards, or a copy that runs past both would not show.
  Slots(const Case& setup, std::uint64_t count, Memory memory, int device, std::byte guard);

  const bench::Buffer& buffer() const { return buffer_; }

  // From the allocation's start; the same on both sides.
  std::size_t position(std::uint64_t number) const { return number % count_ * stride_ + lead_; }
  std::span<std::byte> operator[](std::uint64_t number) const {
    return {buffer_.data() + position(number), setup_.size};
  }

  // These do nothing without --verify. The checks throw.
  void write_message(std::uint64_t number);
  void check_message(std::uint64_t number) const;
  void check_guards() const;

  void set_last_byte(std::uint64_t number, std::byte value);
  std::byte last_byte(std::uint64_t number) const;

 private:
  Case setup_;
  std::uint64_t count_;
  std::byte guard_;
  std::size_t lead_;
  std::size_t stride_;
  bench::Buffer buffer_;
};

}  // namespace skua::perftest
