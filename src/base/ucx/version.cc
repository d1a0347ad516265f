#include "base/ucx/version.h"

#include "base/ucx/abi.h"

namespace skua::ucx {

// Never destroyed: UCX may call us while the process exits.
const Result<Instance>& bound_instance() {
  static const auto& instance = *new Result<Instance>(Instance::used_by(skua_core_libuct()));
  return instance;
}

const Result<std::string>& running_version() {
  static const auto& version =
      *new Result<std::string>(bound_instance() ? bound_instance()->version() : bound_instance().error());
  return version;
}

bool runs_since(int minor) {
  static const int running = running_version() ? minor_of(*running_version()) : 0;
  return running >= minor;
}

}  // namespace skua::ucx

const void* skua_core_libuct() noexcept { return reinterpret_cast<const void*>(&uct_component_register); }
