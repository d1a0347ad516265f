/* Allocates a buffer through UCP, and asks skua what it is and how it would travel.
 *
 *   cc explain_route.c $(pkg-config --cflags --libs skua ucx) -o explain_route
 *   ./explain_route cuda [NIC]
 */
#include <skua.h>
#include <stdio.h>
#include <string.h>
#include <ucp/api/ucp.h>

static int explain(const void* address, size_t length, const char* nic) {
  skua_memory_type_t type = SKUA_MEMORY_HOST;
  skua_route_t route = SKUA_ROUTE_HOST;
  int device = -1;
  char why[1024] = "";
  skua_status_t status = skua_query_memory(address, &type, &device);
  if (status == SKUA_OK) status = skua_query_route(address, length, nic, &route, why, sizeof why);
  if (status != SKUA_OK) {
    fprintf(stderr, "%s\n%s", skua_status_string(status), why);
    return 1;
  }
  if (type != SKUA_MEMORY_HOST) printf("on GPU %d\n", device);
  printf("skua %s, route: %s\n%s", skua_version(), skua_route_name(route), why);
  return 0;
}

static int allocate_and_explain(ucp_context_h context, ucs_memory_type_t type, const char* nic) {
  const ucp_mem_map_params_t params = {
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
      .length = 1 << 20,
      .flags = UCP_MEM_MAP_ALLOCATE,
      .memory_type = type,
  };
  ucp_mem_h memory = NULL;
  const ucs_status_t status = ucp_mem_map(context, &params, &memory);
  if (status != UCS_OK) {
    fprintf(stderr, "cannot allocate: %s\n", ucs_status_string(status));
    return 1;
  }
  ucp_mem_attr_t buffer = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
  ucp_mem_query(memory, &buffer);
  const int failed = explain(buffer.address, params.length, nic);
  ucp_mem_unmap(context, memory);
  return failed;
}

int main(int argc, char** argv) {
  ucs_memory_type_t type = UCS_MEMORY_TYPE_HOST;
  while (argc > 1 && type < UCS_MEMORY_TYPE_LAST && strcmp(argv[1], ucs_memory_type_names[type]) != 0) ++type;
  if (argc < 2 || type == UCS_MEMORY_TYPE_LAST) {
    fprintf(stderr, "usage: %s host|cuda|cuda-managed|rocm [NIC]\n", argv[0]);
    return 2;
  }

  const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
  ucp_context_h context = NULL;
  if (ucp_init(&params, NULL, &context) != UCS_OK) return 1;
  const int failed = allocate_and_explain(context, type, argc > 2 ? argv[2] : NULL);
  ucp_cleanup(context);
  return failed;
}
