// Sends short active messages between two interfaces of one UCT transport, for callgrind to count the
// instructions of the functions named counted_*. It sleeps before each progress call, to keep idle polls out.
#include <ucs/async/async_fwd.h>
#include <uct/api/uct.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr std::uint8_t kId = 1;
constexpr int kWarmUp = 8;
constexpr useconds_t kNap = 3000;
constexpr int kMaxNaps = 5000;

void require(ucs_status_t status, const char* what) {
  if (status != UCS_OK) throw std::runtime_error(std::string(what) + ": " + ucs_status_string(status));
}

bool offers(uct_md_h domain, const std::string& transport, const std::string& device) {
  uct_tl_resource_desc_t* resources = nullptr;
  unsigned count = 0;
  require(uct_md_query_tl_resources(domain, &resources, &count), "listing transports");
  bool found = false;
  for (unsigned i = 0; i < count; ++i)
    found |= resources[i].tl_name == transport && resources[i].dev_name == device;
  uct_release_tl_resource_list(resources);
  return found;
}

uct_md_h find_domain(const std::string& transport, const std::string& device) {
  uct_component_h* components = nullptr;
  unsigned count = 0;
  require(uct_query_components(&components, &count), "listing components");
  for (unsigned i = 0; i < count; ++i) {
    uct_component_attr_t component{};
    component.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT;
    require(uct_component_query(components[i], &component), "counting domains");
    std::vector<uct_md_resource_desc_t> names(component.md_resource_count);
    component.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    component.md_resources = names.data();
    require(uct_component_query(components[i], &component), "listing domains");
    for (const uct_md_resource_desc_t& name : names) {
      uct_md_config_t* settings = nullptr;
      uct_md_h domain = nullptr;
      require(uct_md_config_read(components[i], nullptr, nullptr, &settings), "reading settings");
      if (uct_md_open(components[i], name.md_name, settings, &domain) != UCS_OK) continue;
      if (offers(domain, transport, device)) return domain;
      uct_md_close(domain);
    }
  }
  throw std::runtime_error("UCX has no " + transport + " on " + device);
}

// Nothing is released: the process ends when it has counted.
struct Side {
  Side(uct_md_h domain, const char* transport, const char* device) {
    ucs_async_context_t* async = nullptr;
    require(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async), "creating a context");
    require(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker), "creating a worker");
    uct_iface_config_t* settings = nullptr;
    require(uct_md_iface_config_read(domain, transport, nullptr, nullptr, &settings), "reading settings");
    uct_iface_params_t wanted{};
    wanted.field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE;
    wanted.open_mode = UCT_IFACE_OPEN_MODE_DEVICE;
    wanted.mode.device = {transport, device};
    require(uct_iface_open(domain, worker, &wanted, settings, &interface), "opening the interface");
    const auto count = [](void* side, void* /*data*/, std::size_t /*length*/, unsigned /*flags*/) {
      ++static_cast<Side*>(side)->received;
      return UCS_OK;
    };
    require(uct_iface_set_am_handler(interface, kId, count, this, 0), "setting the handler");
    uct_iface_progress_enable(interface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
  }

  uct_worker_h worker = nullptr;
  uct_iface_h interface = nullptr;
  uct_ep_h endpoint = nullptr;
  long received = 0;
};

void connect(Side& from, Side& to) {
  uct_iface_attr_t attributes{};
  require(uct_iface_query(to.interface, &attributes), "querying the interface");
  std::vector<char> device(attributes.device_addr_len);
  std::vector<char> address(attributes.iface_addr_len + attributes.ep_addr_len);
  uct_ep_params_t wanted{};
  wanted.field_mask = UCT_EP_PARAM_FIELD_IFACE;
  wanted.iface = from.interface;
  auto* device_address = reinterpret_cast<uct_device_addr_t*>(device.data());
  require(uct_iface_get_device_address(to.interface, device_address), "getting the device's address");

  if ((attributes.cap.flags & UCT_IFACE_FLAG_CONNECT_TO_IFACE) != 0) {
    auto* interface_address = reinterpret_cast<uct_iface_addr_t*>(address.data());
    require(uct_iface_get_address(to.interface, interface_address), "getting the interface's address");
    wanted.field_mask |= UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR;
    wanted.dev_addr = device_address;
    wanted.iface_addr = interface_address;
    return require(uct_ep_create(&wanted, &from.endpoint), "creating the endpoint");
  }
  for (Side* side : {&from, &to}) {
    wanted.iface = side->interface;
    require(uct_ep_create(&wanted, &side->endpoint), "creating an endpoint");
  }
  auto* endpoint_address = reinterpret_cast<uct_ep_addr_t*>(address.data());
  for (const auto& [own, other] : {std::pair{&from, &to}, {&to, &from}}) {
    require(uct_ep_get_address(other->endpoint, endpoint_address), "getting an endpoint's address");
    require(uct_ep_connect_to_ep(own->endpoint, device_address, endpoint_address), "connecting");
  }
}

ucs_status_t send(uct_ep_h endpoint) {
  static const std::uint64_t payload = 0;
  return uct_ep_am_short(endpoint, kId, 0, &payload, sizeof payload);
}

}  // namespace

extern "C" {
[[gnu::noipa]] ucs_status_t counted_send(uct_ep_h endpoint) { return send(endpoint); }
[[gnu::noipa]] unsigned counted_receive(uct_worker_h worker) { return uct_worker_progress(worker); }
[[gnu::noipa]] unsigned counted_sender_progress(uct_worker_h worker) { return uct_worker_progress(worker); }
}

namespace {

// Returns how many progress calls found that the message had not come yet.
int exchange(Side& from, Side& to, bool counted) {
  const long awaited = to.received + 1;
  bool sent = false;
  for (int naps = 0; naps < kMaxNaps; ++naps) {
    const ucs_status_t status = sent ? UCS_OK : counted ? counted_send(from.endpoint) : send(from.endpoint);
    if (status != UCS_ERR_NO_RESOURCE) require(status, "sending");
    sent = status == UCS_OK;
    usleep(kNap);
    counted ? counted_receive(to.worker) : uct_worker_progress(to.worker);
    counted ? counted_sender_progress(from.worker) : uct_worker_progress(from.worker);
    if (to.received == awaited) return naps;
  }
  throw std::runtime_error("a message did not arrive");
}

}  // namespace

int main(int argc, char** argv) try {
  const long messages = argc == 4 ? std::strtol(argv[3], nullptr, 10) : 0;
  if (messages <= 0) throw std::runtime_error("usage: skua_messages TRANSPORT DEVICE COUNT");
  uct_md_h domain = find_domain(argv[1], argv[2]);
  Side from(domain, argv[1], argv[2]);
  Side to(domain, argv[1], argv[2]);
  connect(from, to);
  for (int i = 0; i < kWarmUp; ++i) exchange(from, to, false);
  long idle = 0;
  for (long i = 0; i < messages; ++i) idle += exchange(from, to, true);
  std::printf("%ld\n", idle);
  std::fflush(stdout);
  _exit(0);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "skua_messages: %s\n", failure.what());
  return 1;
}
