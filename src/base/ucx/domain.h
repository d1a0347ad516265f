#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/ucx/abi.h"
#include "base/ucx/interface.h"

namespace skua::ucx {

struct TransportDevice {
  std::string name;
  uct_device_type_t type = UCT_DEVICE_TYPE_NET;
  ucs_sys_device_t system_device = UCS_SYS_DEVICE_ID_UNKNOWN;
};

struct AllocatedMemory {
  void* address;
  std::size_t length;
  uct_mem_h handle;
};

// A UCT memory domain with one transport. UCX may call it from several threads at once. The errors that
// it returns are logged for it, quietly where UCX has asked for that.
class Domain : public abi::Domain {
 public:
  Domain();
  Domain(const Domain&) = delete;
  Domain& operator=(const Domain&) = delete;
  virtual ~Domain() = default;

  // `attributes` holds the defaults.
  virtual void describe(abi::DomainAttributes& attributes) const = 0;
  virtual std::vector<TransportDevice> devices() const = 0;
  virtual Result<std::unique_ptr<Interface>> open_interface(const InterfaceArguments& arguments) = 0;

  // `flags` are uct_md_mem_flags.
  virtual Result<uct_mem_h> register_memory(void* address, std::size_t length, std::uint64_t flags) = 0;

  // With `invalidated`, the key must stop working, and the completion follows once it has.
  virtual Result<> deregister_memory(uct_mem_h handle, uct_completion_t* invalidated) = 0;

  // Writes rkey_packed_size bytes. The range is what the peer will use; UCX may give null and SIZE_MAX.
  virtual Result<> pack_key(uct_mem_h handle, void* address, std::size_t length, void* packed);

  virtual Result<AllocatedMemory> allocate(std::size_t length, ucs_memory_type_t type,
                                           ucs_sys_device_t device);
  virtual Result<> free(uct_mem_h handle);

  // These two are asked about every buffer, so a refusal is not logged.
  virtual ucs_status_t query_memory(const void* address, std::size_t length,
                                    abi::MemoryAttributes& attributes);
  virtual ucs_status_t detect_memory(const void* address, std::size_t length, ucs_memory_type_t& type);
};

}  // namespace skua::ucx
