#include "tl/copy/plugin.h"

#include "md/gpu/domain.h"
#include "tl/copy/interface.h"

namespace skua::tl::copy {
namespace {

class Domain final : public md::GpuDomain {
 public:
  using GpuDomain::GpuDomain;

  Result<std::unique_ptr<ucx::Interface>> open_interface(const ucx::InterfaceArguments& arguments) override {
    return Interface::open(arguments, outranks_stock());
  }
};

}  // namespace

Result<std::unique_ptr<ucx::Domain>> open_domain(const md::Vendor& vendor, const Settings& settings) {
  return std::unique_ptr<ucx::Domain>(std::make_unique<Domain>(vendor, settings));
}

}  // namespace skua::tl::copy
