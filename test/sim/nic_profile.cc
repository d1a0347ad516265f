// Like the interposer, this does without libstdc++.
#include "sim/nic_profile.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <span>

namespace skua::sim::profile {
namespace {

// docs/testing.md gives the source of each figure.
struct Profile {
  const char* name;
  std::uint32_t vendor_id;
  int max_qp;
  int max_qp_wr;
  int max_sge;
  int max_cqe;
  int max_srq_wr;  // 0 where there is no shared receive queue
  unsigned max_inline;
  int max_qp_rd_atom;
  int max_res_rd_atom;  // 0 where the driver reports no limit
  bool has_atomics;
  bool reports_packets;  // ibv_query_qp gives the next packet's number, and not the first's
  bool is_connectx8;
};

constexpr Profile kProfiles[] = {
    {"mlx5", 0x02c9, 131072, 32768, 30, 4194303, 32767, 828, 16, 2097152, true, true, false},
    {"mlx5-cx8", 0x02c9, 131072, 32768, 30, 4194303, 32767, 828, 16, 2097152, true, true, true},
    {"bnxt_re", 0x14e4, 65536, 65407, 6, 1048575, 65535, 96, 126, 0, false, true, false},
    {"ionic", 0x1dd8, 32768, 65535, 8, 65435, 0, 216, 16, 16, true, true, false},
    {"irdma", 0x8086, 32768, 4063, 13, 1048575, 0, 101, 127, 0, false, false, false},
};

constexpr int kLostWithQueuePair = 4;
constexpr std::size_t kMostHeld = 128;      // bytes of one write
constexpr long kLongestHold = 300'000'000;  // nanoseconds
constexpr unsigned kXdr = 256;
constexpr unsigned kNdr = 128;

long setting(const char* name, long usual) {
  const char* text = std::getenv(name);
  return text != nullptr && *text != '\0' ? std::strtol(text, nullptr, 10) : usual;
}

const Profile* active() {
  const char* name = std::getenv("SKUA_SIM_NIC");
  if (name == nullptr || *name == '\0') return nullptr;
  for (const Profile& profile : kProfiles) {
    if (std::strcmp(name, profile.name) == 0) return &profile;
  }
  std::fprintf(stderr, "skua-sim: SKUA_SIM_NIC takes mlx5, mlx5-cx8, bnxt_re, ionic or irdma, not '%s'\n",
               name);
  std::abort();
}

int max_qp() { return static_cast<int>(setting("SKUA_SIM_NIC_MAX_QP", active()->max_qp)); }

long now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// What all processes of the machine share. An entry whose process has died is free.
struct QueuePair {
  pid_t process;
  int device;
  std::uint32_t number;
  std::uint32_t first_packet;
  int responder_slots;
  bool may_hold_buffers;
};

struct RelaxedRegion {
  pid_t process;
  int device;
  std::uint32_t key;
  std::uint64_t address;
  std::size_t length;
};

struct Machine {
  std::atomic<int> used_pairs;
  std::atomic<int> used_regions;
  QueuePair pairs[8192];
  RelaxedRegion regions[4096];
};

struct HeldWrite {
  ibv_qp* qp;
  pid_t target;
  std::uint64_t address;
  std::size_t length;
  long since;
  std::byte bytes[kMostHeld];
};

// This process's own.
pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
HeldWrite held[64];
std::atomic<std::size_t> held_count;
ibv_gid neighbours[256];
std::size_t neighbour_count;
struct {
  ibv_srq* queue;
  int count;
} losses;

// Locks out other threads and processes. The kernel drops the lock of a process that is killed.
class Locked {
 public:
  Locked() {
    pthread_mutex_lock(&mutex);
    if (machine_ == nullptr) {
      file_ = open("/dev/shm/skua-sim-nic", O_RDWR | O_CREAT | O_CLOEXEC, 0666);
      void* pages = ftruncate(file_, sizeof(Machine)) == 0
                        ? mmap(nullptr, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0)
                        : MAP_FAILED;
      if (pages == MAP_FAILED) std::perror("skua-sim: /dev/shm/skua-sim-nic"), std::abort();
      machine_ = static_cast<Machine*>(pages);
    }
    while (lockf(file_, F_LOCK, 0) != 0 && errno == EINTR) continue;
  }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked() {
    if (lockf(file_, F_ULOCK, 0) != 0) std::abort();
    pthread_mutex_unlock(&mutex);
  }

  static std::span<QueuePair> pairs() { return {machine_->pairs, std::size_t(machine_->used_pairs)}; }
  static std::span<RelaxedRegion> regions() {
    return {machine_->regions, std::size_t(machine_->used_regions)};
  }
  static void add(const QueuePair& pair) { put(machine_->pairs, machine_->used_pairs, pair); }
  static void add(const RelaxedRegion& region) { put(machine_->regions, machine_->used_regions, region); }

 private:
  template <class Entry, std::size_t Count>
  static void put(Entry (&table)[Count], std::atomic<int>& used, const Entry& entry) {
    Entry* place = std::find_if(table, table + used, [](const Entry& it) { return it.process == 0; });
    if (place == table + Count) return;
    if (place == table + used) ++used;
    *place = entry;
  }

  static inline int file_ = -1;
  static inline Machine* machine_ = nullptr;
};

template <class Entry>
void drop_the_dead(std::span<Entry> entries) {
  pid_t alive = getpid();
  for (Entry& entry : entries) {
    if (entry.process == 0 || entry.process == alive) continue;
    kill(entry.process, 0) == 0 ? alive = entry.process : entry.process = 0;
  }
}

int index_of(ibv_context* context) { return context->device->name[std::strlen(context->device->name) - 1]; }

QueuePair* find(ibv_qp* qp) {
  for (QueuePair& pair : Locked::pairs()) {
    if (pair.number == qp->qp_num && pair.device == index_of(qp->context) && pair.process == getpid())
      return &pair;
  }
  return nullptr;
}

// Of the whole device.
template <class Share>
int total(ibv_context* context, Share share) {
  drop_the_dead(Locked::pairs());
  int sum = 0;
  for (const QueuePair& pair : Locked::pairs()) {
    if (pair.process != 0 && pair.device == index_of(context)) sum += share(pair);
  }
  return sum;
}

// The newest first: nothing orders them.
template <class Condition>
void land(Condition is_due) {
  for (std::size_t i = held_count; i-- > 0;) {
    if (!is_due(held[i])) continue;
    const iovec from{held[i].bytes, held[i].length};
    const iovec to{reinterpret_cast<void*>(held[i].address), held[i].length};
    process_vm_writev(held[i].target, &from, 1, &to, 1, 0);
    std::copy(held + i + 1, held + held_count, held + i);
    --held_count;
  }
}

const RelaxedRegion* relaxed_target_of(const ibv_send_wr& write) {
  const std::uint64_t address = write.wr.rdma.remote_addr;
  for (const RelaxedRegion& region : Locked::regions()) {
    if (region.process != 0 && region.key == write.wr.rdma.rkey && address >= region.address &&
        address + write.sg_list->length <= region.address + region.length) {
      return &region;
    }
  }
  return nullptr;
}

// A short relaxed write is acknowledged at once, and lands behind the next strictly ordered write or message.
// Reads pass it. False where a processor cannot reach both ends, as with GPU memory.
bool hold(ibv_qp* qp, const ibv_send_wr& write, const RelaxedRegion& target) {
  if (write.sg_list->length > kMostHeld || held_count == std::size(held)) return false;
  HeldWrite& place =
      held[held_count] = {qp, target.process, write.wr.rdma.remote_addr, write.sg_list->length, now(), {}};
  const iovec copy{place.bytes, place.length};
  const iovec remote{reinterpret_cast<void*>(place.address), place.length};
  const iovec local{reinterpret_cast<void*>(write.sg_list->addr), place.length};
  if (process_vm_readv(place.target, &copy, 1, &remote, 1, 0) <= 0 ||
      process_vm_readv(getpid(), &copy, 1, &local, 1, 0) <= 0)
    return false;
  ++held_count;
  return true;
}

// libibverbs reads private fields behind an ibv_device.
struct ManagementDevice {
  ibv_device device;
  std::byte behind[1024];
} management;

}  // namespace

bool is_active() { return active() != nullptr; }

// Our list has the real one in front of it.
ibv_device** list_devices(ibv_device** real, int* count) {
  if (real == nullptr) return nullptr;
  std::size_t length = 0;
  while (real[length] != nullptr) ++length;
  auto** list = static_cast<ibv_device**>(std::calloc(length + 3, sizeof(void*)));
  *list++ = reinterpret_cast<ibv_device*>(real);
  std::copy_n(real, length, list);
  if (is_active() && active()->is_connectx8 && length != 0) {
    management.device = *real[0];
    std::strcpy(management.device.name, "smi0");
    list[length++] = &management.device;
  }
  if (count != nullptr) *count = static_cast<int>(length);
  return list;
}

ibv_device** real_list(ibv_device** listed) {
  auto** real = reinterpret_cast<ibv_device**>(listed[-1]);
  std::free(listed - 1);
  return real;
}

const char* data_direct_path() {
  return is_active() && active()->is_connectx8 ? std::getenv("SKUA_SIM_DATA_DIRECT") : nullptr;
}

bool is_for_management(const ibv_device* device) { return device == &management.device; }

void limit(ibv_device_attr& attributes) {
  const Profile* nic = active();
  if (nic == nullptr) return;
  attributes.vendor_id = nic->vendor_id;
  attributes.max_qp = max_qp();
  attributes.max_qp_wr = std::min(attributes.max_qp_wr, nic->max_qp_wr);
  attributes.max_sge = attributes.max_sge_rd = nic->max_sge;
  attributes.max_cqe = std::min(attributes.max_cqe, nic->max_cqe);
  attributes.max_srq_wr = std::min(attributes.max_srq_wr, nic->max_srq_wr);
  if (nic->max_srq_wr == 0) attributes.max_srq = attributes.max_srq_sge = 0;
  attributes.max_qp_rd_atom = attributes.max_qp_init_rd_atom = nic->max_qp_rd_atom;
  attributes.max_res_rd_atom = nic->max_res_rd_atom;
  if (!nic->has_atomics) attributes.atomic_cap = IBV_ATOMIC_NONE;
}

void limit(ibv_port_attr& attributes, std::size_t size) {
  if (!is_active() || !active()->is_connectx8) return;
  attributes.active_speed = kNdr;
  attributes.active_width = 2;  // four lanes
  [&](auto& fields) {
    if constexpr (requires { fields.active_speed_ex; }) {
      if (size >= sizeof fields) fields.active_speed_ex = kXdr;
    }
  }(attributes);
}

int admit_cq(int entries) { return is_active() && entries > active()->max_cqe ? EINVAL : 0; }

int admit_srq(const ibv_srq_attr& wanted) {
  if (!is_active()) return 0;
  return active()->max_srq_wr == 0                                ? EOPNOTSUPP
         : static_cast<int>(wanted.max_wr) > active()->max_srq_wr ? EINVAL
                                                                  : 0;
}

int admit_qp(ibv_context* context, const ibv_qp_cap& wanted) {
  const Profile* nic = active();
  if (nic == nullptr) return 0;
  if (wanted.max_inline_data > nic->max_inline ||
      static_cast<int>(std::max(wanted.max_send_wr, wanted.max_recv_wr)) > nic->max_qp_wr ||
      static_cast<int>(std::max(wanted.max_send_sge, wanted.max_recv_sge)) > nic->max_sge) {
    return EINVAL;
  }
  const Locked locked;
  return total(context, [](const QueuePair&) { return 1; }) >= max_qp() ? ENOMEM : 0;
}

void add_qp(ibv_qp* qp) {
  if (qp == nullptr || !is_active()) return;
  const Locked locked;
  Locked::add(QueuePair{getpid(), index_of(qp->context), qp->qp_num, 0, 0, false});
}

int admit_change(ibv_qp* qp, const ibv_qp_attr& attributes, int fields) {
  const Profile* nic = active();
  if (nic == nullptr) return 0;
  if ((fields & IBV_QP_MAX_QP_RD_ATOMIC) != 0 && attributes.max_rd_atomic > nic->max_qp_rd_atom)
    return EINVAL;
  if ((fields & IBV_QP_MAX_DEST_RD_ATOMIC) == 0) return 0;
  const Locked locked;
  const int taken = total(qp->context, [](const QueuePair& pair) { return pair.responder_slots; });
  const int wanted = attributes.max_dest_rd_atomic;
  if (wanted > nic->max_qp_rd_atom || (nic->max_res_rd_atom != 0 && taken + wanted > nic->max_res_rd_atom))
    return EINVAL;
  if (QueuePair* pair = find(qp))
    *pair = {pair->process, pair->device, pair->number, attributes.rq_psn, wanted, qp->srq != nullptr};
  return 0;
}

void correct_query(ibv_qp* qp, ibv_qp_attr& attributes) {
  if (!is_active() || active()->reports_packets) return;
  const Locked locked;
  if (const QueuePair* pair = find(qp)) attributes.rq_psn = pair->first_packet;
}

void note_event(const ibv_async_event& event) {
  if (event.event_type != IBV_EVENT_QP_LAST_WQE_REACHED || !is_active()) return;
  const Locked locked;
  if (QueuePair* pair = find(event.element.qp)) pair->may_hold_buffers = false;
}

bool remove_qp(ibv_qp* qp) {
  if (!is_active()) return false;
  const Locked locked;
  land([&](const HeldWrite& write) { return write.qp == qp; });
  QueuePair* pair = find(qp);
  if (pair == nullptr) return false;
  pair->process = 0;
  if (!pair->may_hold_buffers) return false;
  losses = {qp->srq, (losses.queue == qp->srq ? losses.count : 0) + kLostWithQueuePair};
  return true;
}

void remove_srq(ibv_srq* queue) {
  pthread_mutex_lock(&mutex);
  if (losses.queue == queue) losses = {};
  pthread_mutex_unlock(&mutex);
}

ibv_recv_wr* skip_lost_buffers(ibv_srq* queue, ibv_recv_wr* requests) {
  pthread_mutex_lock(&mutex);
  for (; losses.queue == queue && losses.count > 0 && requests != nullptr; --losses.count)
    requests = requests->next;
  pthread_mutex_unlock(&mutex);
  return requests;
}

// The first try for each neighbour waits, and then fails.
int resolve(const ibv_ah_attr& path) {
  const long delay = is_active() && path.is_global != 0 ? setting("SKUA_SIM_NIC_RESOLVE_MS", 50) : 0;
  if (delay == 0) return 0;
  pthread_mutex_lock(&mutex);
  const auto is_same = [&](const ibv_gid& gid) { return std::memcmp(&gid, &path.grh.dgid, sizeof gid) == 0; };
  const bool is_new = neighbour_count < std::size(neighbours) &&
                      std::none_of(neighbours, neighbours + neighbour_count, is_same);
  if (is_new) neighbours[neighbour_count++] = path.grh.dgid;
  pthread_mutex_unlock(&mutex);
  if (!is_new) return 0;
  usleep(delay * 1000);
  return ETIMEDOUT;
}

void add_region(const ibv_mr* region, std::uint64_t address, unsigned access) {
  constexpr unsigned kRelaxedTarget = IBV_ACCESS_RELAXED_ORDERING | IBV_ACCESS_REMOTE_WRITE;
  if (region == nullptr || (access & kRelaxedTarget) != kRelaxedTarget || !is_active()) return;
  const Locked locked;
  drop_the_dead(Locked::regions());
  Locked::add(RelaxedRegion{getpid(), index_of(region->context), region->rkey, address, region->length});
}

void remove_region(const ibv_mr* region) {
  if (!is_active()) return;
  const Locked locked;
  for (RelaxedRegion& each : Locked::regions()) {
    if (each.key != region->rkey || each.device != index_of(region->context) || each.process != getpid())
      continue;
    land([&](const HeldWrite& write) { return write.address - each.address < each.length; });
    each.process = 0;
  }
}

int post_send(PostSend real, ibv_qp* qp, ibv_send_wr* requests, ibv_send_wr** refused) {
  for (*refused = requests; *refused != nullptr; *refused = (*refused)->next) {
    ibv_send_wr request = **refused;
    request.next = nullptr;
    const bool is_atomic =
        request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    const std::span pieces(request.sg_list, request.num_sge);
    const bool has_empty_piece =
        std::ranges::any_of(pieces, [](const ibv_sge& it) { return it.length == 0; });
    const bool is_inline = (request.send_flags & IBV_SEND_INLINE) != 0;
    if ((is_atomic && is_active() && !active()->has_atomics) || (has_empty_piece && !is_inline))
      return EINVAL;
    const bool writes = request.opcode == IBV_WR_RDMA_WRITE && request.num_sge == 1;
    if (qp->qp_type == IBV_QPT_RC && (writes || (held_count != 0 && request.opcode != IBV_WR_RDMA_READ))) {
      const Locked locked;
      if (const RelaxedRegion* target = writes ? relaxed_target_of(request) : nullptr) {
        if (hold(qp, request, *target)) request.num_sge = 0;
      } else if (request.opcode != IBV_WR_RDMA_WRITE || writes) {
        land([&](const HeldWrite& write) { return write.qp == qp; });
      }
    }
    ibv_send_wr* unused = nullptr;
    if (const int error = real(qp, &request, &unused); error != 0) return error;
  }
  return 0;
}

void land_old_writes() {
  if (held_count == 0) return;
  const Locked locked;
  land([limit = now() - kLongestHold](const HeldWrite& write) { return write.since < limit; });
}

}  // namespace skua::sim::profile
