// Modules and launches. Of all kernels only skua's copy kernel runs, from what its parameter says.
#include <atomic>
#include <cstring>
#include <deque>
#include <string_view>

#include "md/cuda/kernel_source.h"
#include "sim/cuda/driver.h"

using namespace skua::sim;
using namespace skua::sim::cuda;
namespace kernel = skua::md::cuda::kernel;

struct CUfunc_st {
  CUcontext context;
  std::size_t inline_pieces;
};

struct CUmod_st {
  Counted counted{"module"};
  CUcontext context = current_context();
  std::string text;
  std::deque<CUfunc_st> functions;
};

struct CUlinkState_st {
  Counted counted{"module"};
  std::string text;
};

namespace {

auto& modules() { return immortal<std::map<CUmodule, std::unique_ptr<CUmod_st>>>(); }

// Unlike a copy engine, a kernel reaches only what is mapped for its own GPU.
Extents reach(CUdevice device, std::uintptr_t address, std::size_t length) {
  Extents extents = resolve(Vendor::cuda, address, length);
  for (const Extent& extent : extents) {
    const auto& region = static_cast<const Allocation&>(*extent.region);
    if (!region.is_open_to(device) || (region.kind == Kind::device && region.gpu != device)) return {};
  }
  return extents;
}

struct Launch {
  CUdevice device;
  kernel::Header header;
  std::vector<kernel::Piece> pieces;
  Extent status_memory;
  std::uint32_t outcome = kernel::kCopied;

  kernel::Status& status() const { return *reinterpret_cast<kernel::Status*>(status_memory.bytes()); }

  void start(Work& work) {
    if (status_memory.region->released) crash("host memory was freed under a kernel");
    if (header.cancellable != 0) {
      std::atomic_ref(status().started).store(1);
      outcome += std::atomic_ref(status().cancelled).load();
    }
    if (outcome != kernel::kCopied) return;
    if (header.table != 0) {
      const Extents table = reach(device, header.table, pieces.size() * sizeof(kernel::Piece));
      if (table.empty()) crash("a kernel's table is not in pinned memory");
      std::memcpy(pieces.data(), table[0].bytes(), table[0].length);
    }
    for (const auto& [destination, source, length] : pieces) {
      const Extents to = reach(device, destination, length);
      const Extents from = reach(device, source, length);
      if (to.empty() || from.empty())
        crash("a kernel used a bad address, which ends the context on a real GPU");
      work.add_copy(to, from);
    }
  }
};

}  // namespace

void skua::sim::cuda::unload_modules_of(CUcontext context) {
  std::erase_if(modules(), [&](const auto& entry) { return entry.first->context == context; });
}

CUresult cuLinkCreate(unsigned, CUjit_option*, void**, CUlinkState* stateOut) {
  ENTER(context);
  *stateOut = new CUlinkState_st;
  return CUDA_SUCCESS;
}

CUresult cuLinkAddData(CUlinkState state, CUjitInputType type, void* data, size_t size, const char*, unsigned,
                       CUjit_option*, void**) {
  ENTER(context);
  REQUIRE(type == CU_JIT_INPUT_PTX && size == std::strlen(static_cast<char*>(data)) + 1, INVALID_VALUE);
  state->text += static_cast<char*>(data);
  return CUDA_SUCCESS;
}

CUresult cuLinkComplete(CUlinkState state, void** cubinOut, size_t* sizeOut) {
  ENTER(context);
  *cubinOut = state->text.data();
  *sizeOut = state->text.size() + 1;
  return CUDA_SUCCESS;
}

CUresult cuLinkDestroy(CUlinkState state) {
  ENTER_RELEASE(driver);
  delete state;
  return call.injected;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER(context);
  const std::string_view text(static_cast<const char*>(image));
  const bool has_kernels = text.find(".entry") != std::string_view::npos;
  REQUIRE(!has_kernels || text.find(".entry " + kernel::entry_name(kernel::kInlinePieces[0])) != text.npos,
          NOT_SUPPORTED);
  REQUIRE(free_device_memory() >= kLargePage, OUT_OF_MEMORY);
  wait_for_application_kernel(true);
  *module = new CUmod_st;
  (*module)->text = text;
  modules()[*module].reset(*module);
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod) {
  ENTER_RELEASE(context);
  wait_for_application_kernel(false);
  REQUIRE(modules().erase(hmod), INVALID_HANDLE);
  return call.injected;
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  ENTER(context);
  REQUIRE(modules().contains(hmod), INVALID_HANDLE);
  for (const std::size_t pieces : kernel::kInlinePieces) {
    if (name != kernel::entry_name(pieces) || hmod->text.find(name + std::string("(")) == std::string::npos)
      continue;
    *hfunc = &hmod->functions.emplace_back(CUfunc_st{hmod->context, pieces});
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ, unsigned,
                        CUstream hStream, void** kernelParams, void**) {
  ENTER(context);
  REQUIRE((hStream = find_stream(hStream)) && f->context == hStream->context, INVALID_HANDLE);
  REQUIRE(gridDimX > 0 && gridDimY > 0 && gridDimY < 65536 && gridDimZ == 1, INVALID_VALUE);
  REQUIRE(blockDimX == kernel::kThreads && blockDimY == 1 && blockDimZ == 1, INVALID_VALUE);
  const auto& parameter = *static_cast<const kernel::Parameter*>(kernelParams[0]);
  const CUdevice device = f->context->device;
  const Extents status = reach(device, parameter.header.status, sizeof(kernel::Status));
  const bool by_value = parameter.header.table == 0;
  if (status.empty() || parameter.header.counter >= kernel::kCounters ||
      (by_value && gridDimX > f->inline_pieces))
    crash("the copy kernel got a bad parameter");
  auto launch = std::make_shared<Launch>(Launch{device, parameter.header, {}, status[0]});
  launch->pieces.resize(gridDimX);
  if (by_value) std::copy_n(parameter.pieces.begin(), gridDimX, launch->pieces.begin());

  auto work = std::make_shared<Work>();
  work->computes = true;
  work->first = [launch](Work& self) { launch->start(self); };
  work->then = [launch](bool succeeded) {
    if (succeeded) std::atomic_ref(launch->status().outcome).store(launch->outcome);
  };
  enqueue(hStream, work);
  return CUDA_SUCCESS;
}
