#pragma once

#include <uct/api/uct.h>

#include <functional>
#include <list>
#include <vector>

#include "gtest/tl/wire/bed.h"

namespace skua::test {

// A worker with one interface of the wire under test, through UCT.
class UctSide {
 public:
  static constexpr std::uint8_t kMessageId = 5;

  struct Registered {
    uct_iov_t iov;
    uct_rkey_t key;
  };

  // Takes the wire's `device`-th domain, or its last. A `sibling` lends its worker.
  explicit UctSide(unsigned device, const UctSide* sibling = nullptr);
  UctSide(const UctSide&) = delete;
  UctSide& operator=(const UctSide&) = delete;
  ~UctSide();

  uct_ep_h connect(const UctSide& peer, unsigned path = 0);
  void destroy(uct_ep_h endpoint);

  Registered add(void* start, std::size_t length, unsigned rights = UCT_MD_MEM_ACCESS_ALL);
  Registered add(const Guarded& buffer, unsigned rights = UCT_MD_MEM_ACCESS_ALL) {
    return add(buffer.data(), buffer.size(), rights);
  }
  uct_rkey_t key_of(uct_mem_h handle);
  void remove(uct_mem_h handle);
  uct_md_h domain() const { return domain_; }

  uct_worker_h worker = nullptr;
  uct_iface_h interface = nullptr;
  uct_iface_attr_t attributes{};
  std::vector<std::byte> device_address;
  std::vector<std::byte> address;
  std::function<void(std::span<const std::byte>)> on_message;
  std::vector<ucs_status_t> failures;

 private:
  UctSide() = default;

  void open_domain(unsigned device);
  void open_interface();

  uct_component_h component_ = nullptr;
  uct_md_h domain_ = nullptr;
  ucs_async_context_t* async_ = nullptr;
  std::list<uct_ep_h> endpoints_;
  std::list<uct_mem_h> handles_;
};

}  // namespace skua::test
