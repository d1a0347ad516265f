#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "tools/info/child.h"
#include "tools/info/survey.h"

// Trials on real GPU memory, for a child process. Each leaves its outcome in `trial`.
namespace skua::info {

// Registers a buffer. With `move_bytes`, also writes and reads it through the NIC. The plugins are loaded.
void try_zero_copy(Trial& trial, const md::Pairing& pairing, const NicPort& port, bool move_bytes,
                   const Announce& announce);

// Puts from one GPU buffer to another through UCP and skua's transfer engine, and times that.
void try_staged(Trial& trial, const Announce& announce);

// Gets and puts between this process and a second one, for each trial that `next` gives, up to one that dies.
// No driver has started yet.
void try_intra_node(const std::function<IntraNodeTrial*()>& next, const Announce& announce);

// Memory on the GPU of a trial.
class GpuBuffer {
 public:
  // VMM memory has a POSIX descriptor. No pool's memory can be had.
  static Result<GpuBuffer> allocate(const Trial& trial, std::size_t length,
                                    md::MemoryKind kind = md::MemoryKind::device);

  void* address() const { return memory_.get(); }
  const md::Allocation& allocation() const { return allocation_; }
  Result<> copy(md::Direction direction, std::span<std::byte> host) const;

 private:
  GpuBuffer() = default;

  std::shared_ptr<void> memory_;
  md::Allocation allocation_;
};

// Bytes that differ for each seed and each place.
std::vector<std::byte> make_pattern(std::size_t length, std::uint64_t seed);

// The error counts the wrong bytes `after` some step.
Result<> compare(std::span<const std::byte> found, std::span<const std::byte> wanted, const char* after);

}  // namespace skua::info
