#pragma once

#include <cuda.h>

#include <map>
#include <memory>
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

namespace skua::sim::cuda {

struct Allocation : Region {
  Allocation(Kind kind, int gpu) : Region(Vendor::cuda, kind, gpu) {}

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

// Null for a bad handle. The default streams are those of the current context.
CUstream find_stream(CUstream handle);
void enqueue(CUstream stream, const std::shared_ptr<Work>& work);
CUresult synchronize(CUcontext context);  // null: all of them
void create_default_stream(CUcontext context);
void destroy_streams_of(CUcontext context);

}  // namespace skua::sim::cuda

#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
#define TRY(expression) \
  if (const CUresult status = (expression)) return status

// Opens a call that releases something. It ends with `return call.injected`.
#define ENTER_RELEASE(needs)                                                \
  const skua::sim::Call<CUresult> call(__func__, CUDA_ERROR_OUT_OF_MEMORY); \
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
