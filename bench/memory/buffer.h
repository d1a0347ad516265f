#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "memory/pattern.h"

// Memory as applications allocate it, through CUDA and HIP opened at run time. It shares no code with
// the plugins. Failures throw std::runtime_error, with the call and the driver's answer.
namespace skua::bench {

enum class Memory : std::uint8_t {
  host,
  cuda,
  cuda_managed,
  cuda_vmm,  // two or more chunks behind one range, with the RDMA flag if the GPU takes it
  cuda_vmm_nordma,
  cuda_pool,  // stream-ordered, as cudaMallocAsync gives it
  cuda_pinned,
  rocm,
  rocm_managed,
  rocm_pinned,
  cuda_vmm_fd,      // as PyTorch's expandable segments: chunks of 20 MiB that export as POSIX descriptors
  cuda_vmm_single,  // one chunk
  rocm_vmm,         // hipMemMap: two or more chunks behind one range
  rocm_pool,        // hipMallocAsync
  rocm_fine,
  rocm_uncached,
  rocm_registered,  // hipHostRegister
};

// "cuda-vmm-nordma" and so on, in the order of the enumeration.
std::span<const std::string_view> memory_names();
std::string_view name_of(Memory memory);
std::optional<Memory> memory_named(std::string_view name);

// Whether UCX sees it as host memory, and the CPU may touch it.
bool is_host(Memory memory);

// How many GPUs can allocate it: 0 without a driver, 1 for plain host memory.
int device_count(Memory memory) noexcept;

// Makes the GPU the calling thread's current one, as cudaSetDevice and hipSetDevice do.
void select_device(Memory memory, int device);

class Block;

// Each call that reaches a driver selects the buffer's device. Copies have finished when they return,
// and wait for no stream but the default one.
class Buffer {
 public:
  Buffer(Memory memory, std::size_t size, int device = 0);
  Buffer(Buffer&&) noexcept;
  Buffer& operator=(Buffer&&) noexcept;
  ~Buffer();

  std::byte* data() const;
  std::size_t size() const { return size_; }
  Memory memory() const { return memory_; }

  void upload(std::size_t offset, std::span<const std::byte> from);
  void download(std::size_t offset, std::span<std::byte> to) const;
  std::vector<std::byte> download() const;

  // The offset in a Mismatch counts from `offset`, where the pattern starts too.
  void fill(std::byte value, std::size_t offset, std::size_t length);
  std::optional<Mismatch> check_fill(std::byte value, std::size_t offset, std::size_t length) const;
  void write_pattern(std::uint64_t seed, std::size_t offset, std::size_t length);
  std::optional<Mismatch> check_pattern(std::uint64_t seed, std::size_t offset, std::size_t length) const;

  void fill(std::byte value) { fill(value, 0, size_); }
  void write_pattern(std::uint64_t seed) { write_pattern(seed, 0, size_); }
  std::optional<Mismatch> check_pattern(std::uint64_t seed) const { return check_pattern(seed, 0, size_); }

 private:
  void require_range(std::size_t offset, std::size_t length) const;

  std::unique_ptr<Block> block_;
  std::size_t size_;
  Memory memory_;
};

}  // namespace skua::bench
