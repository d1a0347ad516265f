#pragma once

#include <list>
#include <memory>
#include <optional>

#include "base/file_descriptor.h"
#include "base/ucx/interface.h"
#include "md/gpu/copy_scheduler.h"
#include "md/gpu/host_registration.h"
#include "tl/copy/peer_census.h"
#include "tl/copy/stock_peer_watch.h"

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
                                                      bool outranks_stock, StockPeerWatch& watch);
  Interface(const ucx::InterfaceArguments& arguments, bool outranks_stock, StockPeerWatch& watch,
            FileDescriptor never_ready);

  StockPeerWatch& watch() const { return watch_; }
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

  struct Operation : md::CopyJob {
    md::Allocation allocation;
    uct_completion_t* completion = nullptr;
    std::uint64_t number = 0;
  };

  // Waits for the operations that were started before it.
  struct Flush {
    uct_completion_t* completion;
    std::uint64_t before;
    std::size_t left;
    ucs_status_t status = UCS_OK;
  };

  bool stock_peer_may_hang(ucs_memory_type_t type) const;
  ucs_status_t copy_now(const Transfer& transfer, const Ends& ends);
  Operation* queue(const Ends& ends, const md::Copy& copy, uct_completion_t* completion);
  void drain();

  std::shared_ptr<PeerCensus> census_;
  std::uint64_t id_;
  bool outranks_stock_;
  StockPeerWatch& watch_;
  FileDescriptor never_ready_;
  Recycler<Operation> operations_;
  md::CopyScheduler copies_;
  Queue<md::CopyJob> finished_;
  std::uint64_t started_ = 0;
  std::size_t unfinished_ = 0;
  std::list<Flush> flushes_;
};

}  // namespace skua::tl::copy
