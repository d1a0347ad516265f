#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <netinet/ip.h>

#include <set>

#include "base/file_descriptor.h"
#include "gtest/tl/rc/bed.h"
#include "gtest/tl/wire/rank.h"

// Hosts and programs as they are set up for stock UCX.
namespace skua::test {
namespace {

class Sites : public RcTest {
 protected:
  Sites() { uses_rdmacm = true; }

  // Of the RoCE packets that the machine's own cable carries during a transfer.
  static std::set<int> traffic_classes() {
    const FileDescriptor tap(socket(AF_PACKET, SOCK_DGRAM | SOCK_NONBLOCK, htons(ETH_P_IP)));
    EXPECT_EQ(Ends().round_trip(Memory::host, Memory::host, 100), UCS_OK);
    std::set<int> classes;
    for (iphdr header; recv(tap.get(), &header, sizeof header, 0) > 0;) {
      if (header.protocol == IPPROTO_UDP) classes.insert(header.tos);
    }
    return classes;
  }

  // Each end's first IPv4 GID is then one that the other cannot reach, and GID 2 the usual one.
  void put_dead_gids_first() {
    shell(
        "for i in 0 1; do ip -4 address flush dev veth$i && ip address add 203.0.113.1$i/24 dev veth$i && "
        "sleep 0.2 && ip address add 192.0.2.$((i + 1))/24 dev veth$i && "
        "ip neighbour replace 203.0.113.1$((1 - i)) lladdr 02:00:00:00:00:99 dev veth$i; done; sleep 0.2",
        "for i in 0 1; do ip -4 address flush dev veth$i; ip neighbour flush dev veth$i nud all; sleep 0.2; "
        "ip address add 192.0.2.$((i + 1))/24 dev veth$i; done; sleep 0.2");
  }

  // Large GPU messages in both directions, over what `a` has connected. No byte may take a copy.
  void expect_zero_copy(Rank& a, ucp_ep_h to_b, Rank& b, ucp_ep_h to_a) {
    Guarded first(Memory::cuda, kMiB);
    Guarded second(Memory::cuda, kMiB);
    for (std::uint64_t round = 1; round <= 4; ++round) {
      const bool forth = round % 2 != 0;
      first.write(round);
      const std::uint64_t copies = sim.calls("cuMemcpy*");
      void* sending = (forth ? a : b).send({.endpoint = forth ? to_b : to_a}, first.data(), kMiB);
      EXPECT_EQ(a.wait((forth ? b : a).receive(second.data(), kMiB)), UCS_OK);
      EXPECT_EQ(a.wait(sending), UCS_OK);
      // The first may start while UCP is still adding lanes.
      if (round > 1) {
        EXPECT_EQ(sim.calls("cuMemcpy*"), copies) << round;
      }
      EXPECT_TRUE(second.holds(round));
    }
  }

  void connect_through_listener(std::uint16_t port) {
    Rank server;
    Rank client;
    client.companions = {&server};
    sockaddr_in address{AF_INET, htons(port), {inet_addr("192.0.2.2")}, {}};
    ucp_conn_request_h request = nullptr;
    ucp_listener_params_t listening{};
    listening.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
    listening.sockaddr = {reinterpret_cast<sockaddr*>(&address), sizeof address};
    listening.conn_handler = {
        [](ucp_conn_request_h made, void* place) { *static_cast<ucp_conn_request_h*>(place) = made; },
        &request};
    ucp_listener_h listener = nullptr;
    ASSERT_EQ(ucp_listener_create(server.worker, &listening, &listener), UCS_OK);

    const auto open = [](Rank& rank, ucp_ep_params_t wanted) {
      wanted.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
      wanted.err_mode = UCP_ERR_HANDLING_MODE_PEER;
      wanted.err_handler = {
          [](void*, ucp_ep_h, ucs_status_t status) { EXPECT_EQ(status, UCS_ERR_CONNECTION_RESET); }, nullptr};
      Rank::Peer peer;
      EXPECT_EQ(ucp_ep_create(rank.worker, &wanted, &peer.endpoint), UCS_OK);
      return peer;
    };
    ucp_ep_params_t calling{};
    calling.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
    calling.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
    calling.sockaddr = listening.sockaddr;
    Rank::Peer to_server = open(client, calling);
    if (client.until([&] { return request != nullptr; })) {
      ucp_ep_params_t accepting{};
      accepting.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST;
      accepting.conn_request = request;
      Rank::Peer to_client = open(server, accepting);
      if (to_client.endpoint != nullptr)
        expect_zero_copy(client, to_server.endpoint, server, to_client.endpoint);
      EXPECT_EQ(client.close(to_server, false), UCS_OK);
      server.close(to_client);
    }
    EXPECT_NE(request, nullptr);
    ucp_listener_destroy(listener);
  }
};

TEST_F(Sites, AListenerWorksThroughTheRdmaConnectionManager) {
  // Soft-RoCE's management queue pair does not outlive the tests that take its link down.
  shell("for i in 0 1; do rdma link delete rxe$i && rdma link add rxe$i type rxe netdev veth$i; done");
  set("UCX_SOCKADDR_TLS_PRIORITY", "rdmacm");
  set("UCX_TLS", "skua_rc,skua_cuda");
  connect_through_listener(13411);
}

TEST_F(Sites, AListenerWorksThroughTheTcpConnectionManager) {
  set("UCX_SOCKADDR_TLS_PRIORITY", "tcp");
  set("UCX_TLS", "skua_rc,tcp,skua_cuda");
  connect_through_listener(13412);
}

TEST_F(Sites, TheTrafficClassIsUcxsUnlessTheSiteOrTheUserSetsOne) {
  EXPECT_EQ(traffic_classes(), std::set{106});
  set("UCX_IB_TRAFFIC_CLASS", "96");
  EXPECT_EQ(traffic_classes(), std::set{96});
  set("UCX_SKUA_RC_TRAFFIC_CLASS", "0");
  EXPECT_EQ(traffic_classes(), std::set{0});
}

TEST_F(Sites, AGidThatLeadsNowhereIsPassedOver) {
  set("UCX_SKUA_RC_TIMEOUT", "4s");
  put_dead_gids_first();
  EXPECT_EQ(Ends().round_trip(), UCS_OK);
  EXPECT_EQ(LogCapture::claim("uses the one from rxe0:1, GID ::ffff:192.0.2.1"), 1);

  set("UCX_IB_GID_INDEX", "2");
  set("UCX_SKUA_RC_TIMEOUT", "600s");
  EXPECT_EQ(Ends().round_trip(), UCS_OK);
}

TEST_F(Sites, ASecondPortThatLeadsNowhereCostsOnlyAWarning) {
  shell(kSecondCable + std::string(" && for i in 2 3; do tc qdisc add dev veth$i root netem loss 100%; done"),
        kNoSecondCable);
  set("UCX_SKUA_RC_TIMEOUT", "4s");
  set("UCX_TLS", "skua_rc,skua_cuda");
  set("UCX_NET_DEVICES", "rxe0:1,rxe2:1");
  Rank a;
  set("UCX_NET_DEVICES", "rxe1:1,rxe3:1");
  Rank b;
  a.companions = {&b};
  const Guarded exposed(Memory::host, 1);
  const Card card = a.card(exposed);
  expect_zero_copy(a, a.connect(b.card(exposed)).endpoint, b, b.connect(card).endpoint);
  EXPECT_EQ(LogCapture::claim("has lost the rail of rxe2:1 to a peer, and goes on from rxe0:1"), 1);
  EXPECT_EQ(LogCapture::claim("has lost the rail of rxe3:1"), 1);
  a.companions.clear();
}

}  // namespace
}  // namespace skua::test
