#pragma once

#include <gtest/gtest.h>
#include <ucp/api/ucp.h>
#include <ucs/memory/memtype_cache.h>

#include <vector>

#include "md/gpu/vendors.h"
#include "memory/buffer.h"

namespace skua::test {

using bench::Buffer;
using bench::Memory;

// A UCP context with skua_rocm, and a worker.
class Application {
 public:
  explicit Application(const char* transports = "self,skua_rocm") {
    setenv("UCX_TLS", transports, 1);
    ucp_params_t params{};
    params.field_mask = UCP_PARAM_FIELD_FEATURES;
    params.features = UCP_FEATURE_TAG | UCP_FEATURE_RMA;
    const ucp_worker_params_t defaults{};
    if (ucp_init(&params, nullptr, &context_) != UCS_OK ||
        ucp_worker_create(context_, &defaults, &worker_) != UCS_OK)
      throw std::runtime_error("UCP does not start");
  }
  Application(const Application&) = delete;
  Application& operator=(const Application&) = delete;
  ~Application() {
    for (ucp_mem_h handle : handles_) ucp_mem_unmap(context_, handle);
    ucp_worker_destroy(worker_);
    ucp_cleanup(context_);
  }

  ucs_memory_type_t type_of(void* address) {
    ucp_mem_map_params_t params{};
    params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS;
    params.address = address;
    return map(params).mem_type;
  }

  // Null on failure.
  void* allocate() {
    ucp_mem_map_params_t params{};
    params.field_mask = UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
    params.flags = UCP_MEM_MAP_ALLOCATE;
    params.memory_type = UCS_MEMORY_TYPE_ROCM;
    return map(params).address;
  }

 private:
  ucp_mem_attr_t map(ucp_mem_map_params_t params) {
    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    params.length = 8;
    ucp_mem_attr_t attributes{};
    attributes.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_MEM_TYPE;
    attributes.mem_type = UCS_MEMORY_TYPE_UNKNOWN;
    ucp_mem_h handle = nullptr;
    if (ucp_mem_map(context_, &params, &handle) != UCS_OK) return attributes;
    handles_.push_back(handle);
    ucp_mem_query(handle, &attributes);
    return attributes;
  }

  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  std::vector<ucp_mem_h> handles_;
};

}  // namespace skua::test
