#include <atomic>

#include "base/log.h"
#include "base/ucx/plugin.h"
#include "tl/rc/interface.h"
#include "tl/wire/domain.h"

namespace skua::rc {
namespace {

using verbs::Options;

constexpr const char* kName = "skua_rc";

class Domain final : public wire::Domain {
 public:
  Domain(const Settings& settings, wire::Role role, const Options& options, std::shared_ptr<Device> device)
      : wire::Domain(settings, role, std::make_unique<Nic>(std::move(device)),
                     {.entries = options.cache_entries}) {}

  void describe(ucx::abi::DomainAttributes& attributes) const override {
    wire::Domain::describe(attributes);
    if (used_without_ucp_) attributes.reg_mem_types |= UCS_BIT(UCS_MEMORY_TYPE_HOST);
  }

  std::vector<ucx::TransportDevice> offered_devices() const override {
    std::vector<ucx::TransportDevice> devices;
    for (std::string& name : verbs::Port::usable_names(device())) {
      devices.push_back({std::move(name), UCT_DEVICE_TYPE_NET, device().system_device()});
    }
    return devices;
  }

  // A program that opens an interface by itself has chosen it. Only UCP names the features that it wants.
  Result<std::unique_ptr<ucx::Interface>> open_interface(const ucx::InterfaceArguments& arguments) override {
    const bool for_ucp = (arguments.parameters.field_mask & UCT_IFACE_PARAM_FIELD_FEATURES) != 0;
    if (!for_ucp) used_without_ucp_ = true;
    return Interface::open(arguments, device(), for_ucp && !carries_host());
  }

 private:
  Device& device() const { return static_cast<Nic*>(nic())->device(); }

  std::atomic<bool> used_without_ucp_ = false;
};

// By number: a device's name may be longer than the 15 letters that a domain's can have.
std::string domain_name(std::size_t index) { return fmt::format("{}{}", kName, index); }

std::vector<std::string> device_names() {
  const auto names = Device::names();
  return names ? *names : std::vector<std::string>{};
}

std::vector<std::string> domain_names() {
  std::vector<std::string> names(device_names().size());
  // Or UCX would warn of unused variables on the nodes of a job that have no NIC.
  if (names.empty()) Options::table().read();
  if (!names.empty()) wire::take_gpus_from_stock_verbs(kName);
  for (std::size_t i = 0; i < names.size(); ++i) names[i] = domain_name(i);
  return names;
}

Result<std::unique_ptr<ucx::Domain>> open_domain(const std::string& name, const Settings& settings,
                                                 const void* texts) {
  const Options options = Options::table().parse(texts).with_site_settings();
  const std::vector<std::string> devices = device_names();
  for (std::size_t i = 0; i < devices.size(); ++i) {
    if (name != domain_name(i)) continue;
    auto device = Device::open(devices[i], options);
    if (!device && wire::is_named(kName) && log::first_time(device.error().message)) {
      log::warn("skua_rc {}", device.error().message);
    }
    SKUA_TRY(device);
    return std::unique_ptr<ucx::Domain>(
        std::make_unique<Domain>(settings, wire::role_of(name), options, std::move(*device)));
  }
  return fail(UCS_ERR_NO_DEVICE, "no verbs device is there for {}", name);
}

const ucx::Plugin kPlugin{.name = kName,
                          .domain_names = domain_names,
                          .open_domain = open_domain,
                          .unpack_key = wire::Domain::unpack_key,
                          .compare_keys = wire::Domain::compare_keys,
                          .settings = &Options::table()};

}  // namespace
}  // namespace skua::rc

extern "C" ucs_status_t ucs_module_global_init() { return skua::wire::load(skua::rc::kPlugin); }
