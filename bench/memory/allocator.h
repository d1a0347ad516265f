#pragma once

#include <cstring>
#include <initializer_list>
#include <memory>

#include "memory/buffer.h"

// What Buffer asks of a vendor.
namespace skua::bench {

// One allocation, freed with the object. The copies that it inherits suit host memory.
class Block {
 public:
  Block() = default;
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  virtual void upload(std::size_t offset, std::span<const std::byte> from) {
    std::memcpy(data + offset, from.data(), from.size());
  }
  virtual void download(std::size_t offset, std::span<std::byte> to) const {
    std::memcpy(to.data(), data + offset, to.size());
  }

  std::byte* data = nullptr;
};

struct Allocator {
  int (*device_count)();
  void (*select_device)(int device);
  std::unique_ptr<Block> (*allocate)(Memory memory, std::size_t size, int device);
};

extern const Allocator kCudaAllocator;
extern const Allocator kHipAllocator;

// From the first of `libraries` that opens, which stays open.
void* find_symbol(std::initializer_list<const char*> libraries, const char* symbol);

}  // namespace skua::bench

// A driver's function, looked up on first use. Its header may map the name to a versioned symbol.
#define SKUA_BENCH_QUOTE(symbol) #symbol
#define SKUA_BENCH_FUNCTION(function, ...)                                      \
  ([] {                                                                         \
    static const auto found = reinterpret_cast<decltype(&(function))>(          \
        ::skua::bench::find_symbol({__VA_ARGS__}, SKUA_BENCH_QUOTE(function))); \
    return found;                                                               \
  }())
