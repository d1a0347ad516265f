#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "memory/buffer.h"

// A rank's two buffers. The source is written once, with words that depend on their position. A transfer
// that is to be checked starts at a shift of its own, so the bytes of any other transfer fail the check.
namespace skua::bench {

// One message: where it lands, where it starts before the shift, and the rank that it comes from.
struct Message {
  std::uint64_t to;
  std::uint64_t from;
  std::uint64_t peer;

  bool operator==(const Message&) const = default;
};

struct Words {
  static constexpr std::uint64_t kMultiplier = 0x9e3779b97f4a7c15;
  static constexpr int kPeerShift = 40;

  // `position` counts bytes. The kernel computes the same.
  std::uint64_t at(std::uint64_t peer, std::uint64_t position) const {
    const std::uint64_t product = ((peer << kPeerShift) + position / 8 + 1) * kMultiplier;
    return ((product ^ (product >> 32)) & mask) + bias;
  }

  std::uint64_t mask = ~std::uint64_t{0};
  std::uint64_t bias = 0;
};

// Fills, checks or copies all of its messages in one launch, and waits for it. Sizes are multiples of 8.
class Kernel {
 public:
  virtual ~Kernel() = default;

  virtual void fill(const Buffer& buffer, std::uint64_t peer, Words words) = 0;
  // Gives a message with a wrong byte, or null.
  virtual const Message* check(const Buffer& buffer, std::span<const Message> messages, std::size_t size,
                               std::size_t shift, Words words) = 0;
  virtual void copy(const Buffer& to, const Buffer& from, std::span<const Message> messages, std::size_t size,
                    std::size_t shift) = 0;
};

// For the current NVIDIA GPU.
std::unique_ptr<Kernel> load_kernel();

class Payload {
 public:
  static constexpr std::size_t kShiftUnit = 512;
  static constexpr std::size_t kShifts = 2048;

  // Without a kernel, the CPU fills and checks.
  Payload(Memory memory, std::size_t size, Kernel* kernel);

  void fill_source(std::uint64_t peer, Words words) { fill(source, peer, words); }

  // Throws at the first wrong word.
  void check(std::span<const Message> messages, std::size_t size, std::size_t shift, Words words) const;

  Buffer source;
  Buffer destination;

 private:
  void fill(Buffer& buffer, std::uint64_t peer, Words words);
  void check_on_cpu(const Message& message, std::size_t size, std::size_t shift, Words words) const;

  Kernel* kernel_;
};

}  // namespace skua::bench
