#pragma once

#include <ucs/config/parser.h>

#include <algorithm>
#include <cstddef>
#include <span>
#include <string_view>

namespace skua::wire {

// UCP's own settings, as the environment and the configuration files give them.
class UcpSettings {
 public:
  UcpSettings() {
    ucs_config_global_list_entry_t entry{};
    entry.name = "skua";
    entry.table = table();
    entry.size = sizeof values_;
    valid_ = ucs_config_parser_fill_opts(&values_, &entry, UCS_DEFAULT_ENV_PREFIX, 0) == UCS_OK;
  }
  UcpSettings(const UcpSettings&) = delete;
  UcpSettings& operator=(const UcpSettings&) = delete;
  ~UcpSettings() {
    if (valid_) ucs_config_parser_release_opts(&values_, table());
  }

  bool weighs_protocols() const { return valid_ && values_.protocols != 0; }

  // Whether a flush of a worker flushes each of its endpoints.
  bool flushes_endpoints() const { return !valid_ || values_.flushes_endpoints != 0; }

  // Of a transport that no alias stands for.
  bool enables(std::string_view transport) const {
    return values_.transports.mode == UCS_CONFIG_ALLOW_LIST_ALLOW
               ? lists(UCS_CONFIG_ALLOW_LIST_ALLOW, transport)
               : !lists(UCS_CONFIG_ALLOW_LIST_NEGATE, transport);
  }

  bool lists(ucs_config_allow_list_mode_t mode, std::string_view transport) const {
    if (!valid_ || values_.transports.mode != mode) return false;
    const std::span names(values_.transports.array.names, values_.transports.array.count);
    return std::ranges::any_of(names,
                               [&](const char* name) { return transport == name + int{*name == '\\'}; });
  }

 private:
  struct Values {
    ucs_config_allow_list_t transports;
    int protocols;
    int flushes_endpoints;
  };

  static ucs_config_field_t* table() {
    static ucs_config_field_t fields[] = {
        {"TLS", "all", "", offsetof(Values, transports), UCS_CONFIG_TYPE_ALLOW_LIST},
        {"PROTO_ENABLE", "y", "", offsetof(Values, protocols), UCS_CONFIG_TYPE_BOOL},
        {"FLUSH_WORKER_EPS", "y", "", offsetof(Values, flushes_endpoints), UCS_CONFIG_TYPE_BOOL},
        {}};
    return fields;
  }

  Values values_{};
  bool valid_ = false;
};

}  // namespace skua::wire
