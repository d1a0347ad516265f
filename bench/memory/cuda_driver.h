#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

#include "memory/allocator.h"

// DRIVER(f) is the CUDA driver's function f. CALL(f, ...) calls it, and throws if it fails.
#define DRIVER(function) SKUA_BENCH_FUNCTION(function, "libcuda.so.1")
#define CALL(function, ...) ::skua::bench::check_cuda(#function, DRIVER(function)(__VA_ARGS__))

namespace skua::bench {

inline void check_cuda(const char* call, CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  DRIVER(cuGetErrorName)(result, &name);
  throw std::runtime_error(std::string(call) + " failed: " + (name ? name : std::to_string(result)));
}

}  // namespace skua::bench
