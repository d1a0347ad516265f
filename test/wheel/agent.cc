// A Python extension's use of UCP, with NIXL's features and settings: a thread that sleeps on the worker,
// peer error handling, one put or get for each block of a paged cache, one flush, and a message to say so.
#include <poll.h>
#include <sys/socket.h>
#include <ucp/api/ucp.h>

#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <thread>

#include "memory/buffer.h"

namespace {

using skua::bench::Buffer;

constexpr std::size_t kBlock = std::size_t{64} << 10;
constexpr std::size_t kBlocks = 48;
constexpr std::size_t kCache = kBlock * kBlocks;
constexpr std::byte kUntouched{0xee};
constexpr unsigned kNotification = 1;

void require(ucs_status_t status, const char* call) {
  if (status != UCS_OK) throw std::runtime_error(std::string(call) + ": " + ucs_status_string(status));
}

// Gives the peer's bytes for ours.
std::string trade(int socket, const void* bytes, std::size_t size) {
  std::string theirs(std::size_t{64} << 10, '\0');
  ssize_t got = send(socket, bytes, size, MSG_NOSIGNAL);
  if (got > 0) got = recv(socket, theirs.data(), theirs.size(), 0);
  if (got <= 0) throw std::runtime_error("the peer has gone");
  return theirs.substr(0, got);
}

// Its buffer holds three caches: its own, one that it reads from the peer, and one that the peer writes.
class Agent {
 public:
  explicit Agent(skua::bench::Memory memory) : buffer_(memory, 3 * kCache) {
    open_worker();
    ucp_mem_map_params_t mapping{};
    mapping.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    mapping.address = buffer_.data();
    mapping.length = buffer_.size();
    require(ucp_mem_map(context_, &mapping, &handle_), "ucp_mem_map");
    ucp_mem_attr_t mapped{};
    mapped.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE;
    require(ucp_mem_query(handle_, &mapped), "ucp_mem_query");
    if ((mapped.mem_type == UCS_MEMORY_TYPE_HOST) != is_host(memory))
      throw std::runtime_error("UCX takes GPU memory for the host's");
    progress_ = std::jthread([this](const std::stop_token& stop) { progress(stop); });
  }

  ~Agent() {
    progress_.request_stop();
    ucp_worker_signal(worker_);
    progress_.join();
    if (key_ != nullptr) ucp_rkey_destroy(key_);
    ucp_worker_destroy(worker_);
    ucp_mem_unmap(context_, handle_);
    ucp_cleanup(context_);
  }

  void exchange(int socket, std::uint64_t seed) {
    buffer_.fill(kUntouched);
    for (std::size_t block = 0; block < kBlocks; ++block)
      buffer_.write_pattern(seed + block, block * kBlock, kBlock);
    connect(socket);
    const auto peer_seed =
        std::stoull(trade(socket, std::to_string(seed).c_str(), std::to_string(seed).size()));

    // The blocks change places, and every fourth stays behind.
    const auto place = [](std::size_t block) { return block * 7 % kBlocks * kBlock; };
    ucp_request_param_t each{};
    each.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND;
    each.memh = handle_;
    for (std::size_t block = 0; block < kBlocks; ++block) {
      if (block % 4 == 3) continue;
      std::byte* own = buffer_.data();
      post(ucp_get_nbx(endpoint_, own + kCache + place(block), kBlock, peer_ + block * kBlock, key_, &each));
      post(ucp_put_nbx(endpoint_, own + block * kBlock, kBlock, peer_ + 2 * kCache + place(block), key_,
                       &each));
    }
    const ucp_request_param_t plain{};
    wait(ucp_ep_flush_nbx(endpoint_, &plain));
    wait(ucp_am_send_nbx(endpoint_, kNotification, nullptr, 0, "done", 4, &plain));
    while (!notified_ && !failed_) std::this_thread::yield();

    for (std::size_t i = 0; i < 2 * kBlocks; ++i) {
      const std::size_t block = i % kBlocks;
      const std::size_t offset = (1 + i / kBlocks) * kCache + place(block);
      if (block % 4 == 3 ? buffer_.check_fill(kUntouched, offset, kBlock)
                         : buffer_.check_pattern(peer_seed + block, offset, kBlock))
        throw std::runtime_error("wrong bytes at " + std::to_string(offset));
    }
    trade(socket, "end", 3);
  }

 private:
  void open_worker() {
    unsigned major = 0, minor = 0, release = 0;
    ucp_get_version(&major, &minor, &release);
    ucp_config_t* config = nullptr;
    require(ucp_config_read(nullptr, nullptr, &config), "ucp_config_read");
    require(ucp_config_modify(config, "RNDV_THRESH", "inf"), "RNDV_THRESH");
    require(ucp_config_modify(config, "MAX_RMA_RAILS", "2"), "MAX_RMA_RAILS");
    require(ucp_config_modify(config, "ADDRESS_VERSION", "v2"), "ADDRESS_VERSION");
    if (minor >= 22) require(ucp_config_modify(config, "RNDV_PIPELINE_ERROR_HANDLING", "y"), "RNDV_PIPELINE");
    constexpr std::uint64_t kFeatureDevice = 1 << 8;  // older headers lack it
    ucp_params_t wanted{};
    wanted.field_mask = UCP_PARAM_FIELD_FEATURES;
    wanted.features =
        UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
    if (minor >= 21) wanted.features |= kFeatureDevice;
    const ucs_status_t status = ucp_init_version(major, minor, &wanted, config, &context_);
    ucp_config_release(config);
    require(status, "ucp_init");

    ucp_worker_params_t shared{};
    shared.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    shared.thread_mode = UCS_THREAD_MODE_MULTI;
    require(ucp_worker_create(context_, &shared, &worker_), "ucp_worker_create");
    ucp_am_handler_param_t handler{};
    handler.field_mask =
        UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
    handler.id = kNotification;
    handler.arg = this;
    handler.cb = [](void* self, const void*, std::size_t, void*, std::size_t, const ucp_am_recv_param_t*) {
      static_cast<Agent*>(self)->notified_ = true;
      return UCS_OK;
    };
    require(ucp_worker_set_am_recv_handler(worker_, &handler), "ucp_worker_set_am_recv_handler");
  }

  void connect(int socket) {
    ucp_address_t* own = nullptr;
    std::size_t size = 0;
    require(ucp_worker_get_address(worker_, &own, &size), "ucp_worker_get_address");
    const std::string address = trade(socket, own, size);
    ucp_worker_release_address(worker_, own);
    ucp_ep_params_t peer{};
    peer.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER |
                      UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    peer.address = reinterpret_cast<const ucp_address_t*>(address.data());
    peer.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    peer.err_handler = {[](void* self, ucp_ep_h, ucs_status_t) { static_cast<Agent*>(self)->failed_ = true; },
                        this};
    require(ucp_ep_create(worker_, &peer, &endpoint_), "ucp_ep_create");

    void* packed = nullptr;
    require(ucp_rkey_pack(context_, handle_, &packed, &size), "ucp_rkey_pack");
    const std::string key = trade(socket, packed, size);
    ucp_rkey_buffer_release(packed);
    require(ucp_ep_rkey_unpack(endpoint_, key.data(), &key_), "ucp_ep_rkey_unpack");
    const std::string start = std::to_string(reinterpret_cast<std::uintptr_t>(buffer_.data()));
    peer_ = std::stoull(trade(socket, start.data(), start.size()));
  }

  // With no time limit on the sleep, a lost wake-up shows as a hang.
  void progress(const std::stop_token& stop) {
    pollfd events{-1, POLLIN, 0};
    ucp_worker_get_efd(worker_, &events.fd);
    while (!stop.stop_requested()) {
      if (ucp_worker_progress(worker_) == 0 && ucp_worker_arm(worker_) == UCS_OK && !stop.stop_requested())
        poll(&events, 1, -1);
    }
  }

  static void post(ucs_status_ptr_t request) {
    if (UCS_PTR_IS_PTR(request)) return ucp_request_free(request);
    require(UCS_PTR_STATUS(request), "a put or get");
  }

  void wait(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return require(UCS_PTR_STATUS(request), "a request");
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker_);
    const ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    require(status, "a request");
  }

  Buffer buffer_;
  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  ucp_mem_h handle_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  ucp_rkey_h key_ = nullptr;
  std::uint64_t peer_ = 0;
  std::atomic<bool> notified_ = false;
  std::atomic<bool> failed_ = false;
  std::jthread progress_;
};

template <class Work>
long with_agent(const char* memory, Work work) {
  try {
    Agent agent(skua::bench::memory_named(memory).value());
    return work(agent);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "agent: %s\n", error.what());
    return -1;
  }
}

}  // namespace

// Has the UCX load its modules, as MPI_Init or a first NIXL agent does. Gives 0, or -1.
extern "C" long agent_start(const char* memory) {
  return with_agent(memory, [](Agent&) { return 0; });
}

// Reads and writes the cache of the agent at the other end of `socket`, and checks every byte. Gives the
// bytes that this side moved, or -1.
extern "C" long agent_exchange(int socket, const char* memory, unsigned long seed) {
  return with_agent(memory, [&](Agent& agent) {
    agent.exchange(socket, seed);
    return 2 * (kCache - kCache / 4);
  });
}
