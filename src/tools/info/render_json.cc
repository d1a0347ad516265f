#include <nlohmann/json.hpp>

#include "tools/info/render.h"

namespace skua::info {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kSchema = 1;

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json describe(const host::Fact& fact) {
  return {{"state", name_of(fact.state)}, {"source", or_null(fact.source)}};
}

Json describe(const std::vector<md::Reason>& reasons) {
  Json all = Json::array();
  for (const md::Reason& reason : reasons)
    all.push_back(
        {{"code", reason.code}, {"kind", name_of(reason.kind)}, {"text", reason.text}, {"fix", reason.fix}});
  return all;
}

Json describe(const Survey& survey, const GpuEntry& gpu) {
  const md::Pairing facts = survey.pairing(gpu, nullptr);
  const DriverAnswer* driver = survey.driver(gpu.vendor);
  Json staged = Json::array();
  for (const Trial* trial : survey.staging_trials(gpu)) {
    if (trial->gb_per_s > 0)
      staged.push_back({{"nic", or_null(trial->nic)}, {"bandwidth_gb_s", trial->gb_per_s}});
  }
  return {{"address", gpu.device.pci_address},
          {"vendor", gpu.vendor},
          {"name", or_null(gpu.device.name)},
          {"hidden", gpu.left_out == LeftOut::hidden},
          {"left_out", gpu.left_out ? Json(name_of(*gpu.left_out)) : Json()},
          {"driver", or_null(facts.gpu.place.driver)},
          {"driver_version", or_null(facts.stack.version)},
          {"driver_banner", or_null(facts.stack.banner)},
          {"runtime_version", driver != nullptr ? or_null(driver->version) : Json()},
          {"exports_dmabuf", or_null(gpu.device.exports_dmabuf)},
          {"supports_rdma", or_null(gpu.device.supports_rdma)},
          {"bar_bytes", or_null(facts.gpu.bar_bytes)},
          {"numa_node", or_null(facts.gpu.place.numa_node)},
          {"staged", staged}};
}

// Without the GID's address, so that a report can be passed on, and equals that of its snapshot.
Json describe(const Survey& survey, const NicPort& port) {
  const NicAnswer* answer = survey.nic_answer(port.nic.name);
  const auto& gid = port.port.gid;
  return {{"name", port.name},
          {"gid_index", gid ? Json(gid->index) : Json()},
          {"roce_v2", gid ? Json(gid->roce_v2) : Json()},
          {"state", or_null(port.port.state)},
          {"link_layer", or_null(port.port.link_layer)},
          {"rate", or_null(port.port.rate)},
          {"address", or_null(port.nic.place.address)},
          {"driver", or_null(port.nic.place.driver)},
          {"iommu", name_of(port.nic.place.iommu)},
          {"imports_dmabuf", answer != nullptr ? or_null(answer->imports_dmabuf) : Json()}};
}

Json describe(const Pair& pair) {
  return {{"gpu", pair.gpu.device.pci_address}, {"nic", pair.nic},
          {"route", pair.route_name()},         {"confidence", name_of(pair.confidence)},
          {"distance", name_of(pair.distance)}, {"reasons", describe(pair.reasons)}};
}

Json describe(const GpuPair& pair) {
  Json memory = Json::object();
  for (const MemoryRoute& way : pair.routes) {
    memory[std::string(way.memory)] = {{"route", way.route_name()},
                                       {"confidence", name_of(way.confidence)},
                                       {"reasons", describe(way.reasons)}};
  }
  return {{"gpu", pair.gpu.device.pci_address}, {"peer", pair.peer.device.pci_address}, {"memory", memory}};
}

Json describe(const std::optional<UcxAnswer>& ucx) {
  if (!ucx) return {};
  Json plugins = Json::object();
  for (const PluginAnswer& plugin : ucx->plugins) plugins["skua_" + plugin.name] = state_of(*ucx, plugin);
  return {{"version", or_null(ucx->version)}, {"tls", ucx->transports}, {"plugins", plugins}};
}

Json describe(const host::Limits& limits) {
  const bool unlimited = limits.memlock_bytes == host::Limits::kUnlimited;
  return {{"memlock_bytes", unlimited ? Json("unlimited") : or_null(limits.memlock_bytes)},
          {"seccomp", limits.seccomp}};
}

}  // namespace

std::string render_json(const Survey& survey, const Report& report, bool verbose) {
  Json all = {{"schema", kSchema},
              {"kernel",
               {{"release", or_null(survey.kernel.release)},
                {"p2pdma", describe(survey.kernel.p2pdma)},
                {"move_notify", describe(survey.kernel.move_notify)}}}};
  for (const host::GpuStack& stack : survey.machine.stacks)
    all["peer_memory"][stack.family] = describe(stack.peer_memory);
  for (const char* key : {"gpus", "nics", "pairs", "gpu_pairs"}) all[key] = Json::array();
  for (const GpuEntry& gpu : survey.all_gpus()) all["gpus"].push_back(describe(survey, gpu));
  for (const NicPort& port : survey.ports) all["nics"].push_back(describe(survey, port));
  for (const Pair& pair : report.pairs) all["pairs"].push_back(describe(pair));
  for (const GpuPair& pair : report.gpu_pairs) all["gpu_pairs"].push_back(describe(pair));
  all["problems"] = describe(report.problems);
  all["ucx"] = describe(survey.answers.ucx);
  all["limits"] = describe(survey.limits);
  all["denied_calls"] = survey.answers.denied_calls;
  all["skipped"] = Json::array();
  for (const host::Source& source : survey.sources) {
    if (source.outcome == host::Source::Outcome::skipped)
      all["skipped"].push_back({{"path", source.path}, {"why", source.why}});
    if (verbose) all["sources"].push_back({{"path", source.path}, {"outcome", name_of(source.outcome)}});
  }
  return all.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string render_json(const std::vector<programs::FoundUcx>& found) {
  Json all = {{"schema", kSchema}, {"ucx", Json::array()}};
  for (const programs::FoundUcx& ucx : found) {
    all["ucx"].push_back({{"user", ucx.user},
                          {"library", ucx.libucp},
                          {"version", or_null(ucx.version)},
                          {"fits", ucx.fits()}});
  }
  return all.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace skua::info
