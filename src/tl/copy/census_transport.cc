#include "tl/copy/census_transport.h"

#include <algorithm>

#include "base/ucx/endpoint_operations.h"
#include "md/gpu/vendors.h"
#include "tl/copy/peer_census.h"

namespace skua::tl::copy {
namespace {

constexpr const char* kDomainName = "skua_peers";

Error only_counts() { return fail(UCS_ERR_UNREACHABLE, "skua_peers only counts peers"); }

class CensusInterface final : public ucx::Interface {
 public:
  explicit CensusInterface(const ucx::InterfaceArguments& arguments)
      : ucx::Interface(arguments, ucx::endpoint_operations<ucx::Endpoint>()),
        census_(PeerCensus::of(arguments.worker)) {
    ops.iface_progress_enable = [](uct_iface_h, unsigned) {};
  }

  Result<> reaches(const ucx::PeerAddress& peer) const override {
    census_->on_self_entry(peer);
    return only_counts();
  }

  // UCP asserts that a transport has a way to connect, and makes no use of this one.
  void describe(uct_iface_attr_t& attributes) const override {
    attributes.cap.flags = UCT_IFACE_FLAG_CONNECT_TO_SOCKADDR;
    attributes.bandwidth.dedicated = 1;
  }
  void write_address(uct_iface_addr_t*) const override {}
  Result<std::unique_ptr<ucx::Endpoint>> connect(const ucx::PeerAddress&) override { return only_counts(); }
  unsigned progress() override { return 0; }
  ucs_status_t flush(unsigned) override { return UCS_OK; }

 private:
  std::shared_ptr<PeerCensus> census_;
};

class CensusDomain final : public ucx::Domain {
 public:
  void describe(ucx::abi::DomainAttributes&) const override {}
  std::vector<ucx::TransportDevice> devices() const override { return {{kDomainName, UCT_DEVICE_TYPE_SELF}}; }
  Result<std::unique_ptr<ucx::Interface>> open_interface(const ucx::InterfaceArguments& arguments) override {
    return std::unique_ptr<ucx::Interface>(std::make_unique<CensusInterface>(arguments));
  }
  Result<uct_mem_h> register_memory(void*, std::size_t, std::uint64_t) override { return only_counts(); }
  Result<> deregister_memory(uct_mem_h, uct_completion_t*) override { return only_counts(); }
};

std::vector<std::string> census_domain_names() {
  const auto needs_it = [](const md::Vendor* vendor) { return stock_may_lack(*vendor) && has_gpu(*vendor); };
  if (std::ranges::none_of(md::vendors(), needs_it)) return {};
  return {kDomainName};
}

}  // namespace

constinit const ucx::Plugin kCensusPlugin{
    .name = kDomainName,
    .domain_names = census_domain_names,
    .open_domain = [](const std::string&, const Settings&,
                      const void*) -> Result<std::unique_ptr<ucx::Domain>> {
      return std::unique_ptr<ucx::Domain>(std::make_unique<CensusDomain>());
    },
    .transport = "self",
};

}  // namespace skua::tl::copy
