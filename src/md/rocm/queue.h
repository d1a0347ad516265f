#pragma once

#include <memory>

#include "md/gpu/runtime.h"
#include "md/rocm/driver.h"

namespace skua::md::rocm {

// `gpu` owns each Copy's `device`, and `other`, a CPU or a GPU, its `host_on_gpu`.
std::unique_ptr<CopyQueue> create_queue(const Driver& driver, hsa_agent_t gpu, hsa_agent_t other,
                                        Direction direction);

}  // namespace skua::md::rocm
