#pragma once

#include <optional>
#include <span>

#include "md/gpu/runtime.h"

// The vendors whose plugins this process has loaded.
namespace skua::md {

// `vendor` must live for ever. A second vendor of the same name is ignored.
void add_vendor(const Vendor& vendor);
std::span<const Vendor* const> vendors();

// Opens the driver of an added vendor on first use, and remembers the outcome.
const Result<Runtime*>& runtime_of(const Vendor& vendor);
const Vendor& vendor_of(const Runtime& runtime);

// See Vendor::is_dormant. False once runtime_of() has been called.
bool is_dormant(const Vendor& vendor);

// These leave a dormant driver alone.
bool has_gpu(const Vendor& vendor);
void flush_rdma_writes();

// Whether any vendor's driver shows a GPU.
bool any_gpu();

// Asks each vendor that has a GPU. Empty for host memory.
std::optional<Allocation> classify(const void* address);

}  // namespace skua::md
