#include "base/ucx/plugin.h"

#include "tl/shm/interface.h"
#include "tl/wire/domain.h"

namespace skua::shm {
namespace {

constexpr const char* kName = "skua_shm";

class Domain final : public wire::Domain {
 public:
  explicit Domain(const Settings& settings) : wire::Domain(settings, wire::is_chosen(kName)) {}

  // Stock transports call it so too, and UCP takes one lane from each device.
  std::vector<ucx::TransportDevice> devices() const override {
    // Staging is all that this wire does: unless it was asked for, it leaves the buffers to one that can.
    if (!carries_host() && !registry().settings().allows(Route::staged)) return {};
    return {{"memory", UCT_DEVICE_TYPE_SHM}};
  }

  Result<std::unique_ptr<ucx::Interface>> open_interface(const ucx::InterfaceArguments& arguments) override {
    return Interface::open(arguments);
  }
};

constexpr ucx::Plugin kPlugin{
    .name = kName,
    .domain_names = [] { return std::vector<std::string>{kName}; },
    .open_domain = [](const std::string& /*name*/, const Settings& settings,
                      const void* /*texts*/) -> Result<std::unique_ptr<ucx::Domain>> {
      return std::unique_ptr<ucx::Domain>(std::make_unique<Domain>(settings));
    },
    .unpack_key = wire::Domain::unpack_key,
    .compare_keys = wire::Domain::compare_keys,
};

}  // namespace
}  // namespace skua::shm

extern "C" ucs_status_t ucs_module_global_init() { return skua::ucx::load(skua::shm::kPlugin); }
