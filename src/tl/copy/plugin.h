#pragma once

#include "base/ucx/plugin.h"
#include "md/gpu/runtime.h"
#include "md/gpu/vendors.h"
#include "tl/copy/census_transport.h"

namespace skua::tl::copy {

Result<std::unique_ptr<ucx::Domain>> open_domain(const md::Vendor& vendor, const Settings& settings);

// The whole of a vendor's plugin: its memory domain and copy transport, both named `name`.
template <const md::Vendor& kVendor>
ucs_status_t load(const char* name) noexcept {
  static const ucx::Plugin plugin{
      .name = name,
      .domain_names = [] { return std::vector<std::string>{plugin.name}; },
      .open_domain = [](const std::string&, const Settings& settings,
                        const void*) { return open_domain(kVendor, settings); },
      .prepare = [] { md::add_vendor(kVendor); },
  };
  const ucs_status_t status = ucx::load(kCensusPlugin);
  return status == UCS_OK ? ucx::load(plugin) : status;
}

}  // namespace skua::tl::copy
