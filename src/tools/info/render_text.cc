#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "config.h"
#include "tools/info/render.h"
#include "tools/info/text_tables.h"

namespace skua::info {
namespace {

using md::Reason;

const char* answer(std::optional<bool> value) { return !value ? "unknown" : *value ? "yes" : "no"; }

const char* colour_of(const Pair& pair) { return pair.zero_copy() ? kGreen : pair.route ? kYellow : kRed; }

std::string text_of(const host::Fact& fact) {
  return fact.source.empty() ? name_of(fact.state) : fmt::format("{} ({})", name_of(fact.state), fact.source);
}

std::string joined(std::vector<std::string> parts) {
  std::erase(parts, "");
  return fmt::format("{}", fmt::join(parts, ", "));
}

// One problem, and the pairs that have it.
struct Finding {
  Reason reason;
  std::vector<const Pair*> pairs{};
  bool varies = false;  // other pairs have it with other evidence
  std::vector<const GpuPair*> gpu_pairs{};
};

void gather_intra_node(const Report& report, bool verbose, std::vector<Finding>& findings) {
  for (const GpuPair& pair : report.gpu_pairs) {
    for (const MemoryRoute& way : pair.routes) {
      for (const Reason& reason : way.reasons) {
        if (is_in_legend(reason)) continue;
        auto same = std::ranges::find_if(findings, [&](const Finding& finding) {
          // The driver's words name the pair.
          const bool alike =
              !verbose && finding.reason.code == reason.code && reason.code == "no-peer-access";
          return !finding.gpu_pairs.empty() && (finding.reason == reason || alike);
        });
        if (same == findings.end()) same = findings.insert(findings.end(), {reason});
        if (std::ranges::count(same->gpu_pairs, &pair) == 0) same->gpu_pairs.push_back(&pair);
      }
    }
  }
}

std::vector<Finding> gather(const Report& report, bool verbose) {
  std::vector<Finding> findings;
  findings.reserve(report.problems.size());
  for (const Reason& problem : report.problems) findings.push_back({problem});
  for (const Pair& pair : report.pairs) {
    for (const Reason& reason : pair.reasons) {
      auto same = std::ranges::find_if(findings, [&](const Finding& finding) {
        const bool alike = finding.reason.code == reason.code && finding.reason.kind == reason.kind &&
                           !finding.pairs.empty() && finding.pairs[0]->gpu.vendor == pair.gpu.vendor;
        return finding.reason == reason || (alike && !verbose && report.pairs.size() > kMostRows);
      });
      if (same == findings.end()) same = findings.insert(findings.end(), {reason});
      if (std::ranges::count(same->pairs, &pair) == 0) same->pairs.push_back(&pair);
      same->varies = same->varies || same->reason != reason;
    }
  }
  gather_intra_node(report, verbose, findings);
  std::ranges::stable_sort(findings, {}, [](const Finding& finding) { return finding.reason.kind; });
  return findings;
}

class Page {
 public:
  Page(const Survey& survey, const Report& report, const Style& style)
      : survey_(survey), report_(report), style_(style) {}

  std::string render() {
    add_host();
    add_gpus();
    add_nics();
    add_staging();
    add_summary();
    if (report_.pairs.size() > kMostRows && !style_.verbose) {
      add_matrix();
    } else if (!report_.pairs.empty()) {
      add_pairs();
    }
    if (!report_.gpu_pairs.empty()) {
      table(intra_node_table(report_, style_.verbose));
      if (const std::string legend = intra_node_legend(report_); !legend.empty()) line(legend);
    }
    add_findings();
    add_sources();
    return text_;
  }

 private:
  // Snapshots come from strangers, and must not steer the terminal.
  void put(std::string text, const char* colour = nullptr) {
    std::ranges::replace_if(
        text, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
    text_ += style_.colour && colour != nullptr ? fmt::format("\033[{}m{}\033[0m", colour, text) : text;
  }

  void line(std::string text = "") {
    put(std::move(text));
    text_ += '\n';
  }

  // `label`, then `text` wrapped beside it.
  void paragraph(const std::string& label, std::string_view text, const char* colour = kBold) {
    put(label, colour);
    const std::size_t room = std::max<std::size_t>(style_.width, label.size() + 30) - label.size();
    for (std::size_t end = 0;
         text.size() > room && (end = text.rfind(' ', room)) != std::string_view::npos;) {
      line(std::string(text.substr(0, end)));
      put(std::string(label.size(), ' '));
      text.remove_prefix(end + 1);
    }
    line(std::string(text));
  }

  void table(const std::vector<Row>& rows) {
    std::vector<std::size_t> widths(rows[0].size());
    for (const Row& row : rows) {
      for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].text.size());
    }
    line();
    for (const Row& row : rows) {
      for (std::size_t i = 0; i < row.size(); ++i) {
        put(row[i].text, &row == rows.data() ? kBold : row[i].colour);
        if (i + 1 < row.size()) put(std::string(widths[i] - row[i].text.size() + 2, ' '));
      }
      line();
    }
  }

  // Devices that are described alike share a paragraph.
  void add_devices(const char* label, const std::vector<std::pair<std::string, std::string>>& devices) {
    std::vector<std::pair<std::vector<std::string>, std::string>> groups;
    for (const auto& [name, description] : devices) {
      auto group = std::ranges::find(groups, description, [](const auto& entry) { return entry.second; });
      if (group == groups.end()) group = groups.insert(groups.end(), {{}, description});
      group->first.push_back(name);
    }
    for (const auto& [names, description] : groups)
      paragraph(label, fmt::format("{}: {}", fmt::join(names, " "), description));
  }

  void add_host() {
    std::string skua = PACKAGE_VERSION;
    if (const auto& ucx = survey_.answers.ucx) {
      std::vector<std::string> plugins;
      for (const PluginAnswer& plugin : ucx->plugins) {
        const std::string_view state = state_of(*ucx, plugin);
        plugins.push_back("skua_" + plugin.name + (state == "loaded" ? "" : fmt::format(" ({})", state)));
      }
      skua += fmt::format(" on UCX {}: {}", ucx->version.empty() ? "unknown" : ucx->version, joined(plugins));
    }
    paragraph("skua    ", skua);
    const host::Kernel& kernel = survey_.kernel;
    const bool one_source = kernel.p2pdma.source == kernel.move_notify.source;
    paragraph("Kernel  ", fmt::format("{}: p2pdma {}, move_notify {}",
                                      kernel.release.empty() ? "unknown" : kernel.release,
                                      one_source ? name_of(kernel.p2pdma.state) : text_of(kernel.p2pdma),
                                      text_of(kernel.move_notify)));
    if (const auto memlock = survey_.limits.memlock_bytes; memlock && style_.verbose) {
      paragraph("Limits  ",
                joined({"memlock " + (memlock == host::Limits::kUnlimited ? "unlimited"
                                                                          : host::format_bytes(*memlock)),
                        survey_.limits.may_exceed_memlock ? "CAP_IPC_LOCK" : "",
                        survey_.limits.seccomp ? "seccomp filter" : ""}));
    }
  }

  void add_gpus() {
    const auto gpus = survey_.gpus();
    for (const host::GpuStack& stack : survey_.machine.stacks) {
      std::vector<std::pair<std::string, std::string>> devices;
      for (const GpuEntry& gpu : gpus) {
        if (gpu.vendor != stack.family) continue;
        const auto bar = survey_.pairing(gpu, nullptr).gpu.bar_bytes;
        devices.emplace_back(
            gpu.device.pci_address,
            joined({gpu.device.name, fmt::format("dma-buf export {}", answer(gpu.device.exports_dmabuf)),
                    gpu.device.supports_rdma ? fmt::format("RDMA {}", answer(gpu.device.supports_rdma)) : "",
                    bar ? "BAR " + host::format_bytes(*bar) : ""}));
      }
      if (devices.empty()) continue;
      const DriverAnswer* driver = survey_.driver(stack.family);
      const md::RouteRules& rules = md::rules_of(stack.family);
      paragraph(fmt::format("{:8}", rules.maker),
                joined({rules.describe_driver(stack),
                        driver != nullptr && !driver->version.empty() ? "runtime " + driver->version : "",
                        "peer memory " + text_of(stack.peer_memory)}));
      add_devices("GPU     ", devices);
    }
  }

  void add_nics() {
    std::vector<std::pair<std::string, std::string>> devices;
    for (const auto& [name, nic, port] : survey_.ports) {
      const NicAnswer* verbs = survey_.nic_answer(nic.name);
      std::string gid = port.gid
                            ? fmt::format("GID {}{}", port.gid->index, port.gid->roce_v2 ? " (RoCE v2)" : "")
                        : port.has_gid == host::State::no ? "no GID"
                                                          : "GID unknown";
      if (port.gid && style_.verbose) gid += " " + host::to_string(port.gid->address);
      const bool iommu = nic.place.iommu != host::Iommu::unknown;
      devices.emplace_back(
          name, joined({port.state, port.link_layer, port.rate.substr(0, port.rate.find(" (")), gid,
                        fmt::format("dma-buf import {}",
                                    answer(verbs != nullptr ? verbs->imports_dmabuf : std::nullopt)),
                        iommu ? fmt::format("IOMMU {}", name_of(nic.place.iommu)) : ""}));
    }
    add_devices("NIC     ", devices);
  }

  void add_staging() {
    std::vector<std::string> staged;
    for (const GpuEntry& gpu : survey_.gpus()) {
      for (const Trial* trial : survey_.staging_trials(gpu)) {
        if (trial->gb_per_s <= 0) continue;
        staged.push_back(fmt::format("{:.3g} GB/s ({} over {})", trial->gb_per_s, gpu.device.pci_address,
                                     trial->nic.empty() ? "skua_shm" : trial->nic));
        if (!style_.verbose) break;
      }
    }
    if (!staged.empty()) paragraph("Staged  ", joined(staged));
  }

  void add_summary() {
    std::size_t gpus = 0;
    std::size_t served = 0;
    std::size_t verified = 0;
    for (const GpuEntry& gpu : survey_.gpus()) {
      const auto confidence = zero_copy_confidence(report_, gpu);
      ++gpus;
      served += confidence ? 1 : 0;
      verified += confidence == Confidence::verified ? 1 : 0;
    }
    std::string text = served == 0 ? "GPUDirect RDMA is off" : "GPUDirect RDMA is available";
    if (served != 0 && gpus > 1) text += fmt::format(" on {} of {} GPUs", served, gpus);
    if (served != 0) text += verified == served ? ", verified" : "; skua_info --probe verifies it";
    line();
    paragraph("Result  ", text, served == 0 ? kRed : served == gpus ? kGreen : kYellow);
  }

  void add_pairs() {
    std::vector<Row> rows{{{"GPU"}, {"NIC"}, {"ROUTE"}, {"CONFIDENCE"}, {"PCIE DISTANCE"}}};
    for (const Pair& pair : report_.pairs) {
      rows.push_back({{pair.gpu.device.pci_address},
                      {pair.nic},
                      {pair.route_name(), colour_of(pair)},
                      {name_of(pair.confidence)},
                      {name_of(pair.distance)}});
    }
    table(rows);
  }

  void add_matrix() {
    constexpr const char* distances[] = {"PIX", "PXB", "PHB", "NODE", "SYS", "?"};
    constexpr std::size_t kColumns = 8;
    const std::size_t nics = survey_.ports.size();
    for (std::size_t first = 0; first < nics; first += kColumns) {
      std::vector<Row> rows{{{"GPU"}}};
      for (std::size_t i = 0; i < report_.pairs.size(); ++i) {
        const Pair& pair = report_.pairs[i];
        if (i % nics == 0) rows.push_back({{pair.gpu.device.pci_address}});
        if (i % nics < first || i % nics >= first + kColumns) continue;
        if (i < nics) rows[0].push_back({pair.nic});
        rows.back().push_back(
            {fmt::format("{:c}{} {}", std::toupper(*pair.route_name()), *name_of(pair.confidence),
                         distances[static_cast<int>(pair.distance)]),
             colour_of(pair)});
      }
      table(rows);
    }
    line("Route: D dmabuf, P peermem, S staged, N none. Confidence: i inferred, r registered, v verified.");
    line("Distance: PIX one switch, PXB switches, PHB host bridge, NODE NUMA node, SYS across NUMA nodes.");
  }

  std::string folded(std::vector<std::string> names) const {
    constexpr std::size_t kShown = 2;
    if (const std::size_t count = names.size(); count > kShown + 1 && !style_.verbose) {
      names.resize(kShown);
      names.push_back(fmt::format("{} more (-v)", count - kShown));
    }
    return joined(std::move(names));
  }

  std::string intra_node_scope_of(const Finding& finding) const {
    if (finding.gpu_pairs.size() == report_.gpu_pairs.size() || finding.reason.kind == Reason::Kind::unknown)
      return "";
    std::vector<std::string> names(finding.gpu_pairs.size());
    std::ranges::transform(finding.gpu_pairs, names.begin(),
                           [](const GpuPair* pair) { return label_of(*pair); });
    return "; for " + folded(names);
  }

  // Whom a finding concerns, in the fewest words.
  std::string scope_of(const Finding& finding) const {
    if (!finding.gpu_pairs.empty()) return intra_node_scope_of(finding);
    std::set<std::string> gpus;
    std::set<std::string> nics;
    std::vector<std::string> pairs;
    for (const Pair* pair : finding.pairs) {
      gpus.insert(pair->gpu.device.pci_address);
      nics.insert(pair->nic);
      pairs.push_back(pair->gpu.device.pci_address + " with " + pair->nic);
    }
    if (pairs.empty()) return "";
    if (finding.varies || pairs.size() != gpus.size() * nics.size()) return "; for " + folded(pairs);

    const bool every_gpu = gpus.size() * survey_.ports.size() == report_.pairs.size();
    const bool every_nic = std::ranges::all_of(survey_.ports, [&](const NicPort& port) {
      return nics.contains(port.name) || judge_port(survey_, port);
    });
    const bool nic_named = nics.size() == 1 && finding.reason.text.find(*nics.begin()) != std::string::npos;
    std::string scope = every_gpu ? "" : "; for " + folded({gpus.begin(), gpus.end()});
    if (!every_nic && !nic_named)
      scope += (every_gpu ? "; for " : " with ") + folded({nics.begin(), nics.end()});
    return scope;
  }

  // Each step or alternative has a line of its own, unwrapped, to be pasted.
  void add_fix(std::string_view fix) {
    for (const char* label = "fix:"; !fix.empty(); label = "") {
      const std::string_view step = fix.substr(0, fix.find("; "));
      line(fmt::format("{:>13} {}", label, step));
      fix.remove_prefix(std::min(step.size() + 2, fix.size()));
    }
  }

  void add_findings() {
    constexpr std::pair<const char*, const char*> labels[] = {
        {"cannot   ", kRed}, {"chosen   ", kYellow}, {"warning  ", kYellow}, {"unknown  ", kBold}};
    const auto findings = gather(report_, style_.verbose);
    line();
    if (findings.empty()) line("No problems found.");
    for (const Finding& finding : findings) {
      const auto [label, colour] = labels[static_cast<int>(finding.reason.kind)];
      paragraph(label, fmt::format("[{}] {}{}", finding.reason.code, finding.reason.text, scope_of(finding)),
                colour);
      add_fix(finding.reason.fix);
    }
  }

  void add_sources() {
    std::size_t skipped = 0;
    for (const host::Source& source : survey_.sources) {
      if (source.outcome != host::Source::Outcome::skipped) continue;
      if (++skipped <= kMostRows || style_.verbose) paragraph("skipped  ", source.path + ": " + source.why);
    }
    if (skipped > kMostRows && !style_.verbose)
      paragraph("skipped  ", fmt::format("{} more (-v)", skipped - kMostRows));
    if (!style_.verbose) return;
    line();
    line("Sources, in the order tried:");
    for (const host::Source& source : survey_.sources)
      line(fmt::format("  {:8}{}", name_of(source.outcome), source.path));
    if (!survey_.answers.ucx) return;
    for (const PluginAnswer& plugin : survey_.answers.ucx->plugins) {
      if (!plugin.path.empty())
        line(fmt::format("  {:8}{}", state_of(*survey_.answers.ucx, plugin), plugin.path));
    }
    for (const DriverAnswer& driver : survey_.answers.drivers)
      line(fmt::format("  asked   the {} driver: {}{}", driver.vendor, driver.version, driver.error));
  }

  const Survey& survey_;
  const Report& report_;
  const Style& style_;
  std::string text_;
};

}  // namespace

std::string render_text(const Survey& survey, const Report& report, const Style& style) {
  return Page(survey, report, style).render();
}

}  // namespace skua::info
