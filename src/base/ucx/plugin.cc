#include "base/ucx/plugin.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "base/counters.h"
#include "base/log.h"
#include "base/ucx/boundary.h"
#include "base/ucx/version.h"

namespace skua::ucx {
namespace {

struct Component : abi::Component {
  const Plugin* plugin;
  abi::Transport transport;
};

const Plugin& plugin_of(abi::Component* component) { return *static_cast<Component*>(component)->plugin; }

// UCX frees these arrays.
template <class Resource, class Item, class Fill>
ucs_status_t hand_over(const std::vector<Item>& items, Resource** resources, unsigned* count, Fill fill) {
  auto* array = static_cast<Resource*>(std::calloc(items.size() + 1, sizeof(Resource)));
  if (array == nullptr) return UCS_ERR_NO_MEMORY;
  for (std::size_t i = 0; i < items.size(); ++i) fill(array[i], items[i]);
  *resources = array;
  *count = items.size();
  return UCS_OK;
}

ucs_status_t list_domains(abi::Component* component, uct_md_resource_desc_t** resources, unsigned* count) {
  return guarded([&] {
    return hand_over(plugin_of(component).domain_names(), resources, count,
                     [](uct_md_resource_desc_t& resource, const std::string& name) {
                       name.copy(resource.md_name, sizeof resource.md_name - 1);
                     });
  });
}

ucs_status_t list_devices(abi::Domain* domain, abi::DeviceResource** resources, unsigned* count) {
  return guarded([&] {
    return hand_over(static_cast<Domain*>(domain)->devices(), resources, count,
                     [](abi::DeviceResource& resource, const TransportDevice& device) {
                       device.name.copy(resource.name, sizeof resource.name - 1);
                       resource.type = device.type;
                       resource.sys_device = device.system_device;
                     });
  });
}

ucs_status_t open_domain(abi::Component* component, const char* name, const void* texts,
                         abi::Domain** opened) {
  return guarded([&] {
    const Settings settings = shared_settings().parse(texts);
    if (settings.stats) Counters::report_at_exit();
    const void* own_texts = static_cast<const char*>(texts) + shared_settings().texts_size();
    auto domain = plugin_of(component).open_domain(name, settings, own_texts);
    if (!domain) return log::report(domain.error(), log::Level::diag);
    (*domain)->component = component;
    *opened = domain->release();
    return UCS_OK;
  });
}

ucs_status_t open_interface(abi::Domain* domain, uct_worker_h worker, const uct_iface_params_t* parameters,
                            const void* settings, uct_iface_h* opened) {
  if ((parameters->open_mode & UCT_IFACE_OPEN_MODE_DEVICE) == 0) return UCS_ERR_UNSUPPORTED;
  return guarded([&] {
    auto interface = static_cast<Domain*>(domain)->open_interface({domain, worker, *parameters, settings});
    if (!interface) return log::report(interface.error());
    (*interface)->activate();
    *opened = interface->release();
    return UCS_OK;
  });
}

ucs_status_t unpack_key(abi::Component* component, const void* packed, const void* /*parameters*/,
                        uct_rkey_t* key, void** handle) {
  return guarded([&] {
    const Plugin& plugin = plugin_of(component);
    const Result<uct_rkey_t> unpacked = plugin.unpack_key != nullptr ? plugin.unpack_key(packed) : 0;
    if (!unpacked) return log::report(unpacked.error());
    *key = *unpacked;
    *handle = nullptr;
    return UCS_OK;
  });
}

ucs_status_t release_key(abi::Component* component, uct_rkey_t key, void* /*handle*/) {
  if (const auto release = plugin_of(component).release_key) release(key);
  return UCS_OK;
}

ucs_status_t compare_keys(abi::Component* component, uct_rkey_t left, uct_rkey_t right,
                          const void* /*parameters*/, int* order) {
  const auto compare = plugin_of(component).compare_keys;
  *order = compare != nullptr ? compare(left, right) : 0;
  return UCS_OK;
}

void register_component(const Plugin& plugin) {
  auto& component = *new Component{};  // UCX never unlinks it
  component.plugin = &plugin;

  std::snprintf(component.name, sizeof component.name, "%s", plugin.name);
  component.query_md_resources = list_domains;
  component.md_open = open_domain;
  component.cm_open = Unsupported();
  component.rkey_unpack = unpack_key;
  if (!runs_since(19)) {
    component.rkey_unpack_until18 = [](abi::Component* self, const void* packed, uct_rkey_t* key,
                                       void** handle) {
      return unpack_key(self, packed, nullptr, key, handle);
    };
  }
  component.rkey_ptr = Unsupported();
  component.rkey_release = release_key;
  component.rkey_compare = compare_keys;
  component.md_config = SettingFields::entry(plugin.name, {&shared_settings(), plugin.settings});
  component.cm_config = SettingFields::entry(plugin.name, {});
  component.md_vfs_init = [](abi::Domain*) {};
  ucs_list_head_init(&component.tl_list);

  abi::Transport& transport = component.transport;
  std::snprintf(transport.name, sizeof transport.name, "%s",
                plugin.transport != nullptr ? plugin.transport : plugin.name);
  transport.query_devices = list_devices;
  transport.iface_open = open_interface;
  transport.config = SettingFields::entry(plugin.name, {plugin.settings});

  uct_component_register(&component);
  // The domain's table is there for ucp_config_modify. `ucx_info -f` lists its rows elsewhere.
  ucs_list_del(&component.md_config.list);
  uct_tl_register(&component, &transport);
}

}  // namespace

ucs_status_t load(const Plugin& plugin) noexcept {
  return guarded([&] {
    if (!log::first_time(std::string("load ") + plugin.name)) return UCS_OK;
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    Settings::publish();
    if (plugin.prepare != nullptr) plugin.prepare();
    register_component(plugin);
    return UCS_OK;
  });
}

}  // namespace skua::ucx
