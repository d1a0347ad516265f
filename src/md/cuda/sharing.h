#pragma once

#include <memory>

#include "md/cuda/driver.h"
#include "md/gpu/runtime.h"

// GPU memory across processes: cuMemAlloc's by a legacy IPC handle, VMM's and a pool's by a descriptor.
namespace skua::md::cuda {

Result<SharedHandle> export_memory(const Driver& driver, const Allocation& allocation);
Result<std::unique_ptr<Mapping>> import_memory(const Driver& driver, const Allocation& user,
                                               const SharedHandle& handle, std::size_t length);
Result<std::unique_ptr<Mapping>> allocate_shareable(const Driver& driver, const Allocation& user,
                                                    std::size_t length);

}  // namespace skua::md::cuda
