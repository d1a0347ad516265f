#include "md/gpu/vendor_table.h"

#include "md/route/decision.h"

namespace skua::md {

// Each is defined in its vendor's folder.
extern const RouteRules kCudaRouteRules, kRocmRouteRules;

std::span<const RouteRules* const> vendor_table() {
  static constexpr const RouteRules* kTable[] = {&kCudaRouteRules, &kRocmRouteRules};
  return kTable;
}

std::uint64_t gpu_memory_types() {
  std::uint64_t types = 0;
  for (const RouteRules* vendor : vendor_table()) types |= vendor->memory_types;
  return types;
}

std::vector<std::string> plugin_names() {
  std::vector<std::string> names;
  for (const RouteRules* vendor : vendor_table()) names.emplace_back(vendor->family.name);
  names.insert(names.end(), {"rc", "shm"});
  return names;
}

}  // namespace skua::md
