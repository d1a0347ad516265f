#include "memory/buffer.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "config.h"
#include "memory/allocator.h"
#include "memory/compute_load.h"

namespace skua::bench {
namespace {

constexpr std::array<std::string_view, 17> kNames = {
    "host",        "cuda",      "cuda-managed", "cuda-vmm",      "cuda-vmm-nordma", "cuda-pool",
    "cuda-pinned", "rocm",      "rocm-managed", "rocm-pinned",   "cuda-vmm-fd",     "cuda-vmm-single",
    "rocm-vmm",    "rocm-pool", "rocm-fine",    "rocm-uncached", "rocm-registered"};

// Patterns pass through the host in pieces, so that checking a buffer adds little resident memory.
constexpr std::size_t kPiece = std::size_t{1} << 20;

class HostBlock : public Block {
 public:
  explicit HostBlock(std::size_t size) {
    void* address = nullptr;
    if (posix_memalign(&address, sysconf(_SC_PAGESIZE), size) != 0) {
      throw std::runtime_error("cannot allocate " + std::to_string(size) + " bytes of host memory");
    }
    data = static_cast<std::byte*>(address);
  }
  ~HostBlock() override { std::free(data); }
};

constexpr Allocator kHostAllocator = {[] { return 1; }, [](int) {},
                                      [](Memory, std::size_t size, int) -> std::unique_ptr<Block> {
                                        return std::make_unique<HostBlock>(size);
                                      }};

const Allocator& allocator_of(Memory memory) {
  if (memory == Memory::host) return kHostAllocator;
#ifdef HAVE_CUDA
  if (name_of(memory).starts_with("cuda")) return kCudaAllocator;
#endif
#ifdef HAVE_HIP
  if (name_of(memory).starts_with("rocm")) return kHipAllocator;
#endif
  throw std::runtime_error("this program was built without the headers for " + std::string(name_of(memory)));
}

// Calls visit(position, scratch) for each piece of `length` bytes, until one gives a mismatch.
template <class Visit>
std::optional<Mismatch> for_each_piece(std::size_t length, Visit visit) {
  std::vector<std::byte> scratch(std::min(length, kPiece));
  for (std::size_t position = 0; position < length; position += kPiece) {
    const std::span piece(scratch.data(), std::min(kPiece, length - position));
    if (const std::optional<Mismatch> mismatch = visit(position, piece)) return mismatch;
  }
  return std::nullopt;
}

}  // namespace

void* find_symbol(std::initializer_list<const char*> libraries, const char* symbol) {
  std::string first_error;
  for (const char* name : libraries) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) {
      if (void* found = dlsym(library, symbol)) return found;
      throw std::runtime_error(std::string(name) + " has no " + symbol);
    }
    if (first_error.empty()) first_error = dlerror();
  }
  throw std::runtime_error("no GPU driver: " + first_error);
}

std::span<const std::string_view> memory_names() { return kNames; }

std::string_view name_of(Memory memory) { return kNames.at(static_cast<std::size_t>(memory)); }

std::optional<Memory> memory_named(std::string_view name) {
  const auto* found = std::find(kNames.begin(), kNames.end(), name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<Memory>(found - kNames.begin());
}

bool is_host(Memory memory) {
  return memory == Memory::host || memory == Memory::cuda_pinned || memory == Memory::rocm_pinned ||
         memory == Memory::rocm_registered;
}

int device_count(Memory memory) noexcept {
  try {
    return allocator_of(memory).device_count();
  } catch (const std::exception&) {
    return 0;
  }
}

void select_device(Memory memory, int device) { allocator_of(memory).select_device(device); }

#ifndef HAVE_CUDA
std::unique_ptr<ComputeLoad> start_compute_load(int, Kernels) {
  throw std::runtime_error("this program was built without the headers for cuda");
}
#endif

Buffer::Buffer(Memory memory, std::size_t size, int device)
    : block_(allocator_of(memory).allocate(memory, std::max<std::size_t>(size, 1), device)),
      size_(size),
      memory_(memory) {}

Buffer::Buffer(Buffer&&) noexcept = default;
Buffer& Buffer::operator=(Buffer&&) noexcept = default;
Buffer::~Buffer() = default;

std::byte* Buffer::data() const { return block_->data; }

void Buffer::require_range(std::size_t offset, std::size_t length) const {
  if (offset > size_ || length > size_ - offset) throw std::runtime_error("a range ends outside its buffer");
}

void Buffer::upload(std::size_t offset, std::span<const std::byte> from) {
  require_range(offset, from.size());
  if (!from.empty()) block_->upload(offset, from);
}

void Buffer::download(std::size_t offset, std::span<std::byte> to) const {
  require_range(offset, to.size());
  if (!to.empty()) block_->download(offset, to);
}

std::vector<std::byte> Buffer::download() const {
  std::vector<std::byte> bytes(size_);
  download(0, bytes);
  return bytes;
}

void Buffer::fill(std::byte value, std::size_t offset, std::size_t length) {
  for_each_piece(length, [&](std::size_t position, std::span<std::byte> piece) {
    std::memset(piece.data(), std::to_integer<int>(value), piece.size());
    upload(offset + position, piece);
    return std::nullopt;
  });
}

std::optional<Mismatch> Buffer::check_fill(std::byte value, std::size_t offset, std::size_t length) const {
  return for_each_piece(length, [&](std::size_t position, std::span<std::byte> piece) {
    download(offset + position, piece);
    const auto wrong = std::find_if(piece.begin(), piece.end(), [&](std::byte got) { return got != value; });
    if (wrong == piece.end()) return std::optional<Mismatch>();
    return std::optional(Mismatch{position + static_cast<std::size_t>(wrong - piece.begin()), value, *wrong});
  });
}

void Buffer::write_pattern(std::uint64_t seed, std::size_t offset, std::size_t length) {
  for_each_piece(length, [&](std::size_t position, std::span<std::byte> piece) {
    bench::write_pattern(piece, seed, position);
    upload(offset + position, piece);
    return std::nullopt;
  });
}

std::optional<Mismatch> Buffer::check_pattern(std::uint64_t seed, std::size_t offset,
                                              std::size_t length) const {
  return for_each_piece(length, [&](std::size_t position, std::span<std::byte> piece) {
    download(offset + position, piece);
    return bench::check_pattern(piece, seed, position);
  });
}

}  // namespace skua::bench
