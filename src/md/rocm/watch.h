#pragma once

#include <array>
#include <atomic>
#include <cstdint>

// What skua learns of ROCr without calling it, from the mappings that the process makes. ROCr maps a render
// node while it starts, and reserves the addresses of all GPU memory with PROT_NONE.
namespace skua::md::rocm {

bool awaits_start();       // Vendor::is_dormant
void watch_allocations();  // Vendor::watch_allocations
void hook_frees();         // Runtime::hook_frees

// Pages that were host memory when ROCr was last asked, and still are unless addresses were reserved since.
class HostPages {
 public:
  // To be read before asking. It is 0 where reservations go unseen.
  static std::uint64_t generation() { return reservations.load(std::memory_order_acquire); }

  bool holds(const void* address) const {
    const std::uint64_t page = page_of(address);
    return slots_[page % kSlots].load(std::memory_order_relaxed) == key_of(page, generation());
  }

  void add(const void* address, std::uint64_t asked_in) {
    const std::uint64_t page = page_of(address);
    if (asked_in != 0) slots_[page % kSlots].store(key_of(page, asked_in), std::memory_order_relaxed);
  }

  static inline std::atomic<std::uint64_t> reservations = 0;

 private:
  static constexpr std::size_t kSlots = 1024;

  static std::uint64_t page_of(const void* address) {
    return reinterpret_cast<std::uintptr_t>(address) >> 12;
  }

  // The slot gives the low 10 bits of the page. 26 more are enough, for GPU addresses have 48.
  static std::uint64_t key_of(std::uint64_t page, std::uint64_t generation) {
    return (generation << 27 | 1) ^ (page / kSlots) << 1;
  }

  std::array<std::atomic<std::uint64_t>, kSlots> slots_{};
};

}  // namespace skua::md::rocm
