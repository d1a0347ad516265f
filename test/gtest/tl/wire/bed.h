#pragma once

#include <gtest/gtest.h>
#include <ucs/type/status.h>

#include <chrono>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "gtest/support/sizes.h"
#include "memory/buffer.h"

// These tests run on the wire that SKUA_WIRE names (skua_shm by default), with whichever GPUs there are.
namespace skua::test {

using bench::Memory;
using namespace std::chrono_literals;

inline std::string wire_name() {
  const char* name = std::getenv("SKUA_WIRE");
  return name != nullptr ? name : "skua_shm";
}
inline bool on_shm() { return wire_name() == "skua_shm"; }

inline void require(ucs_status_t status, const char* what) {
  if (status != UCS_OK) throw std::runtime_error(std::string(what) + ": " + ucs_status_string(status));
}

// The first kind of GPU memory that this machine has.
inline Memory gpu_memory() { return bench::device_count(Memory::cuda) > 0 ? Memory::cuda : Memory::rocm; }

// Memory that every wire stages.
inline Memory staged_memory() {
  return gpu_memory() == Memory::cuda ? Memory::cuda_pool : Memory::rocm_managed;
}

// Calls `progress` until `reached`, for no longer than any fault may take.
template <class Progress, class Condition>
bool eventually(Progress progress, Condition reached, std::chrono::milliseconds patience = 30s) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!reached()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    if (progress() == 0) std::this_thread::yield();
  }
  return true;
}

class ScopedEnvironment {
 public:
  ScopedEnvironment(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ScopedEnvironment(const ScopedEnvironment&) = delete;
  ScopedEnvironment& operator=(const ScopedEnvironment&) = delete;
  ~ScopedEnvironment() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

// A message's worth of memory at an odd offset, between guard bytes.
class Guarded {
 public:
  Guarded(Memory memory, std::size_t length) : buffer_(memory, length + 2 * kGuard), length_(length) {
    clear();
  }

  std::byte* data() const { return buffer_.data() + kGuard; }
  std::uint64_t address() const { return reinterpret_cast<std::uint64_t>(data()); }
  std::size_t size() const { return length_; }

  void clear() { buffer_.fill(kBlank); }
  void write(std::uint64_t seed, std::size_t at, std::size_t length) {
    buffer_.write_pattern(seed, kGuard + at, length);
  }
  void write(std::uint64_t seed) { write(seed, 0, length_); }

  bool is_blank() const { return !buffer_.check_fill(kBlank, 0, buffer_.size()); }
  testing::AssertionResult holds(std::uint64_t seed) const { return holds(seed, 0, length_); }
  testing::AssertionResult holds(std::uint64_t seed, std::size_t at, std::size_t length) const {
    if (const auto wrong = buffer_.check_pattern(seed, kGuard + at, length)) {
      return testing::AssertionFailure() << wrong->describe();
    }
    if (buffer_.check_fill(kBlank, 0, kGuard) || buffer_.check_fill(kBlank, kGuard + length_, kGuard)) {
      return testing::AssertionFailure() << "a guard byte has changed";
    }
    return testing::AssertionSuccess();
  }

 private:
  static constexpr std::size_t kGuard = 67;
  static constexpr std::byte kBlank{0xa5};

  bench::Buffer buffer_;
  std::size_t length_;
};

}  // namespace skua::test
