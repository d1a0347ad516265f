#pragma once

#include <benchmark/benchmark.h>

#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

#include "base/result.h"
#include "md/gpu/runtime.h"
#include "memory/buffer.h"

namespace skua::micro {

using bench::Buffer;
using bench::Memory;
using benchmark::State;

// The first GPU of a vendor.
struct Gpu {
  Memory memory;
  const md::Runtime& runtime;
  const md::Device& device;
};

// What is timed. It may throw, which fails the benchmark and the program.
using Loop = std::function<void(State&)>;

// `prepare` runs once, however often the library repeats the loop. What the loop holds is released before
// the next benchmark is prepared.
void add(const std::string& name, std::function<Loop()> prepare);

// For a class with operator()(State&).
template <class Case, class... Arguments>
void add_case(const std::string& name, Arguments... arguments) {
  add(name, [=]() -> Loop {
    return [held = std::make_shared<Case>(arguments...)](State& state) { (*held)(state); };
  });
}

// Says in the report's header why something is not measured.
void leave_out(const std::string& name, const std::string& why);

inline void expect(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

template <class T>
T must(Result<T> result) {
  if (!result) throw std::runtime_error(result.error().message);
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

inline std::uintptr_t address_of(const Buffer& buffer) {
  return reinterpret_cast<std::uintptr_t>(buffer.data());
}
md::Allocation allocation_of(const Buffer& buffer);

void add_runtime_benchmarks(std::span<const Gpu> gpus);
void add_cache_benchmarks(std::span<const Gpu> gpus);
void add_staging_benchmarks(std::span<const Gpu> gpus);
void add_detection_benchmarks(std::span<const Gpu> gpus);
void add_idle_benchmarks();

}  // namespace skua::micro
