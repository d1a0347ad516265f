/* The C interface of skua, for MPI implementers.
 *
 * Linking libskua loads skua's plugins into the process's UCX, with nothing set in the environment.
 * Get the flags from `pkg-config --cflags --libs skua`.
 *
 * Unless its comment says otherwise, a function may be called from any thread at any time, whatever the
 * thread's current GPU, but not from a signal handler or a UCX callback. None keeps a pointer that it
 * is given, and none reads or writes the buffer that it is asked about. */
#ifndef SKUA_H
#define SKUA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum skua_status {
  SKUA_OK = 0,
  SKUA_ERROR_ARGUMENT = 1,
  SKUA_ERROR_NOT_LOADED = 2, /* a plugin is missing, or skua does not know this version of UCX */
  SKUA_ERROR_NO_NIC = 3,     /* no UCP context has the named NIC open for skua_rc */
  SKUA_ERROR_NO_ROUTE = 4,   /* UCX_SKUA_ROUTES allows no route that works */
  SKUA_ERROR_OTHER = 5       /* UCX's log has the cause */
} skua_status_t;

/* Later versions may add values to the enumerations below. */
typedef enum skua_memory_type {
  SKUA_MEMORY_HOST = 0, /* pinned or not */
  SKUA_MEMORY_CUDA = 1, /* from cudaMalloc, virtual memory management or a stream-ordered pool */
  SKUA_MEMORY_CUDA_MANAGED = 2,
  SKUA_MEMORY_ROCM = 3,
  SKUA_MEMORY_ROCM_MANAGED = 4
} skua_memory_type_t;

typedef enum skua_route {
  SKUA_ROUTE_DMABUF = 0,
  SKUA_ROUTE_PEERMEM = 1,
  SKUA_ROUTE_STAGED = 2,
  SKUA_ROUTE_HOST = 3,
  SKUA_ROUTE_IPC = 4, /* this and the next join GPUs of one host, so skua_query_route never gives them */
  SKUA_ROUTE_RELAY = 5
} skua_route_t;

/* Those that are named after a route count the bytes of transfers that this process started. */
typedef enum skua_counter {
  SKUA_COUNTER_DMABUF_BYTES = 0,
  SKUA_COUNTER_PEERMEM_BYTES = 1,
  SKUA_COUNTER_STAGED_BYTES = 2,
  SKUA_COUNTER_HOST_BYTES = 3,
  SKUA_COUNTER_SERVED_BYTES = 4, /* staged for transfers that peers started */
  SKUA_COUNTER_REGISTRATIONS = 5,
  SKUA_COUNTER_CACHE_HITS = 6,
  SKUA_COUNTER_DOWNGRADES = 7,
  SKUA_COUNTER_IPC_BYTES = 8,
  SKUA_COUNTER_RELAY_BYTES = 9,
  SKUA_COUNTER_COUNT = 10
} skua_counter_t;

/* These three give static strings, never NULL. The version is the library's, such as "0.1.0". */
const char* skua_version(void);
const char* skua_status_string(skua_status_t status);
const char* skua_route_name(skua_route_t route);

/* Asks the GPU drivers what lies at `address`, which may point into an allocation. Whatever no driver
 * claims is host memory. `device`, unless NULL, gets the index of the GPU among its vendor's, or -1.
 * The first call starts the drivers, so a child that is forked afterwards cannot use them. */
skua_status_t skua_query_memory(const void* address, skua_memory_type_t* type, int* device);

/* Finds the route that a buffer would take through a NIC, by a trial registration, which may take
 * milliseconds. The buffer must lie in one allocation and stay allocated during the call.
 *
 * `nic` is a name such as "mlx5_0" or "mlx5_0:1". NULL stands for the best of the NICs that the
 * process's UCP contexts have open for skua_rc. Where there is none, as before ucp_init, GPU memory
 * is staged.
 *
 * `why`, unless `why_size` is 0, gets a line "code: cause; fix: remedy" for each reason against
 * zero-copy, or nothing. It is cut to fit and always terminated, also on an error. */
skua_status_t skua_query_route(const void* address, size_t length, const char* nic, skua_route_t* route,
                               char* why, size_t why_size);

/* Writes the process's totals to values[0] to values[count - 1], indexed by skua_counter_t. Counters
 * that this version lacks read 0. */
skua_status_t skua_read_counters(uint64_t* values, size_t count);

/* Drops the range from UCP's registration caches, and all idle registrations from skua's, which gives
 * back their pinned pages and BAR space. With a `length` of 0 it does only the second. Memory mapped by
 * ucp_mem_map stays registered. Correctness never needs this call.
 *
 * UCP lets go of the range only when it next registers memory. Its registrations are idle from then on,
 * and go when the memory is freed, when room runs short, or at a further call.
 *
 * No other thread may start an operation on the range during the call. */
skua_status_t skua_drop_registrations(const void* address, size_t length);

#ifdef __cplusplus
}
#endif

#endif
