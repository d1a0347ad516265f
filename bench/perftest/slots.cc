#include "perftest/slots.h"

#include <fmt/core.h>

#include <stdexcept>

namespace skua::perftest {
namespace {

constexpr std::size_t kPage = 4096;

std::size_t guard_length(const Case& setup) { return setup.verify ? kPage : 0; }

std::uint64_t seed_of(const Case& setup, std::uint64_t number) { return (setup.seed << 32) + number; }

}  // namespace

Slots::Slots(const Case& setup, std::uint64_t count, Memory memory, int device, std::byte guard)
    : setup_(setup),
      count_(count),
      guard_(guard),
      lead_(guard_length(setup) + setup.offset),
      stride_((lead_ + setup.size + guard_length(setup)) / kPage * kPage + kPage),
      buffer_(memory, count * stride_, device) {
  buffer_.fill(guard);
}

void Slots::write_message(std::uint64_t number) {
  if (setup_.verify) buffer_.write_pattern(seed_of(setup_, number), position(number), setup_.size);
}

void Slots::check_message(std::uint64_t number) const {
  if (!setup_.verify) return;
  if (const auto wrong = buffer_.check_pattern(seed_of(setup_, number), position(number), setup_.size)) {
    throw std::runtime_error(fmt::format("wrong data in message {}: {}", number, wrong->describe()));
  }
}

void Slots::check_guards() const {
  if (!setup_.verify) return;
  for (std::uint64_t slot = 0; slot < count_; ++slot) {
    if (const auto wrong = buffer_.check_fill(guard_, slot * stride_, lead_)) {
      throw std::runtime_error(
          fmt::format("a guard byte was overwritten, {} before a message's start", lead_ - wrong->offset));
    }
    const std::size_t end = position(slot) + setup_.size;
    if (const auto wrong = buffer_.check_fill(guard_, end, (slot + 1) * stride_ - end)) {
      throw std::runtime_error(
          fmt::format("a guard byte was overwritten, {} past a message's end", wrong->offset + 1));
    }
  }
}

void Slots::set_last_byte(std::uint64_t number, std::byte value) {
  buffer_.upload(position(number) + setup_.size - 1, {&value, 1});
}

std::byte Slots::last_byte(std::uint64_t number) const {
  std::byte value{};
  buffer_.download(position(number) + setup_.size - 1, {&value, 1});
  return value;
}

}  // namespace skua::perftest
