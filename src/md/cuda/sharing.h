#pragma once

#include <memory>

#include "md/cuda/resources.h"
#include "md/gpu/runtime.h"

// GPU memory across processes: cuMemAlloc's by a legacy IPC handle, VMM's and a pool's by a descriptor.
namespace skua::md::cuda {

// `resources` are those of the allocation's or the user's context.
Result<SharedHandle> export_memory(const Resources& resources, const Allocation& allocation);
Result<std::unique_ptr<Mapping>> import_memory(const std::shared_ptr<Resources>& resources,
                                               const Allocation& user, const SharedHandle& shared,
                                               std::size_t length);
Result<std::unique_ptr<Mapping>> allocate_shareable(const std::shared_ptr<Resources>& resources,
                                                    std::size_t length);

}  // namespace skua::md::cuda
