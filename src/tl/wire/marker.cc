#include "tl/wire/marker.h"

#include <algorithm>
#include <vector>

#include "base/ucx/endpoint_operations.h"

namespace skua::wire {
namespace {

constexpr const char* kName = "skua_auto";

// The marker that a thread has opened last, and the domains that have followed it.
struct Opening {
  std::weak_ptr<const void> marker;
  std::vector<std::string> followers;
};
thread_local Opening opening;

Error carries_nothing() { return fail(UCS_ERR_UNREACHABLE, "skua_auto carries nothing"); }

class MarkerInterface final : public ucx::Interface {
 public:
  explicit MarkerInterface(const ucx::InterfaceArguments& arguments)
      : ucx::Interface(arguments, ucx::endpoint_operations<ucx::Endpoint>()) {
    ops.iface_progress_enable = [](uct_iface_h, unsigned) {};
  }

  void describe(uct_iface_attr_t& attributes) const override { attributes.bandwidth.dedicated = 1; }
  void write_address(uct_iface_addr_t* /*address*/) const override {}
  Result<> reaches(const ucx::PeerAddress& /*peer*/) const override { return carries_nothing(); }
  Result<std::unique_ptr<ucx::Endpoint>> connect(const ucx::PeerAddress& /*peer*/) override {
    return carries_nothing();
  }
  unsigned progress() override { return 0; }
  ucs_status_t flush(unsigned /*flags*/) override { return UCS_OK; }
};

class MarkerDomain final : public ucx::Domain {
 public:
  MarkerDomain() { opening = {alive_, {}}; }

  void describe(ucx::abi::DomainAttributes& /*attributes*/) const override {}

  // As the device of the transport "self", which no list of network or shared-memory devices leaves out.
  std::vector<ucx::TransportDevice> devices() const override { return {{"memory", UCT_DEVICE_TYPE_SELF}}; }

  Result<std::unique_ptr<ucx::Interface>> open_interface(const ucx::InterfaceArguments& arguments) override {
    return std::unique_ptr<ucx::Interface>(std::make_unique<MarkerInterface>(arguments));
  }
  Result<uct_mem_h> register_memory(void* /*address*/, std::size_t /*length*/,
                                    std::uint64_t /*flags*/) override {
    return carries_nothing();
  }
  Result<> deregister_memory(uct_mem_h /*handle*/, uct_completion_t* /*invalidated*/) override {
    return carries_nothing();
  }

 private:
  std::shared_ptr<const void> alive_ = std::make_shared<char>();
};

}  // namespace

constinit const ucx::Plugin kMarker{
    .name = kName,
    .domain_names = [] { return std::vector<std::string>{kName}; },
    .open_domain = [](const std::string& /*name*/, const Settings& /*settings*/,
                      const void* /*texts*/) -> Result<std::unique_ptr<ucx::Domain>> {
      return std::unique_ptr<ucx::Domain>(std::make_unique<MarkerDomain>());
    },
};

bool follows_open_marker(const std::string& domain_name) {
  if (opening.marker.expired() || std::ranges::count(opening.followers, domain_name) != 0) return false;
  opening.followers.push_back(domain_name);
  return true;
}

}  // namespace skua::wire
