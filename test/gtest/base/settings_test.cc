#include <ucp/api/ucp.h>

#include "base/ucx/plugin.h"
#include "gtest/support/log_capture.h"
#include "gtest/tl/wire/bed.h"

namespace skua::test {
namespace {

struct Own {
  unsigned depth;
  std::size_t key;
  double timeout;
  ucs_on_off_auto_value_t order;
};

const SettingTable<Own>& own_settings() {
  static const auto& table =
      *new SettingTable<Own>{{"T_DEPTH", "4", &Own::depth, syntax::number(1, 128), ""},
                             {"T_KEY", "auto", &Own::key, syntax::or_auto(syntax::hex(0xffff), 1), ""},
                             {"T_TIMEOUT", "8s", &Own::timeout, syntax::seconds(0.1, 3600), ""},
                             {"T_ORDER", "auto", &Own::order, syntax::on_off_auto(), ""}};
  return table;
}

std::string describe(const Settings& shared, const Own& own) {
  std::string routes;
  for (const Route route : shared.routes) routes += name_of(route) + std::string(" ");
  return fmt::format("{}| {} {} {} | {} {} {} {} | [{}] [{}] | {} {} {} {}", routes, shared.stage_bytes,
                     shared.relay_bytes, shared.ipc_mappings, shared.force_dmabuf, shared.responder_thread,
                     shared.copy_kernel, shared.stats, shared.kernel_config, shared.shm_dir, own.depth,
                     own.key, own.timeout, int{own.order});
}

std::string with(const char* name, const char* value) {
  const std::string variable = fmt::format("UCX_SKUA_{}", name);
  const ScopedEnvironment setting(variable.c_str(), value);
  return describe(Settings::read(), own_settings().read());
}

const std::string kDefaults = describe({}, {4, 1, 8, UCS_CONFIG_AUTO});

TEST(Settings, ABadValueIsLoggedOnceAndTakesItsDefault) {
  const char* const cases[][3] = {{"ROUTES", "dma-buf,staged", "ipc, relay, dmabuf, peermem, staged"},
                                  {"ROUTES", "host", "ipc, relay"},
                                  {"ROUTES", ",", "ipc, relay"},
                                  {"STATS", "true", "y or n"},
                                  {"COPY_KERNEL", "2", "y or n"},
                                  {"STAGE_BYTES", "4G", "64K to 2G"},
                                  {"STAGE_BYTES", "1.5G", "64K to 2G"},
                                  {"STAGE_BYTES", "-1", "64K to 2G"},
                                  {"STAGE_BYTES", "inf", "64K to 2G"},
                                  {"STAGE_BYTES", "17179869185G", "64K to 2G"},
                                  {"RELAY_BYTES", "64", "1M to 2G"},
                                  {"IPC_MAPPINGS", "16k", "1 to 1000000"},
                                  {"SHM_DIR", "~/skua", "absolute"},
                                  {"T_DEPTH", "4294967297", "1 to 128"},
                                  {"T_KEY", "7fff", "auto, or 0x0 to 0xffff"},
                                  {"T_TIMEOUT", "nan", "0.1s to 3600s"},
                                  {"T_TIMEOUT", "5min", "0.1s to 3600s"},
                                  {"T_ORDER", "relaxed", "on, off or auto"}};
  const LogCapture log;
  for (const auto& [name, value, accepted] : cases) {
    EXPECT_EQ(with(name, value), kDefaults) << name;
    EXPECT_EQ(with(name, value), kDefaults) << name;
    EXPECT_EQ(LogCapture::claim(accepted), 1) << name << '=' << value;
  }
}

TEST(Settings, ValuesAsUsersTypeThemEqualCleanOnes) {
  const char* const cases[][3] = {{"ROUTES", "ipc,staged", " \"IPC, Staged,\"\r"},
                                  {"STATS", "y", "ON "},
                                  {"RESPONDER_THREAD", "n", "'No'"},
                                  {"STAGE_BYTES", "1048576", "1 mb"},
                                  {"SHM_DIR", "/run/my pods", "\"/run/my pods\""},
                                  {"T_KEY", "0x7fff", "0X7FFF"},
                                  {"T_TIMEOUT", "60", "1M"},
                                  {"T_ORDER", "off", "OFF"}};
  const LogCapture log;
  for (const auto& [name, clean, typed] : cases) {
    EXPECT_NE(with(name, clean), kDefaults) << name;
    EXPECT_EQ(with(name, typed), with(name, clean)) << name;
    EXPECT_EQ(with(name, ""), kDefaults) << name;
  }
}

TEST(Settings, ThoseOfUcpConfigModifyReachTheDomain) {
  static std::string seen;
  static const ucx::Plugin plugin{
      .name = "skua_t",
      .domain_names = [] { return std::vector<std::string>{"skua_t"}; },
      .open_domain = [](const std::string&, const Settings& shared,
                        const void* texts) -> Result<std::unique_ptr<ucx::Domain>> {
        seen = describe(shared, own_settings().parse(texts));
        return fail(UCS_ERR_NO_DEVICE, "it only reads its settings");
      },
      .settings = &own_settings()};
  require(ucx::load(plugin), "load");

  const LogCapture log;
  const ScopedEnvironment outranked("UCX_SKUA_ROUTES", "relay");
  ucp_config_t* config = nullptr;
  require(ucp_config_read(nullptr, nullptr, &config), "ucp_config_read");
  for (const auto& [name, value] : {std::pair{"TLS", "self"},
                                    {"SKUA_ROUTES", "staged"},
                                    {"SKUA_STAGE_BYTES", "8G"},
                                    {"SKUA_T_DEPTH", "9"}}) {
    require(ucp_config_modify(config, name, value), name);
  }
  ucp_params_t parameters{};
  parameters.field_mask = UCP_PARAM_FIELD_FEATURES;
  parameters.features = UCP_FEATURE_TAG;
  ucp_context_h context = nullptr;
  require(ucp_init(&parameters, config, &context), "ucp_init");
  ucp_cleanup(context);
  ucp_config_release(config);

  Settings expected;
  expected.routes = {Route::staged};
  EXPECT_EQ(seen, describe(expected, {9, 1, 8, UCS_CONFIG_AUTO}));
  EXPECT_EQ(LogCapture::claim("UCX_SKUA_STAGE_BYTES=8G is not valid"), 1);
}

}  // namespace
}  // namespace skua::test
