#include "gtest/tl/wire/uct_side.h"

#include <ucs/async/async_fwd.h>

namespace skua::test {

// It delegates, so that the destructor runs if it throws.
UctSide::UctSide(unsigned device, const UctSide* sibling) : UctSide() {
  open_domain(device);
  if (sibling != nullptr) {
    worker = sibling->worker;
  } else {
    require(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async_), "async context");
    require(uct_worker_create(async_, UCS_THREAD_MODE_SINGLE, &worker), "worker");
  }
  open_interface();

  require(uct_iface_query(interface, &attributes), "query");
  device_address.resize(attributes.device_addr_len);
  address.resize(attributes.iface_addr_len);
  uct_iface_get_device_address(interface, reinterpret_cast<uct_device_addr_t*>(device_address.data()));
  uct_iface_get_address(interface, reinterpret_cast<uct_iface_addr_t*>(address.data()));
  const auto receive = [](void* side, void* data, std::size_t length, unsigned /*flags*/) {
    static_cast<UctSide*>(side)->on_message({static_cast<const std::byte*>(data), length});
    return UCS_OK;
  };
  if ((attributes.cap.flags & UCT_IFACE_FLAG_CB_SYNC) != 0)
    require(uct_iface_set_am_handler(interface, kMessageId, receive, this, 0), "handler");
  uct_iface_progress_enable(interface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
}

UctSide::~UctSide() {
  for (uct_ep_h endpoint : endpoints_) uct_ep_destroy(endpoint);
  if (interface != nullptr) uct_iface_close(interface);
  if (worker != nullptr && async_ != nullptr) uct_worker_destroy(worker);
  if (async_ != nullptr) ucs_async_context_destroy(async_);
  for (uct_mem_h handle : handles_) uct_md_mem_dereg(domain_, handle);
  if (domain_ != nullptr) uct_md_close(domain_);
}

void UctSide::open_domain(unsigned device) {
  uct_component_h* components = nullptr;
  unsigned count = 0;
  require(uct_query_components(&components, &count), "components");
  uct_component_attr_t found{};
  for (unsigned i = 0; i < count && component_ == nullptr; ++i) {
    found.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME;
    require(uct_component_query(components[i], &found), "component");
    if (found.name == wire_name()) component_ = components[i];
  }
  uct_release_component_list(components);
  require(component_ != nullptr ? UCS_OK : UCS_ERR_NO_DEVICE, "the wire's plugin");

  std::vector<uct_md_resource_desc_t> domains(64);
  found.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT | UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
  found.md_resources = domains.data();
  require(uct_component_query(component_, &found), "domains");
  uct_md_config_t* config = nullptr;
  require(uct_md_config_read(component_, nullptr, nullptr, &config), "domain settings");
  const std::unique_ptr<void, decltype(&uct_config_release)> owner(config, uct_config_release);
  require(uct_md_open(component_, domains.at(std::min(device, found.md_resource_count - 1)).md_name, config,
                      &domain_),
          "domain");
}

void UctSide::open_interface() {
  uct_tl_resource_desc_t* devices = nullptr;
  unsigned count = 0;
  require(uct_md_query_tl_resources(domain_, &devices, &count), "devices");
  const std::unique_ptr<uct_tl_resource_desc_t, decltype(&uct_release_tl_resource_list)> list(
      devices, uct_release_tl_resource_list);
  require(count > 0 ? UCS_OK : UCS_ERR_NO_DEVICE, "devices");
  uct_iface_params_t parameters{};
  parameters.field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE |
                          UCT_IFACE_PARAM_FIELD_ERR_HANDLER | UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG;
  parameters.open_mode = UCT_IFACE_OPEN_MODE_DEVICE;
  parameters.mode.device = {devices->tl_name, devices->dev_name};
  parameters.err_handler_arg = this;
  parameters.err_handler = [](void* side, uct_ep_h /*endpoint*/, ucs_status_t status) {
    static_cast<UctSide*>(side)->failures.push_back(status);
    return UCS_OK;
  };
  uct_iface_config_t* config = nullptr;
  require(uct_md_iface_config_read(domain_, devices->tl_name, nullptr, nullptr, &config),
          "interface settings");
  const std::unique_ptr<void, decltype(&uct_config_release)> owner(config, uct_config_release);
  require(uct_iface_open(domain_, worker, &parameters, config, &interface), "interface");
}

uct_ep_h UctSide::connect(const UctSide& peer, unsigned path) {
  uct_ep_params_t parameters{};
  parameters.field_mask =
      UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR;
  parameters.field_mask |= UCT_EP_PARAM_FIELD_PATH_INDEX;
  parameters.path_index = path;
  parameters.iface = interface;
  parameters.dev_addr = reinterpret_cast<const uct_device_addr_t*>(peer.device_address.data());
  parameters.iface_addr = reinterpret_cast<const uct_iface_addr_t*>(peer.address.data());
  uct_ep_h endpoint = nullptr;
  require(uct_ep_create(&parameters, &endpoint), "endpoint");
  return endpoints_.emplace_back(endpoint);
}

void UctSide::destroy(uct_ep_h endpoint) {
  endpoints_.remove(endpoint);
  uct_ep_destroy(endpoint);
}

UctSide::Registered UctSide::add(void* start, std::size_t length, unsigned rights) {
  uct_mem_h handle = nullptr;
  require(uct_md_mem_reg(domain_, start, length, rights, &handle), "registration");
  handles_.push_back(handle);
  return {{start, length, handle, 0, 1}, key_of(handle)};
}

// skua's keys hold no resources, so the bundle needs no release.
uct_rkey_t UctSide::key_of(uct_mem_h handle) {
  std::byte packed[256];
  uct_rkey_bundle_t bundle{};
  require(uct_md_mkey_pack(domain_, handle, packed), "packing a key");
  require(uct_rkey_unpack(component_, packed, &bundle), "unpacking a key");
  return bundle.rkey;
}

void UctSide::remove(uct_mem_h handle) {
  handles_.remove(handle);
  require(uct_md_mem_dereg(domain_, handle), "deregistration");
}

}  // namespace skua::test
