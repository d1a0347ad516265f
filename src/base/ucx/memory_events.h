#pragma once

#include <ucs/memory/memtype_cache.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "base/ucx/abi.h"

// What UCX keeps about GPU memory outside any memory domain: its caches, its hooks and its topology.
namespace skua::ucx {

struct MemoryRange {
  std::uintptr_t base;
  std::size_t length;
  ucs_memory_type_t type;
  ucs_sys_device_t device = UCS_SYS_DEVICE_ID_UNKNOWN;
  bool registrable = true;  // otherwise UCX 1.22 keeps it from its own InfiniBand domains
};

// Drops the range from UCX's registration caches and its memory-type cache.
void report_free(const MemoryRange& range);

// From now on, calls `listener` before GPU memory is freed, and with `may_be_live` for each report_free().
// Where the length is not known, the range is the allocation's first byte.
using FreedRangeListener = void (*)(std::uintptr_t begin, std::uintptr_t end, bool may_be_live);
void watch_gpu_frees(FreedRangeListener listener);

// Calls that listener, for a free that is about to happen and that UCX's hooks may not see.
void announce_gpu_free(std::uintptr_t begin, std::uintptr_t end);

// Answers what `attributes` asks for, except the dma-buf, and tells the memory-type cache.
void describe_memory(const MemoryRange& range, abi::MemoryAttributes& attributes);

// Whether the memory-type cache knows the start of the range, but cannot answer for all of it.
bool is_split_in_cache(std::uintptr_t base, std::size_t length);

// Whether this UCX has loaded a module of its own, such as "ucm_cuda".
bool has_module(const std::string& name);

// Whether UCX's own allocation hooks for "cuda" or "rocm" work in this process. Installs them if they can.
bool hooks_are_live(const std::string& vendor);

// Makes UCP ask the memory domains about each buffer, where a miss in the cache would mean "host".
void disable_memory_type_cache();

// Tells the memory-type cache of a range that UCX's own hooks do not report.
void report_allocation(const MemoryRange& range);

// Has `listener` called after each mmap() from now on, if UCX's hooks see those. The caller may be malloc.
// The cache exists afterwards, so that the listener can disable it.
using MappingListener = void (*)(int protection, int flags, int descriptor);
bool watch_mappings(MappingListener listener);

// Sends every library's calls of `symbol` to `replacement`, in the way of UCX's own ROCm hooks.
bool redirect_calls(const char* symbol, void* replacement);

// Whether UCX's settings allow hooks at all, and hooks in the code of CUDA's driver.
bool may_hook();
bool may_patch_cuda();

// Sends all calls of `function` to `replacement`, in the way of UCX's own CUDA hooks. It takes 50 ms, and
// fails on a function that has been patched already.
bool patch_function(const char* name, void* function, void* replacement, void** original);

// A vendor's GPU number `index` in UCX's topology, under the id that UCX's own CUDA transports give it.
ucs_sys_device_t add_gpu_to_topology(const std::string& pci_address, int index);

// Whether UCX's own verbs domain has found a Data Direct function beside this GPU, and registers there.
bool has_data_direct_nic(ucs_sys_device_t gpu);

}  // namespace skua::ucx
