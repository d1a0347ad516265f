#include "tools/info/manifest.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <stdexcept>

#include "config.h"

namespace skua::info {
namespace {

using nlohmann::json;

constexpr int kDeepest = 16;
constexpr const char* kRoutes[] = {"dmabuf", "peermem", "staged", "host", "ipc", "relay"};
constexpr const char* kOutcomes[] = {"running",  "undecided", "refused",   "registered",
                                     "verified", "fault",     "left-vram", "died"};

std::span<const char* const> names_of(Route) { return kRoutes; }
std::span<const char* const> names_of(Trial::Outcome) { return kOutcomes; }

// Each struct's keys, once for both directions. Format 1 may gain keys, and never loses or changes one.
void fields(PluginAnswer& value, auto field) {
  field("name", value.name);
  field("path", value.path);
  field("error", value.error);
  field("on_ucx_path", value.on_ucx_path);
}

void fields(UcxAnswer& value, auto field) {
  field("version", value.version);
  field("version_error", value.version_error);
  field("tls", value.transports);
  field("net_devices", value.net_devices);
  field("shm_devices", value.shm_devices);
  field("acc_devices", value.acc_devices);
  field("modules", value.modules);
  field("plugins", value.plugins);
}

void fields(md::Device& value, auto field) {
  field("name", value.name);
  field("pci_address", value.pci_address);
  field("exports_dmabuf", value.exports_dmabuf);
  field("supports_rdma", value.supports_rdma);
  field("rdma_writes_need_flush", value.rdma_writes_need_flush);
  field("unified_memory", value.unified_memory);
}

void fields(PeerAccess& value, auto field) {
  field("device", value.device);
  field("peer", value.peer);
  field("error", value.error);
}

void fields(DriverAnswer& value, auto field) {
  field("vendor", value.vendor);
  field("version", value.version);
  field("error", value.error);
  field("devices", value.devices);
  field("peer_access", value.peer_access);
}

void fields(NicAnswer& value, auto field) {
  field("name", value.name);
  field("error", value.error);
  field("imports_dmabuf", value.imports_dmabuf);
}

void fields(VerbsAnswer& value, auto field) {
  field("error", value.error);
  field("nics", value.nics);
}

void fields(Trial& value, auto field) {
  field("vendor", value.vendor);
  field("device", value.device);
  field("nic", value.nic);
  field("route", value.route);
  field("outcome", value.outcome);
  field("detail", value.detail);
  field("errno", value.system_error);
  field("placement_checked", value.placement_checked);
  field("gb_per_s", value.gb_per_s);
}

void fields(IntraNodeTrial& value, auto field) {
  field("vendor", value.vendor);
  field("device", value.device);
  field("peer_vendor", value.peer_vendor);
  field("peer_device", value.peer_device);
  field("route", value.route);
  field("by_descriptor", value.by_descriptor);
  field("outcome", value.outcome);
  field("detail", value.detail);
}

void fields(Answers& value, auto field) {
  field("ucx", value.ucx);
  field("drivers", value.drivers);
  field("verbs", value.verbs);
  field("denied_calls", value.denied_calls);
  field("trials", value.trials);
  field("intra_node_trials", value.intra_node_trials);
  field("accidents", value.accidents);
}

void fields(Settings& value, auto field) {
  field("routes", value.routes);
  field("all_routes", value.routes);
  field("kernel_config", value.kernel_config);
  field("force_dmabuf", value.force_dmabuf);
  field("stage_bytes", value.stage_bytes);
}

void fields(Manifest& value, auto field) {
  field("settings", value.settings);
  field("answers", value.answers);
  field("skipped", value.skipped);
}

template <class T>
concept Record = requires(T value) {
  fields(value, [](const char*, auto&) {});
};
template <class T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;
template <class T>
concept List = std::is_same_v<T, std::vector<typename T::value_type>>;

template <class T>
json encode(T& value) {
  json encoded;
  if constexpr (Record<T>) {
    fields(value, [&](const char* key, auto& member) { encoded[key] = encode(member); });
  } else if constexpr (Optional<T>) {
    if (value) encoded = encode(*value);
  } else if constexpr (List<T>) {
    encoded = json::array();
    for (auto& item : value) encoded.push_back(encode(item));
  } else if constexpr (std::is_enum_v<T>) {
    encoded = names_of(value)[static_cast<std::size_t>(value)];
  } else {
    encoded = value;
  }
  return encoded;
}

template <class T>
void decode(const json& encoded, T& value) {
  if (encoded.is_null()) return;
  if constexpr (Record<T>) {
    const auto& members = encoded.get_ref<const json::object_t&>();
    fields(value, [&](const char* key, auto& member) {
      if (const auto found = members.find(key); found != members.end()) decode(found->second, member);
    });
  } else if constexpr (Optional<T>) {
    decode(encoded, value.emplace());
  } else if constexpr (List<T>) {
    value.clear();
    for (const json& item : encoded.get_ref<const json::array_t&>()) decode(item, value.emplace_back());
  } else if constexpr (std::is_enum_v<T>) {
    const auto names = names_of(value);
    const auto name = std::ranges::find(names, encoded.get<std::string>());
    if (name == names.end() || encoded == name_of(Route::host))
      throw std::invalid_argument("unknown value " + encoded.dump());
    value = static_cast<T>(name - names.begin());
  } else {
    encoded.get_to(value);
  }
}

}  // namespace

std::string to_text(const Manifest& manifest) {
  Manifest copy = manifest;
  json encoded = encode(copy);
  // Readers that know no intra-node route refuse one there.
  std::erase_if(copy.settings.routes, is_intra_node);
  encoded["settings"]["routes"] = encode(copy.settings.routes);
  encoded["format"] = Manifest::kFormat;
  encoded["skua"] = PACKAGE_VERSION;
  return encoded.dump(1, ' ', false, json::error_handler_t::replace) + "\n";
}

Result<Manifest> parse_manifest(std::string_view text) {
  try {
    const json encoded = json::parse(text, [](int depth, json::parse_event_t, json&) {
      if (depth > kDeepest) throw std::invalid_argument("nested too deeply");
      return true;
    });
    const auto format = encoded.at("format").get<std::int64_t>();
    if (format != Manifest::kFormat) {
      return fail(UCS_ERR_UNSUPPORTED, "it has format {}, and this skua_info reads format {}", format,
                  Manifest::kFormat);
    }
    Manifest manifest;
    decode(encoded, manifest);
    // Its writer knew no intra-node route, and this was the default.
    if (!encoded.contains("/settings/all_routes"_json_pointer) &&
        manifest.settings.routes == std::vector{Route::dmabuf, Route::peermem, Route::staged})
      manifest.settings.routes = Settings().routes;
    return manifest;
  } catch (const std::exception& error) {
    return fail(UCS_ERR_INVALID_PARAM, "damaged: {:.200}", error.what());
  }
}

}  // namespace skua::info
