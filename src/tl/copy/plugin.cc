#include "tl/copy/plugin.h"

#include "tl/copy/domain.h"
#include "tl/copy/interface.h"

namespace skua::tl::copy {

// Under skua_run every rank has skua.
Domain::Domain(const md::Vendor& vendor, const Settings& settings)
    : GpuDomain(vendor, settings),
      watch_(stock_may_lack(vendor) && !settings.under_run ? vendor.name : nullptr) {}

Result<std::unique_ptr<ucx::Interface>> Domain::open_interface(const ucx::InterfaceArguments& arguments) {
  return Interface::open(arguments, outranks_stock(), watch_);
}

ucs_status_t Domain::query_memory(const void* address, std::size_t length,
                                  ucx::abi::MemoryAttributes& attributes) {
  const ucs_status_t status = GpuDomain::query_memory(address, length, attributes);
  if (status != UCS_OK) return status;
  watch_.on_buffer();
  // Any peer can read a buffer that stock verbs have registered.
  if ((attributes.field_mask & UCT_MD_MEM_ATTR_FIELD_DMABUF_FD) != 0 && attributes.dmabuf_fd >= 0)
    watch_.on_zero_copy();
  return status;
}

Result<std::unique_ptr<ucx::Domain>> open_domain(const md::Vendor& vendor, const Settings& settings) {
  return std::unique_ptr<ucx::Domain>(std::make_unique<Domain>(vendor, settings));
}

}  // namespace skua::tl::copy
