#pragma once

#include <ucm/api/ucm.h>
#include <ucs/config/parser.h>
#include <ucs/sys/topo/base/topo.h>
#include <uct/api/uct.h>

#include <cstddef>
#include <cstdint>

// The layouts that libuct shares with its transports but does not install. Members bear UCX's names, so
// that `make check-abi` can compare each with the library's debug information.
//
// They are the newest UCX's, whichever headers this build has. A name that ends in Until20 or _until20 takes
// the place of the plain one up to UCX 1.20. What is marked "from 1.N" needs runs_since(N) if UCX owns it.
namespace skua::ucx::abi {

struct Component;
struct Domain;

// In a struct with a field_mask, bit n says that the n-th member after it is set, or wanted.
constexpr bool has_field(std::uint64_t field_mask, unsigned n) { return ((field_mask >> n) & 1U) != 0; }

inline constexpr std::uint64_t kDomainInvalidatesRma = std::uint64_t{1} << 11;
inline constexpr std::uint64_t kDomainInvalidatesAtomics = std::uint64_t{1} << 12;
inline constexpr std::uint64_t kDomainCopiesMemoryTypes = std::uint64_t{1} << 13;  // from 1.19

// What the public headers of only some versions have.
inline constexpr unsigned kUnknownMemory = 10;
inline constexpr unsigned kUnknownMemoryUntil20 = 9;
inline constexpr std::uint8_t kMemoryIsRegistrable = 1;  // from 1.22
// From 1.22. Before, this byte is padding.
inline constexpr std::size_t kControlDeviceOffset =
    offsetof(uct_iface_attr_t, dev_num_paths) + sizeof(unsigned);

struct DomainAttributes {
  std::uint64_t field_mask;
  std::uint64_t max_alloc;
  std::size_t max_reg;
  std::uint64_t flags;
  std::uint64_t reg_mem_types;
  std::uint64_t reg_nonblock_mem_types;
  std::uint64_t cache_mem_types;
  std::uint64_t gva_mem_types;
  std::uint64_t detect_mem_types;
  std::uint64_t alloc_mem_types;
  std::uint64_t access_mem_types;
  std::uint64_t dmabuf_mem_types;
  ucs_linear_func_t reg_cost;
  char component_name[UCT_COMPONENT_NAME_MAX];
  std::size_t rkey_packed_size;
  ucs_cpu_set_t local_cpus;
  std::size_t exported_mkey_packed_size;
  char global_id[UCT_MD_GLOBAL_ID_MAX];
  std::size_t reg_alignment;
  std::uint8_t required_mem_flags;  // from 1.22
};

struct RegisterParameters {
  enum Field { kFlags };
  std::uint64_t field_mask;
  std::uint64_t flags;
};

struct DeregisterParameters {
  enum Field { kHandle, kFlags, kCompletion };
  static constexpr unsigned kInvalidate = 1;
  std::uint64_t field_mask;
  unsigned flags;
  uct_mem_h memh;
  uct_completion_t* comp;
};

struct PackParameters {
  enum Field { kFlags };
  static constexpr unsigned kExport = 4;
  std::uint64_t field_mask;
  unsigned flags;
};

// From 1.22 the caller's struct goes on after the public one, with flags that UCX presets to "registrable".
using MemoryAttributes = uct_md_mem_attr_t;

struct FlaggedMemoryAttributes : MemoryAttributes {
  static constexpr unsigned kFlags = 6;
  std::uint8_t mem_flags;
};

struct DomainOperations {
  void (*close)(Domain*);
  ucs_status_t (*query)(Domain*, DomainAttributes*);
  union {
    ucs_status_t (*mem_alloc)(Domain*, std::size_t*, void**, ucs_memory_type_t, ucs_sys_device_t, unsigned,
                              const char*, uct_mem_h*);
    ucs_status_t (*mem_alloc_until18)(Domain*, std::size_t*, void**, ucs_memory_type_t, unsigned, const char*,
                                      uct_mem_h*);
  };
  ucs_status_t (*mem_free)(Domain*, uct_mem_h);
  ucs_status_t (*mem_advise)(Domain*, uct_mem_h, void*, std::size_t, unsigned);
  ucs_status_t (*mem_reg)(Domain*, void*, std::size_t, const RegisterParameters*, uct_mem_h*);
  ucs_status_t (*mem_dereg)(Domain*, const DeregisterParameters*);
  ucs_status_t (*mem_query)(Domain*, const void*, std::size_t, MemoryAttributes*);
  ucs_status_t (*mkey_pack)(Domain*, uct_mem_h, void*, std::size_t, const PackParameters*, void*);
  ucs_status_t (*mem_attach)(Domain*, const void*, void*, uct_mem_h*);
  ucs_status_t (*detect_memory_type)(Domain*, const void*, std::size_t, ucs_memory_type_t*);
  ucs_status_t (*mem_elem_pack)(Domain*, uct_mem_h, uct_rkey_t, void*);  // from 1.21
};

struct Domain {
  const DomainOperations* ops;
  Component* component;
};

struct Component {
  char name[UCT_COMPONENT_NAME_MAX];
  ucs_status_t (*query_md_resources)(Component*, uct_md_resource_desc_t**, unsigned*);
  ucs_status_t (*md_open)(Component*, const char*, const void*, Domain**);
  ucs_status_t (*cm_open)(Component*, uct_worker_h, const void*, void**);
  union {
    ucs_status_t (*rkey_unpack)(Component*, const void*, const void*, uct_rkey_t*, void**);
    ucs_status_t (*rkey_unpack_until18)(Component*, const void*, uct_rkey_t*, void**);
  };
  ucs_status_t (*rkey_ptr)(Component*, uct_rkey_t, void*, std::uint64_t, void**);
  ucs_status_t (*rkey_release)(Component*, uct_rkey_t, void*);
  ucs_status_t (*rkey_compare)(Component*, uct_rkey_t, uct_rkey_t, const void*, int*);
  ucs_config_global_list_entry_t md_config;
  ucs_config_global_list_entry_t cm_config;
  ucs_list_link_t tl_list;
  ucs_list_link_t list;
  std::uint64_t flags;
  void (*md_vfs_init)(Domain*);
};

struct DeviceResource {
  char name[UCT_DEVICE_NAME_MAX];
  uct_device_type_t type;
  ucs_sys_device_t sys_device;
};

struct Transport {
  char name[UCT_TL_NAME_MAX];
  ucs_status_t (*query_devices)(Domain*, DeviceResource**, unsigned*);
  ucs_status_t (*iface_open)(Domain*, uct_worker_h, const uct_iface_params_t*, const void*, uct_iface_h*);
  ucs_config_global_list_entry_t config;
  ucs_list_link_t list;
};

enum class Operation : unsigned {
  am_short,
  am_bcopy,
  am_zcopy,
  put_short,
  put_bcopy,
  put_zcopy,
  get_short,
  get_bcopy,
  get_zcopy,
  eager_short,
  eager_bcopy,
  eager_zcopy,
  rndv_zcopy,
  atomic_post,
  atomic_fetch,
  last,
};

struct Performance {
  enum Field {
    kOperation,
    kLocalType,
    kRemoteType,
    kLocalDevice,
    kRemoteDevice,
    kPreOverhead,
    kPostOverhead,
    kReceiveOverhead,
    kBandwidth,
    kPathBandwidth,
    kLatency,
    kMaxEndpoints,
    kFlags,
  };
  std::uint64_t field_mask;
  Operation operation;
  ucs_memory_type_t local_memory_type;
  ucs_memory_type_t remote_memory_type;
  ucs_sys_device_t local_sys_device;
  ucs_sys_device_t remote_sys_device;
  double send_pre_overhead;
  double send_post_overhead;
  double recv_overhead;
  uct_ppn_bandwidth_t bandwidth;
  uct_ppn_bandwidth_t path_bandwidth;
  ucs_linear_func_t latency;
  std::size_t max_inflight_eps;
  std::uint64_t flags;
};

struct PerformanceUntil18 {
  std::uint64_t field_mask;
  Operation operation;
  ucs_memory_type_t local_memory_type, remote_memory_type;
  ucs_sys_device_t local_sys_device, remote_sys_device;
  double send_pre_overhead, send_post_overhead, recv_overhead;
  uct_ppn_bandwidth_t bandwidth;
  ucs_linear_func_t latency;
  std::size_t max_inflight_eps;
  std::uint64_t flags;
  enum Field { kLatency = 9, kMaxEndpoints, kFlags };
};

struct ReachParameters {
  enum Field { kDevice, kInterface, kInfo, kInfoLength, kScope, kDeviceLength, kInterfaceLength };
  static constexpr unsigned kSameDevice = 0;
  std::uint64_t field_mask;
  const uct_device_addr_t* device_addr;
  const uct_iface_addr_t* iface_addr;
  char* info_string;
  std::size_t info_string_length;
  unsigned scope;
  std::size_t device_addr_length;
  std::size_t iface_addr_length;
};

struct ConnectedParameters {
  enum Field { kDevice, kInterface };
  std::uint64_t field_mask;
  const uct_device_addr_t* device_addr;
  const uct_iface_addr_t* iface_addr;
  const uct_ep_addr_t* ep_addr;
};

struct InterfaceAttributes {
  enum Field { kMaxPutList, kFlags };
  std::uint64_t field_mask;
  std::size_t max_put_sgl_zcopy_count;
  struct {
    std::uint64_t flags;
  } cap;
};

struct InternalOperations {
  ucs_status_t (*iface_query_v2)(uct_iface_h, void*);
  ucs_status_t (*iface_estimate_perf)(uct_iface_h, Performance*);
  void (*iface_vfs_refresh)(uct_iface_h);
  ucs_status_t (*ep_query)(uct_ep_h, void*);
  ucs_status_t (*ep_invalidate)(uct_ep_h, const void*);
  ucs_status_t (*ep_connect_to_ep_v2)(uct_ep_h, const void*, const void*, const void*);
  int (*iface_is_reachable_v2)(uct_iface_h, const ReachParameters*);
  int (*ep_is_connected)(uct_ep_h, const ConnectedParameters*);
  ucs_status_t (*ep_get_device_ep)(uct_ep_h, void**);
  ucs_status_t (*ep_put_sgl_zcopy)(uct_ep_h, void* const*, const std::size_t*, const uct_mem_h*,
                                   const std::uint64_t*, const uct_rkey_t*, const std::size_t*,
                                   const std::size_t*, std::size_t, uct_completion_t*);
};

struct InternalOperationsUntil21 {
  decltype(InternalOperations::iface_estimate_perf) iface_estimate_perf;
  decltype(InternalOperations::iface_vfs_refresh) iface_vfs_refresh;
  decltype(InternalOperations::ep_query) ep_query;
  decltype(InternalOperations::ep_invalidate) ep_invalidate;
  decltype(InternalOperations::ep_connect_to_ep_v2) ep_connect_to_ep_v2;
  decltype(InternalOperations::iface_is_reachable_v2) iface_is_reachable_v2;
  decltype(InternalOperations::ep_is_connected) ep_is_connected;
  decltype(InternalOperations::ep_get_device_ep) ep_get_device_ep;
};

struct InternalOperationsUntil20 {
  ucs_status_t (*iface_query_v2)(uct_iface_h, void*);
  decltype(InternalOperations::iface_estimate_perf) iface_estimate_perf;
  decltype(InternalOperations::iface_vfs_refresh) iface_vfs_refresh;
  ucs_status_t (*iface_mem_element_pack)(uct_iface_h, uct_mem_h, uct_rkey_t, void*);
  decltype(InternalOperations::ep_query) ep_query;
  ucs_status_t (*ep_invalidate)(uct_ep_h, unsigned);
  decltype(InternalOperations::ep_connect_to_ep_v2) ep_connect_to_ep_v2;
  decltype(InternalOperations::iface_is_reachable_v2) iface_is_reachable_v2;
  decltype(InternalOperations::ep_is_connected) ep_is_connected;
  decltype(InternalOperations::ep_get_device_ep) ep_get_device_ep;
};

struct InternalOperationsUntil19 {
  decltype(InternalOperations::iface_estimate_perf) iface_estimate_perf;
  decltype(InternalOperations::iface_vfs_refresh) iface_vfs_refresh;
  decltype(InternalOperations::ep_query) ep_query;
  ucs_status_t (*ep_invalidate)(uct_ep_h, unsigned);
  decltype(InternalOperations::ep_connect_to_ep_v2) ep_connect_to_ep_v2;
  decltype(InternalOperations::iface_is_reachable_v2) iface_is_reachable_v2;
  decltype(InternalOperations::ep_is_connected) ep_is_connected;
};

struct MessageHandler {
  uct_am_callback_t cb;
  void* arg;
  std::uint32_t flags;
};

struct AllocationOrder {
  unsigned num_alloc_methods;
  uct_alloc_method_t alloc_methods[UCT_ALLOC_METHOD_LAST];
};

struct Interface : uct_iface_t {
  const InternalOperations* internal_ops;
  Domain* md;
  uct_worker_h worker;
  MessageHandler am[UCT_AM_ID_MAX];
  uct_am_tracer_t am_tracer;
  void* am_tracer_arg;
  std::byte unused[32];  // the base class's error handler and progress state
  AllocationOrder config;
  std::byte tail[64];
};

}  // namespace skua::ucx::abi

extern "C" {
void uct_component_register(skua::ucx::abi::Component* component);
void uct_tl_register(skua::ucx::abi::Component* component, skua::ucx::abi::Transport* transport);
void ucm_event_enter();
void ucm_event_dispatch(ucm_event_type_t type, ucm_event_t* event);
void ucm_event_leave();

// Public, but it has gained an argument.
void update_memtype_cache(const void* address, std::size_t size, ucs_memory_type_t type,
                          ucs_sys_device_t device, std::uint8_t flags) asm("ucs_memtype_cache_update");
void update_memtype_cache_until21(const void* address, std::size_t size, ucs_memory_type_t type,
                                  ucs_sys_device_t device) asm("ucs_memtype_cache_update");

// What some UCX lacks is weak, and null there.
[[gnu::weak]] ucs_status_t uct_iface_base_query_v2(uct_iface_h interface, void* attributes);
[[gnu::weak]] int ucs_topo_device_has_sibling(ucs_sys_device_t sys_dev);
[[gnu::weak]] ucs_status_t ucs_topo_find_device_by_bus_id_and_user_value(const ucs_sys_bus_id_t* bus_id,
                                                                         uintptr_t user_value,
                                                                         ucs_sys_device_t* sys_dev_p);
}
