#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/file_descriptor.h"
#include "base/ucx/interface.h"
#include "md/gpu/host_registration.h"
#include "tl/copy/channel.h"

namespace skua::tl::copy {

// The transport by which UCP copies within its own process: between any two of host and GPU memory.
class Interface final : public ucx::Interface {
 public:
  struct Transfer {
    std::byte* destination;
    std::byte* source;
    std::size_t length;
    md::HostRegistration* registration = nullptr;  // of whichever end is local
  };

  static Result<std::unique_ptr<ucx::Interface>> open(const ucx::InterfaceArguments& arguments,
                                                      bool outranks_stock);
  Interface(const ucx::InterfaceArguments& arguments, bool outranks_stock, FileDescriptor never_ready);

  ucs_status_t copy_now(const Transfer& transfer);
  ucs_status_t start_copy(const Transfer& transfer, uct_completion_t* completion);
  ucs_status_t flush_then(uct_completion_t* completion);

  void describe(uct_iface_attr_t& attributes) const override;
  void estimate(const ucx::CostQuestion& question, ucx::Costs& costs) const override;
  void write_address(uct_iface_addr_t* address) const override;
  Result<> reaches(const ucx::PeerAddress& peer) const override;
  Result<std::unique_ptr<ucx::Endpoint>> connect(const ucx::PeerAddress& peer) override;
  unsigned progress() override;
  ucs_status_t flush(unsigned /*flags*/) override { return flush_then(nullptr); }
  ucs_status_t fence() override;
  int event_fd() const override { return never_ready_.get(); }
  // A copy that finishes raises no event, so the worker may not sleep on one.
  ucs_status_t arm(unsigned /*events*/) override {
    return flush_then(nullptr) == UCS_OK ? UCS_OK : UCS_ERR_BUSY;
  }

 private:
  struct Ends {
    std::optional<md::Allocation> destination;
    std::optional<md::Allocation> source;
  };

  ucs_status_t copy_now(const Transfer& transfer, const Ends& ends);
  Channel* channel_for(const Ends& ends);

  std::uint64_t id_;
  bool outranks_stock_;
  FileDescriptor never_ready_;
  std::vector<std::unique_ptr<Channel>> channels_;
};

}  // namespace skua::tl::copy
