#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/verbs/data_direct.h"
#include "base/verbs/handles.h"
#include "base/verbs/options.h"
#include "md/gpu/runtime.h"

namespace skua::verbs {

// An open verbs device, with its protection domain. Any thread may use it.
class Device {
 public:
  // The InfiniBand and RoCE devices that can carry data.
  static Result<std::vector<std::string>> names();

  Result<> open(const std::string& name, const Options& options);

  const std::string& name() const { return name_; }
  ibv_context* context() const { return context_.get(); }
  ibv_pd* pd() const { return pd_.get(); }
  const ibv_device_attr& limits() const { return limits_; }
  std::optional<bool> imports_dmabuf() const { return imports_dmabuf_; }
  bool relaxed_ordering() const { return relaxed_ordering_; }

  // Whether ibv_query_qp gives the number of the next packet. irdma repeats the first, and no call says so.
  bool reports_packets() const { return limits_.vendor_id != kIntel; }

  // `access` is IBV_ACCESS_* flags. The second is for the byte at `address`, which lies at `offset` in `fd`.
  Result<Owned<ibv_mr>> register_pointer(std::uintptr_t address, std::size_t length, unsigned access) const;
  Result<Owned<ibv_mr>> register_dmabuf(int fd, std::uint64_t offset, std::uintptr_t address,
                                        std::size_t length, unsigned access) const;

  bool has_data_direct_to(const md::Allocation& gpu) const;

  // Exports the range for that function, and registers it there. Null where either is refused, which is
  // logged once: the device's own function may still serve.
  Owned<ibv_mr> register_data_direct(const md::Allocation& gpu, std::uintptr_t address, std::size_t length,
                                     unsigned access) const;

 private:
  static constexpr std::uint32_t kIntel = 0x8086;

  Result<> start(ibv_device* device, const Options& options);

  std::string name_;
  Owned<ibv_context> context_;
  Owned<ibv_pd> pd_;
  ibv_device_attr limits_{};
  std::optional<bool> imports_dmabuf_;
  bool relaxed_ordering_ = false;
  std::optional<DataDirect> data_direct_;
};

}  // namespace skua::verbs
