// One thread reads the copy engines' rings and the compute queues, and signals the events.
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa_ext_amd.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <map>
#include <thread>

#include "sim/core/state.h"
#include "sim/kfd/driver.h"

namespace skua::sim::kfd {
namespace {

using namespace std::chrono_literals;

struct Event {
  bool auto_reset;
  bool signalled = false;
  std::uint64_t age = 1;
};

struct Queues {
  std::map<std::uint32_t, kfd_ioctl_create_queue_args> rings;
  std::uint32_t last_ring = 0;
  std::map<std::uint32_t, Event> events;
  std::condition_variable event_set;
};

Queues& queues() { return of_process<Queues>(); }

template <class T>
T& at(int gpu, std::uint64_t address) {
  return *reinterpret_cast<T*>(translate(gpu, address).data());
}

template <class T>
std::atomic_ref<T> atomic_at(int gpu, std::uint64_t address) {
  return std::atomic_ref(at<T>(gpu, address));
}

void copy(int gpu, std::uint64_t to, std::uint64_t from, std::size_t length) {
  for (std::size_t done = 0; done < length;) {
    const auto source = translate(gpu, from + done);
    const auto destination = translate(gpu, to + done);
    const std::size_t part = std::min({length - done, source.size(), destination.size()});
    std::memmove(destination.data(), source.data(), part);
    done += part;
  }
}

void fill(int gpu, std::uint64_t to, std::uint64_t end, std::uint64_t pattern, std::size_t length) {
  for (; to < end; to += length) copy(gpu, to, pattern, length);
}

void signal_event(std::uint32_t id) {
  kfd_ioctl_set_event_args args{.event_id = id, .pad = 0};
  set_event(args);
}

// Gives the packet's length in words, or 0 while it has to wait.
std::size_t run_sdma_packet(int gpu, const std::uint32_t* word) {
  const auto wide = [&](int index) { return word[index] | std::uint64_t{word[index + 1]} << 32; };
  switch (word[0] & 0xff) {
    case 0:  // no-op
      return 1 + (word[0] >> 16 & 0x3fff);
    case 1:  // copy
      if ((word[0] >> 8 & 0xff) != 0) break;
      copy(gpu, wide(5), wide(3), (word[1] & 0x3fffffff) + 1);
      return 7;
    case 5:  // store
      atomic_at<std::uint32_t>(gpu, wide(1)) = word[3];
      return 4;
    case 6:  // interrupt
      signal_event(word[1]);
      return 2;
    case 8:  // poll memory for a value; or a register, which is the HDP flush
      return word[0] >> 31 == 0 || (atomic_at<std::uint32_t>(gpu, wide(1)) & word[4]) == word[3] ? 6 : 0;
    case 10:  // atomic add
      atomic_at<std::uint64_t>(gpu, wide(1)) += wide(3);
      return 8;
    case 13:  // timestamp
      at<std::uint64_t>(gpu, wide(1)) = clock_now();
      return 3;
    case 17:  // cache control
      return 5;
    default:
      break;
  }
  crash("the copy engine does not know this packet");
}

// No GPU code runs. The runtimes' own copies and fills are known by their arguments.
void run_kernel(int gpu, const hsa_kernel_dispatch_packet_t& packet) {
  const auto arguments = reinterpret_cast<std::uint64_t>(packet.kernarg_address);
  const auto* argument = &at<std::uint64_t>(gpu, arguments);
  const bool of_rocr = at<std::uint64_t>(gpu, packet.kernel_object + 8) == 0;  // it states no argument size
  if (of_rocr && packet.grid_size_x == 64 * kComputeUnits) {
    fill(gpu, argument[0], argument[2], arguments + 24, 4);
  } else if (of_rocr) {
    const bool aligned = (argument[0] ^ argument[1]) % 4 == 0;
    copy(gpu, argument[1], argument[0], argument[aligned ? 8 : 4] - argument[0]);
  } else if (argument[4] == argument[1] + argument[2] - static_cast<std::uint32_t>(argument[3])) {
    copy(gpu, argument[1], argument[0], argument[2]);  // HIP's: source, destination, length, remainder, end
  } else if (const std::uint64_t unit = argument[2] >> 32;
             std::has_single_bit(unit) && unit <= 16 && argument[3] > argument[0]) {
    // HIP's: start, pattern, its length in units, the unit, end
    fill(gpu, argument[0], argument[3], argument[1], unit * static_cast<std::uint32_t>(argument[2]));
  } else {
    crash("the stand-in for /dev/kfd runs no kernel but the runtimes' copies and fills");
  }
}

hsa_signal_value_t value_of(int gpu, hsa_signal_t signal) {
  return atomic_at<hsa_signal_value_t>(gpu, signal.handle + offsetof(amd_signal_t, value));
}

bool is_met(int gpu, const hsa_amd_barrier_value_packet_t& barrier) {
  if (barrier.signal.handle == 0) return true;
  const hsa_signal_value_t value = value_of(gpu, barrier.signal) & barrier.mask;
  switch (barrier.cond) {
    case HSA_SIGNAL_CONDITION_EQ:
      return value == barrier.value;
    case HSA_SIGNAL_CONDITION_NE:
      return value != barrier.value;
    case HSA_SIGNAL_CONDITION_LT:
      return value < barrier.value;
    default:
      return value >= barrier.value;
  }
}

// False while the packet has to wait.
bool run_aql_packet(int gpu, std::uint64_t address) {
  switch (atomic_at<std::uint16_t>(gpu, address) & 0xff) {
    case HSA_PACKET_TYPE_INVALID:
      return false;
    case HSA_PACKET_TYPE_KERNEL_DISPATCH:
      run_kernel(gpu, at<hsa_kernel_dispatch_packet_t>(gpu, address));
      return true;
    case HSA_PACKET_TYPE_BARRIER_AND:
      return std::ranges::all_of(at<hsa_barrier_and_packet_t>(gpu, address).dep_signal, [&](auto signal) {
        return signal.handle == 0 || value_of(gpu, signal) == 0;
      });
    case HSA_PACKET_TYPE_VENDOR_SPECIFIC: {  // the other kind is cache control
      const auto& barrier = at<hsa_amd_barrier_value_packet_t>(gpu, address);
      return barrier.header.AmdFormat != HSA_AMD_PACKET_TYPE_BARRIER_VALUE || is_met(gpu, barrier);
    }
    default:
      crash("the compute queue does not know this packet");
  }
}

void complete(int gpu, hsa_signal_t handle) {
  if (handle.handle == 0) return;
  auto& signal = at<amd_signal_t>(gpu, handle.handle);
  const bool interrupts = signal.event_mailbox_ptr != 0;
  const std::uint32_t event = signal.event_id;
  signal.start_ts = signal.end_ts = clock_now();
  --atomic_at<hsa_signal_value_t>(gpu, handle.handle + offsetof(amd_signal_t, value));
  if (interrupts) signal_event(event);
}

// Runs the ring's next packet, if it can.
bool step(const kfd_ioctl_create_queue_args& ring) {
  const int gpu = gpu_of(ring.gpu_id);
  const auto read = atomic_at<std::uint64_t>(gpu, ring.read_pointer_address);
  if (read == atomic_at<std::uint64_t>(gpu, ring.write_pointer_address)) return false;
  if (ring.queue_type != KFD_IOC_QUEUE_TYPE_COMPUTE_AQL) {
    const std::size_t words =
        run_sdma_packet(gpu, &at<std::uint32_t>(gpu, ring.ring_base_address + read % ring.ring_size));
    read += words * sizeof(std::uint32_t);
    return words != 0;
  }
  const std::uint64_t packet =
      ring.ring_base_address + read * sizeof(hsa_barrier_and_packet_t) % ring.ring_size;
  if (!run_aql_packet(gpu, packet)) return false;
  const hsa_signal_t completion = at<hsa_barrier_and_packet_t>(gpu, packet).completion_signal;
  atomic_at<std::uint16_t>(gpu, packet) = HSA_PACKET_TYPE_INVALID;
  ++read;
  complete(gpu, completion);
  return true;
}

// A doorbell is a plain store, which wakes nobody.
[[noreturn]] void read_rings() {
  pthread_setname_np(pthread_self(), "skua-sim-kfd");
  for (auto pause = 1us;; pause = std::min(pause + pause / 4 + 1us, 2000us)) {
    {
      const std::lock_guard lock(mutex());
      for (const auto& [id, ring] : queues().rings) {
        while (step(ring)) pause = 1us;
      }
    }
    std::this_thread::sleep_for(pause);
  }
}

void start_reading() {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(read_rings).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

bool has_fired(const kfd_event_data& wanted) {
  const auto event = queues().events.find(wanted.event_id);
  if (event == queues().events.end()) return true;
  const std::uint64_t seen = wanted.signal_event_data.last_event_age;
  return event->second.signalled || (seen != 0 && seen != event->second.age);
}

}  // namespace

std::uint64_t clock_now() { return std::chrono::steady_clock::now().time_since_epoch() / 1ns; }

int create_queue(kfd_ioctl_create_queue_args& args) {
  if (queues().last_ring == 0) start_reading();
  args.queue_id = ++queues().last_ring;
  args.doorbell_offset = 0;
  queues().rings[args.queue_id] = args;
  return 0;
}

int destroy_queue(kfd_ioctl_destroy_queue_args& args) {
  return queues().rings.erase(args.queue_id) == 1 ? 0 : EINVAL;
}

int create_event(kfd_ioctl_create_event_args& args) {
  std::uint32_t id = 1;
  while (queues().events.contains(id)) ++id;
  if (id >= KFD_SIGNAL_EVENT_LIMIT) return ENOSPC;
  queues().events[id] = {args.auto_reset != 0};
  args.event_id = args.event_slot_index = args.event_trigger_data = id;
  args.event_page_offset = 1;  // any but 0: the event has a slot in ROCr's own page
  return 0;
}

int destroy_event(kfd_ioctl_destroy_event_args& args) {
  queues().event_set.notify_all();
  return queues().events.erase(args.event_id) == 1 ? 0 : EINVAL;
}

int set_event(kfd_ioctl_set_event_args& args) {
  const auto event = queues().events.find(args.event_id);
  if (event == queues().events.end()) return EINVAL;
  event->second.signalled = true;
  ++event->second.age;
  queues().event_set.notify_all();
  return 0;
}

int reset_event(kfd_ioctl_reset_event_args& args) {
  const auto event = queues().events.find(args.event_id);
  if (event == queues().events.end()) return EINVAL;
  event->second.signalled = false;
  return 0;
}

int wait_for_events(kfd_ioctl_wait_events_args& args) {
  const std::span wanted(reinterpret_cast<kfd_event_data*>(args.events_ptr), args.num_events);
  std::unique_lock lock(mutex(), std::adopt_lock);
  const bool fired = queues().event_set.wait_for(lock, std::chrono::milliseconds(args.timeout), [&] {
    return args.wait_for_all != 0 ? std::ranges::all_of(wanted, has_fired)
                                  : std::ranges::any_of(wanted, has_fired);
  });
  lock.release();
  args.wait_result = fired ? KFD_IOC_WAIT_RESULT_COMPLETE : KFD_IOC_WAIT_RESULT_TIMEOUT;
  for (kfd_event_data& data : wanted) {
    const auto event = queues().events.find(data.event_id);
    if (!fired || event == queues().events.end() || !has_fired(data)) continue;
    if (data.signal_event_data.last_event_age != 0) data.signal_event_data.last_event_age = event->second.age;
    if (event->second.auto_reset) event->second.signalled = false;
  }
  return 0;
}

}  // namespace skua::sim::kfd
