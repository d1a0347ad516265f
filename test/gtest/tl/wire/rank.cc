#include "gtest/tl/wire/rank.h"

#include <cstring>

namespace skua::test {
namespace {

constexpr ucp_request_param_t kPlain{};

}  // namespace

Rank::Rank(RankOptions options) : context(options.context), options_(options) {
  if (context == nullptr) {
    ucp_params_t wanted{};
    wanted.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
    wanted.features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP | options.features;
    wanted.mt_workers_shared = 1;
    require(ucp_init(&wanted, nullptr, &context), "ucp_init");
  }
  ucp_worker_params_t wanted{};
  wanted.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  wanted.thread_mode = options.threads;
  require(ucp_worker_create(context, &wanted, &worker), "ucp_worker_create");
}

Rank::~Rank() {
  companions.clear();
  for (Peer& peer : peers_) close(peer);
  ucp_worker_destroy(worker);
  unmap_all();
  if (options_.context == nullptr) ucp_cleanup(context);
}

void Rank::unmap_all() {
  for (ucp_mem_h handle : std::exchange(mapped_, {})) ucp_mem_unmap(context, handle);
}

Card Rank::card(void* exposed, std::size_t size) {
  Card card{{}, {}, reinterpret_cast<std::uint64_t>(exposed)};
  ucp_address_t* address = nullptr;
  std::size_t length = 0;
  require(ucp_worker_get_address(worker, &address, &length), "ucp_worker_get_address");
  std::memcpy(card.worker, address, std::min(length, sizeof card.worker));
  ucp_worker_release_address(worker, address);

  ucp_mem_map_params_t range{};
  range.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  range.address = exposed;
  range.length = size;
  require(ucp_mem_map(context, &range, &mapped_.emplace_back()), "ucp_mem_map");
  void* key = nullptr;
  require(ucp_rkey_pack(context, mapped_.back(), &key, &length), "ucp_rkey_pack");
  std::memcpy(card.key, key, std::min(length, sizeof card.key));
  ucp_rkey_buffer_release(key);
  return card;
}

Rank::Peer& Rank::connect(const Card& card) {
  Peer& peer = peers_.emplace_back();
  ucp_ep_params_t wanted{};
  wanted.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  wanted.address = reinterpret_cast<const ucp_address_t*>(card.worker);
  wanted.err_mode = options_.errors;
  wanted.err_handler = {
      [](void* failed, ucp_ep_h, ucs_status_t status) { static_cast<Peer*>(failed)->failure = status; },
      &peer};
  require(ucp_ep_create(worker, &wanted, &peer.endpoint), "ucp_ep_create");
  require(ucp_ep_rkey_unpack(peer.endpoint, card.key, &peer.key), "ucp_ep_rkey_unpack");
  peer.buffer = card.buffer;
  return peer;
}

ucs_status_t Rank::close(Peer& peer, bool by_force) {
  if (peer.endpoint == nullptr) return UCS_OK;
  ucp_request_param_t how{};
  how.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  how.flags = by_force ? UCP_EP_CLOSE_FLAG_FORCE : 0;
  const ucs_status_t status = wait(ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &how));
  if (peer.key != nullptr) ucp_rkey_destroy(peer.key);
  return status;
}

void* Rank::put(const Peer& peer, const void* from, std::size_t length, std::size_t at) const {
  return ucp_put_nbx(peer.endpoint, from, length, peer.buffer + at, peer.key, &kPlain);
}

void* Rank::get(const Peer& peer, void* to, std::size_t length, std::size_t at) const {
  return ucp_get_nbx(peer.endpoint, to, length, peer.buffer + at, peer.key, &kPlain);
}

void* Rank::flush(const Peer& peer) const { return ucp_ep_flush_nbx(peer.endpoint, &kPlain); }

void* Rank::flush_worker() const {
  const ucp_request_param_t plain{};
  return ucp_worker_flush_nbx(worker, &plain);
}

void* Rank::send(const Peer& peer, const void* from, std::size_t length, ucp_tag_t tag) const {
  return ucp_tag_send_nbx(peer.endpoint, from, length, tag, &kPlain);
}

void* Rank::receive(void* to, std::size_t length, ucp_tag_t tag) const {
  return ucp_tag_recv_nbx(worker, to, length, tag, ~ucp_tag_t{0}, &kPlain);
}

ucs_status_t Rank::collect(void* request) {
  if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
  const ucs_status_t status = ucp_request_check_status(request);
  if (status != UCS_INPROGRESS) ucp_request_free(request);
  return status;
}

ucs_status_t Rank::wait(void* request, std::chrono::milliseconds patience) {
  ucs_status_t status = UCS_INPROGRESS;
  until([&] { return (status = collect(request)) != UCS_INPROGRESS; }, patience);
  return status;
}

unsigned Rank::progress() const {
  unsigned count = ucp_worker_progress(worker);
  for (const Rank* companion : companions) count += ucp_worker_progress(companion->worker);
  return count;
}

}  // namespace skua::test
