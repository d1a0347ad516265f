#include "base/ucx/plugin.h"

#include "tl/shm/interface.h"
#include "tl/wire/domain.h"

namespace skua::shm {
namespace {

constexpr const char* kName = "skua_shm";
constexpr const char* kMixedDomain = "skua_shm_mixed";

class Domain final : public wire::Domain {
 public:
  Domain(const Settings& settings, wire::Role role, bool offered)
      : wire::Domain(settings, role), offered_(offered) {}

  // Stock transports call theirs "memory", and UCP takes one lane for host memory from each device.
  std::vector<ucx::TransportDevice> offered_devices() const override {
    if (!offered_) return {};
    return {{role() == wire::Role::mixed ? "host-gpu" : "memory", UCT_DEVICE_TYPE_SHM}};
  }

  Result<std::unique_ptr<ucx::Interface>> open_interface(const ucx::InterfaceArguments& arguments) override {
    return Interface::open(arguments);
  }

 private:
  bool offered_;
};

// Unless it was asked for, a domain that has no route leaves the buffers to a transport that has one.
Result<std::unique_ptr<ucx::Domain>> open_domain(const std::string& name, const Settings& settings,
                                                 const void* /*texts*/) {
  wire::Role role = wire::role_of(name);
  const bool stages = settings.allows(Route::staged);
  bool offered =
      role == wire::Role::all || stages || settings.allows(Route::ipc) || settings.allows(Route::relay);
  if (name == kMixedDomain) {
    offered = role == wire::Role::gpu && stages;
    role = wire::Role::mixed;
  }
  return std::unique_ptr<ucx::Domain>(std::make_unique<Domain>(settings, role, offered));
}

constexpr ucx::Plugin kPlugin{
    .name = kName,
    .domain_names = [] { return std::vector<std::string>{kName}; },
    .open_domain = open_domain,
    .unpack_key = wire::Domain::unpack_key,
    .compare_keys = wire::Domain::compare_keys,
};

// A component of its own, so that a program on UCT finds one domain under the wire's name.
constexpr ucx::Plugin kMixedPlugin{
    .name = kMixedDomain,
    .domain_names = [] { return std::vector<std::string>{kMixedDomain}; },
    .open_domain = open_domain,
    .unpack_key = wire::Domain::unpack_key,
    .compare_keys = wire::Domain::compare_keys,
    .transport = kName,
};

}  // namespace
}  // namespace skua::shm

extern "C" ucs_status_t ucs_module_global_init() {
  const ucs_status_t status = skua::wire::load(skua::shm::kPlugin);
  return status == UCS_OK ? skua::wire::load(skua::shm::kMixedPlugin) : status;
}
