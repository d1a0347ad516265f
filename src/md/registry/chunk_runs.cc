#include "md/registry/chunk_runs.h"

#include "base/ucx/memory_events.h"
#include "md/gpu/vendors.h"

namespace skua::md {

void join_chunks_in_cache(Range buffer, Range limits) {
  if (!ucx::is_split_in_cache(buffer.begin, buffer.length())) return;
  const auto first = classify(reinterpret_cast<const void*>(buffer.begin));
  if (!first) return;
  Range run{first->base, first->base + first->length};
  bool registrable = first->rdma_capable && first->runtime->exports_across_chunks();
  const auto take_in = [&](std::uintptr_t address) {
    const auto chunk = first->runtime->classify(reinterpret_cast<const void*>(address));
    if (!chunk || chunk->kind != MemoryKind::vmm || chunk->device != first->device) return false;
    run = {std::min(run.begin, chunk->base), std::max(run.end, chunk->base + chunk->length)};
    registrable &= chunk->rdma_capable;
    return true;
  };
  while (run.begin > limits.begin && take_in(run.begin - 1)) continue;
  while (run.end < limits.end && take_in(run.end)) continue;
  const ucs_sys_device_t device =
      ucx::add_gpu_to_topology(first->runtime->devices()[first->device].pci_address, first->device);
  ucx::abi::MemoryAttributes none{};
  ucx::describe_memory({run.begin, run.length(), vendor_of(*first->runtime).device_type, device, registrable},
                       none);
}

}  // namespace skua::md
