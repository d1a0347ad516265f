#include "base/ucx/domain.h"

#include <climits>
#include <cstring>

#include "base/log.h"
#include "base/ucx/boundary.h"
#include "base/ucx/version.h"

namespace skua::ucx {
namespace {

Domain& self(abi::Domain* domain) { return *static_cast<Domain*>(domain); }

ucs_status_t report(const Error& error, std::uint64_t flags) {
  return log::report(error,
                     (flags & UCT_MD_MEM_FLAG_HIDE_ERRORS) != 0 ? log::Level::debug : log::Level::error);
}

ucs_status_t status_of(const Result<>& result) { return result ? UCS_OK : log::report(result.error()); }

ucs_status_t query(abi::Domain* domain, abi::DomainAttributes* attributes) {
  return guarded([&] {
    attributes->max_reg = ULONG_MAX;
    attributes->reg_alignment = 1;
    std::memset(&attributes->local_cpus, 0xff, sizeof attributes->local_cpus);
    std::memcpy(attributes->component_name, domain->component->name, UCT_COMPONENT_NAME_MAX);
    std::memcpy(attributes->global_id, domain->component->name, UCT_COMPONENT_NAME_MAX);
    self(domain).describe(*attributes);
    return UCS_OK;
  });
}

ucs_status_t allocate(abi::Domain* domain, std::size_t* length, void** address, ucs_memory_type_t type,
                      ucs_sys_device_t device, unsigned flags, const char* /*name*/, uct_mem_h* handle) {
  return guarded([&] {
    const auto memory = self(domain).allocate(*length, type, device);
    // UCX offers an allocation to every domain in turn.
    if (!memory && memory.error().status == UCS_ERR_UNSUPPORTED) return UCS_ERR_UNSUPPORTED;
    if (!memory) return report(memory.error(), flags);
    *address = memory->address;
    *length = memory->length;
    *handle = memory->handle;
    return UCS_OK;
  });
}

ucs_status_t allocate_until18(abi::Domain* domain, std::size_t* length, void** address,
                              ucs_memory_type_t type, unsigned flags, const char* name, uct_mem_h* handle) {
  return allocate(domain, length, address, type, UCS_SYS_DEVICE_ID_UNKNOWN, flags, name, handle);
}

ucs_status_t register_memory(abi::Domain* domain, void* address, std::size_t length,
                             const abi::RegisterParameters* parameters, uct_mem_h* handle) {
  return guarded([&] {
    const bool has_flags = abi::has_field(parameters->field_mask, abi::RegisterParameters::kFlags);
    const std::uint64_t flags = has_flags ? parameters->flags : std::uint64_t{UCT_MD_MEM_ACCESS_ALL};
    const auto registered = self(domain).register_memory(address, length, flags);
    if (!registered) return report(registered.error(), flags);
    *handle = *registered;
    return UCS_OK;
  });
}

ucs_status_t deregister_memory(abi::Domain* domain, const abi::DeregisterParameters* parameters) {
  using Parameters = abi::DeregisterParameters;
  const auto has = [&](unsigned field) { return abi::has_field(parameters->field_mask, field); };
  const bool invalidate = has(Parameters::kFlags) && (parameters->flags & Parameters::kInvalidate) != 0;
  if (!has(Parameters::kHandle) || (invalidate && !has(Parameters::kCompletion)))
    return UCS_ERR_INVALID_PARAM;
  return guarded([&] {
    return status_of(
        self(domain).deregister_memory(parameters->memh, invalidate ? parameters->comp : nullptr));
  });
}

ucs_status_t pack_key(abi::Domain* domain, uct_mem_h handle, void* address, std::size_t length,
                      const abi::PackParameters* parameters, void* packed) {
  if (abi::has_field(parameters->field_mask, abi::PackParameters::kFlags) &&
      (parameters->flags & abi::PackParameters::kExport) != 0) {
    return UCS_ERR_UNSUPPORTED;
  }
  return guarded([&] { return status_of(self(domain).pack_key(handle, address, length, packed)); });
}

constexpr abi::DomainOperations kOperations{
    .close = [](abi::Domain* domain) { delete &self(domain); },
    .query = query,
    .mem_alloc = allocate,
    .mem_free =
        [](abi::Domain* domain, uct_mem_h handle) {
          return guarded([&] { return status_of(self(domain).free(handle)); });
        },
    .mem_advise = Unsupported(),
    .mem_reg = register_memory,
    .mem_dereg = deregister_memory,
    .mem_query =
        [](abi::Domain* domain, const void* address, std::size_t length, abi::MemoryAttributes* attributes) {
          return guarded([&] { return self(domain).query_memory(address, length, *attributes); });
        },
    .mkey_pack = pack_key,
    .mem_attach = Unsupported(),
    .detect_memory_type =
        [](abi::Domain* domain, const void* address, std::size_t length, ucs_memory_type_t* type) {
          return guarded([&] { return self(domain).detect_memory(address, length, *type); });
        },
    .mem_elem_pack = Unsupported(),
};

const abi::DomainOperations* operations() {
  static const abi::DomainOperations table = [] {
    abi::DomainOperations fitted = kOperations;
    if (!runs_since(19)) fitted.mem_alloc_until18 = allocate_until18;
    return fitted;
  }();
  return &table;
}

}  // namespace

Domain::Domain() : abi::Domain{operations(), nullptr} {}

Result<> Domain::pack_key(uct_mem_h /*handle*/, void* /*address*/, std::size_t /*length*/, void* /*packed*/) {
  return {};
}

Result<AllocatedMemory> Domain::allocate(std::size_t /*length*/, ucs_memory_type_t /*type*/,
                                         ucs_sys_device_t /*device*/) {
  return fail(UCS_ERR_UNSUPPORTED, "{} does not allocate memory", component->name);
}

Result<> Domain::free(uct_mem_h /*handle*/) {
  return fail(UCS_ERR_UNSUPPORTED, "{} does not allocate memory", component->name);
}

ucs_status_t Domain::query_memory(const void* /*address*/, std::size_t /*length*/,
                                  abi::MemoryAttributes& /*attributes*/) {
  return UCS_ERR_UNSUPPORTED;
}

ucs_status_t Domain::detect_memory(const void* /*address*/, std::size_t /*length*/,
                                   ucs_memory_type_t& /*type*/) {
  return UCS_ERR_UNSUPPORTED;
}

}  // namespace skua::ucx
