#include "transport/side.h"

#include <stdexcept>

namespace skua::bench {
namespace {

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

void add_endpoint(Side& side, uct_ep_params_t wanted) {
  wanted.iface = side.interface;
  uct_ep_h endpoint = nullptr;
  require(uct_ep_create(&wanted, &endpoint), "creating an endpoint");
  side.endpoints.push_back(endpoint);
}

}  // namespace

void require(ucs_status_t status, const char* what) {
  if (status != UCS_OK) throw std::runtime_error(std::string(what) + ": " + ucs_status_string(status));
}

Domain find_domain(const std::string& transport, const std::string& device) {
  uct_component_h* components = nullptr;
  unsigned count = 0;
  require(uct_query_components(&components, &count), "listing components");
  const std::unique_ptr<uct_component_h, void (*)(uct_component_h*)> list(components,
                                                                          uct_release_component_list);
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
      const ucs_status_t opened = uct_md_open(components[i], name.md_name, settings, &domain);
      uct_config_release(settings);
      if (opened != UCS_OK) continue;
      if (Domain owner(domain, uct_md_close); offers(domain, transport, device)) return owner;
    }
  }
  throw std::runtime_error("UCX has no " + transport + " on " + device);
}

Side::Side(uct_md_h domain, const char* transport, const char* device) {
  require(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async_), "creating a context");
  require(uct_worker_create(async_, UCS_THREAD_MODE_SINGLE, &worker), "creating a worker");
  uct_iface_config_t* settings = nullptr;
  require(uct_md_iface_config_read(domain, transport, nullptr, nullptr, &settings), "reading settings");
  uct_iface_params_t wanted{};
  wanted.field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE;
  wanted.open_mode = UCT_IFACE_OPEN_MODE_DEVICE;
  wanted.mode.device = {transport, device};
  const ucs_status_t opened = uct_iface_open(domain, worker, &wanted, settings, &interface);
  uct_config_release(settings);
  require(opened, "opening the interface");
  const auto count = [](void* side, void* /*data*/, std::size_t /*length*/, unsigned /*flags*/) {
    ++static_cast<Side*>(side)->received;
    return UCS_OK;
  };
  require(uct_iface_set_am_handler(interface, kMessageId, count, this, 0), "setting the handler");
  uct_iface_progress_enable(interface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
}

Side::~Side() {
  for (uct_ep_h endpoint : endpoints) uct_ep_destroy(endpoint);
  uct_iface_close(interface);
  uct_worker_destroy(worker);
  ucs_async_context_destroy(async_);
}

void connect(Side& from, Side& to) {
  uct_iface_attr_t attributes{};
  require(uct_iface_query(to.interface, &attributes), "querying the interface");
  std::vector<char> device(attributes.device_addr_len);
  std::vector<char> address(attributes.iface_addr_len + attributes.ep_addr_len);
  uct_ep_params_t wanted{};
  wanted.field_mask = UCT_EP_PARAM_FIELD_IFACE;
  auto* device_address = reinterpret_cast<uct_device_addr_t*>(device.data());
  require(uct_iface_get_device_address(to.interface, device_address), "getting the device's address");

  if ((attributes.cap.flags & UCT_IFACE_FLAG_CONNECT_TO_IFACE) != 0) {
    auto* interface_address = reinterpret_cast<uct_iface_addr_t*>(address.data());
    require(uct_iface_get_address(to.interface, interface_address), "getting the interface's address");
    wanted.field_mask |= UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR;
    wanted.dev_addr = device_address;
    wanted.iface_addr = interface_address;
    return add_endpoint(from, wanted);
  }
  for (Side* side : {&from, &to}) add_endpoint(*side, wanted);
  auto* endpoint_address = reinterpret_cast<uct_ep_addr_t*>(address.data());
  for (const auto& [own, other] : {std::pair{&from, &to}, {&to, &from}}) {
    require(uct_ep_get_address(other->endpoints.back(), endpoint_address), "getting an endpoint's address");
    require(uct_ep_connect_to_ep(own->endpoints.back(), device_address, endpoint_address), "connecting");
  }
}

}  // namespace skua::bench
