#pragma once

#include <memory>

#include "md/gpu/runtime.h"
#include "md/rocm/driver.h"

// GPU memory for NICs and for other processes.
namespace skua::md::rocm {

Result<std::unique_ptr<Dmabuf>> export_range(const Driver& driver, const Allocation& allocation,
                                             std::uintptr_t address, std::size_t length);

bool can_share(const Driver& driver);

// HSA's IPC handles are the second choice. They need amdgpu-dkms, or else make the importer wait for a thread
// of the owner, for ever if the memory has been freed meanwhile. Without dma-bufs they are of the first kind.
Result<SharedHandle> share_by_dmabuf(const Driver& driver, const Allocation& allocation);
Result<SharedHandle> share_by_ipc_handle(const Driver& driver, const Allocation& allocation);

Result<std::unique_ptr<Mapping>> import_shared(const Driver& driver, hsa_agent_t gpu,
                                               const SharedHandle& handle, std::size_t length);

}  // namespace skua::md::rocm
