#pragma once

#include "md/gpu/domain.h"
#include "tl/copy/stock_peer_watch.h"

namespace skua::tl::copy {

class Domain final : public md::GpuDomain {
 public:
  Domain(const md::Vendor& vendor, const Settings& settings);

  Result<std::unique_ptr<ucx::Interface>> open_interface(const ucx::InterfaceArguments& arguments) override;
  ucs_status_t query_memory(const void* address, std::size_t length,
                            ucx::abi::MemoryAttributes& attributes) override;

 private:
  StockPeerWatch watch_;
};

}  // namespace skua::tl::copy
