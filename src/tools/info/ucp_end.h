#pragma once

#include <ucp/api/ucp.h>

#include <array>
#include <cstdint>
#include <functional>
#include <string>

#include "base/result.h"
#include "base/route.h"

// Puts and gets through UCP, as a job makes them.
namespace skua::info {

// One that has only `transports`, `net_devices` and `route`. It is left to the exit of the process.
Result<ucp_context_h> open_context(const std::string& transports, const std::string& net_devices,
                                   Route route);

// A worker, which offers one buffer or reaches another worker's.
class UcpEnd {
 public:
  struct RemoteBuffer {
    std::array<std::byte, 4096> worker;
    std::array<std::byte, 1024> key;
    std::uint64_t buffer;
  };

  // `meanwhile` runs while an operation is awaited, and its error ends the wait.
  UcpEnd(ucp_context_h context, std::function<Result<>()> meanwhile)
      : context_(context), meanwhile_(std::move(meanwhile)) {}
  UcpEnd(const UcpEnd&) = delete;
  UcpEnd& operator=(const UcpEnd&) = delete;
  ~UcpEnd();

  Result<RemoteBuffer> offer(void* buffer, std::size_t length);
  Result<> connect(const RemoteBuffer& remote);

  // They return when the bytes are in place.
  Result<> put(const void* source, std::size_t length);
  Result<> get(void* destination, std::size_t length);

  void progress() const;

 private:
  Result<> create_worker();
  Result<> wait(ucs_status_ptr_t request, const char* call);

  ucp_context_h context_;
  std::function<Result<>()> meanwhile_;
  ucp_worker_h worker_ = nullptr;
  ucp_mem_h memory_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  ucp_rkey_h key_ = nullptr;
  std::uint64_t buffer_ = 0;
};

// The bytes that this process has moved by `route`.
std::uint64_t bytes_moved(Route route);

}  // namespace skua::info
