#pragma once

#include <ucs/async/async_fwd.h>
#include <uct/api/uct.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

// One transport, stock or ours, through UCT's public interface. Failures throw std::runtime_error.
namespace skua::bench {

inline constexpr std::uint8_t kMessageId = 1;

void require(ucs_status_t status, const char* what);

using Domain = std::unique_ptr<uct_md, void (*)(uct_md_h)>;
Domain find_domain(const std::string& transport, const std::string& device);

// A worker with one interface, which counts the messages that it gets.
class Side {
 public:
  Side(uct_md_h domain, const char* transport, const char* device);
  Side(const Side&) = delete;
  Side& operator=(const Side&) = delete;
  ~Side();

  uct_worker_h worker = nullptr;
  uct_iface_h interface = nullptr;
  std::vector<uct_ep_h> endpoints;
  long received = 0;

 private:
  ucs_async_context_t* async_ = nullptr;
};

// Appends to from.endpoints, and to to.endpoints if the transport connects them in pairs.
void connect(Side& from, Side& to);

inline ucs_status_t send_short(uct_ep_h endpoint) {
  static const std::uint64_t payload = 0;
  return uct_ep_am_short(endpoint, kMessageId, 0, &payload, sizeof payload);
}

}  // namespace skua::bench
