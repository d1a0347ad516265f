#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

// Makes Soft-RoCE as strict as the NIC that SKUA_SIM_NIC names. A profile is a model, read from the
// provider's and the driver's source, and no NIC. The verbs interposer calls these around the real functions;
// without a profile they change nothing. An int is an errno.
namespace skua::sim::profile {

bool is_active();

ibv_device** list_devices(ibv_device** real, int* count);
ibv_device** real_list(ibv_device** listed);
bool is_for_management(const ibv_device* device);
const char* data_direct_path();  // below /sys; null for none

void limit(ibv_device_attr& attributes);
void limit(ibv_port_attr& attributes, std::size_t size);

int admit_cq(int entries);
int admit_srq(const ibv_srq_attr& wanted);
int admit_qp(ibv_context* context, const ibv_qp_cap& wanted);
void add_qp(ibv_qp* qp);
int admit_change(ibv_qp* qp, const ibv_qp_attr& attributes, int fields);
void correct_query(ibv_qp* qp, ibv_qp_attr& attributes);
void note_event(const ibv_async_event& event);

// True if it goes before LAST_WQE_REACHED, and so takes buffers of its shared receive queue with it.
bool remove_qp(ibv_qp* qp);
void remove_srq(ibv_srq* queue);
ibv_recv_wr* skip_lost_buffers(ibv_srq* queue, ibv_recv_wr* requests);

// May take long.
int resolve(const ibv_ah_attr& path);

void add_region(const ibv_mr* region, std::uint64_t address, unsigned access);
void remove_region(const ibv_mr* region);

using PostSend = int (*)(ibv_qp*, ibv_send_wr*, ibv_send_wr**);
int post_send(PostSend real, ibv_qp* qp, ibv_send_wr* requests, ibv_send_wr** refused);
void land_old_writes();

}  // namespace skua::sim::profile
