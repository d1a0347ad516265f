#pragma once

#include <cuda.h>

#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "sim/core/engine.h"
#include "sim/core/memory.h"

// The handles of cuda.h point to these.
struct CUctx_st {
  CUdevice device = 0;
  unsigned long long id = 0;  // 0 while it is destroyed, or primary and not retained
  unsigned flags = 0;
  int references = 0;
  CUstream default_stream = nullptr;
};

struct CUstream_st {
  CUcontext context = nullptr;
  unsigned flags = 0;
  std::shared_ptr<skua::sim::Work> last;
};

struct CUmemPoolHandle_st {
  CUdevice device = 0;
  int physical_gpu = 0;
  unsigned handle_types = 0;
  std::uint32_t access = 0;  // a bit for each device
  bool imported = false;
  std::uint64_t name = 0;  // in every process, once it is exported
};

namespace skua::sim::cuda {

// CUDA_VISIBLE_DEVICES maps a process's devices to the host's GPUs.
int physical_gpu_of(CUdevice device);
std::optional<CUdevice> ordinal_of(int physical_gpu);
bool can_reach(CUdevice device, int physical_gpu);

struct Allocation : Region {
  Allocation(Kind kind, int gpu) : Region(Vendor::cuda, kind, gpu), physical_gpu(physical_gpu_of(gpu)) {}

  void grant(std::uint32_t devices) {
    access = devices;
    accessible = devices != 0;
  }

  bool is_open_to(CUdevice device) const {
    return (kind != Kind::vmm && kind != Kind::pool) || (access >> device & 1) != 0;
  }

  int physical_gpu;
  std::uint32_t access = 0;  // to VMM and pool memory: a bit for each device
  unsigned handle_types = 0;
  bool imported = false;
  bool host_located = false;    // VMM memory, which the CPU cannot touch even so
  CUcontext context = nullptr;  // none for VMM and pools
  CUmemoryPool pool = nullptr;
  CUmemGenericAllocationHandle handle = 0;
  std::uintptr_t reservation = 0;
  std::size_t reservation_length = 0;
  bool sync_memops = false;
};

enum class Needs : std::uint8_t { nothing, driver, context };

CUresult check(Needs needs);
bool is_device(CUdevice device);
CUcontext current_context();

std::shared_ptr<Allocation> find_allocation(CUdeviceptr address);
std::shared_ptr<Allocation> allocation_at(CUdeviceptr address);
void free_memory_of(CUcontext context);
// Like the real calls, this waits for the work that may still use the memory.
void free_after_work(const std::shared_ptr<Allocation>& region);
CUmemoryPool create_pool(const CUmemPoolHandle_st& pool);
// Applies cuMemSetAccess's list to a set of devices.
CUresult change_access(std::uint32_t& devices, int physical_gpu, const CUmemAccessDesc* list,
                       std::size_t count);

// Null for a bad handle. The default streams are those of the current context.
CUstream find_stream(CUstream handle);
void enqueue(CUstream stream, const std::shared_ptr<Work>& work);
CUresult synchronize(CUcontext context);  // null: all of them
void create_default_stream(CUcontext context);
void destroy_streams_of(CUcontext context);
void unload_modules_of(CUcontext context);
CUresult check_capture(std::string_view function);

}  // namespace skua::sim::cuda

#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
#define TRY(expression) \
  if (const CUresult status = (expression)) return status

// Opens a call that releases something. It ends with `return call.injected`.
#define ENTER_RELEASE(needs)                                                \
  const skua::sim::Call<CUresult> call(__func__, CUDA_ERROR_OUT_OF_MEMORY); \
  TRY(skua::sim::cuda::check_capture(__func__));                            \
  TRY(skua::sim::cuda::check(skua::sim::cuda::Needs::needs))
#define ENTER(needs)    \
  ENTER_RELEASE(needs); \
  TRY(call.injected)

// Defines a function that UCX's allocation hooks can patch. They move its first 12 bytes or so elsewhere,
// and understand few instructions.
#ifdef __x86_64__
#define HOOKABLE_ENTRY ".rept 4\n movl $0, %eax\n .endr\n jmp "
#else
#define HOOKABLE_ENTRY ".rept 4\n stp x29, x30, [sp, #-16]!\n .endr\n add sp, sp, #64\n b "
#endif
#define HOOKABLE(name) HOOKABLE_SYMBOL(name)
#define HOOKABLE_SYMBOL(symbol)                                                                       \
  asm(".pushsection .text\n .balign 16\n .globl " #symbol "\n .type " #symbol ", %function\n" #symbol \
      ":\n" HOOKABLE_ENTRY #symbol "_body\n .size " #symbol ", . - " #symbol "\n .popsection");       \
  extern "C" [[gnu::visibility("hidden")]] decltype(symbol) symbol##_body;                            \
  CUresult symbol##_body
