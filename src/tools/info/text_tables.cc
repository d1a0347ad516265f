#include "tools/info/text_tables.h"

#include <algorithm>

namespace skua::info {
namespace {

constexpr std::string_view kUnshareable = "memory-not-shareable";
constexpr std::string_view kAccessUnknown = "peer-access-unknown";

bool any_route(const Report& report, auto is_wanted) {
  return std::ranges::any_of(
      report.gpu_pairs, [&](const GpuPair& pair) { return std::ranges::any_of(pair.routes, is_wanted); });
}

bool any_has(const Report& report, std::string_view code) {
  return any_route(report, [&](const MemoryRoute& way) {
    return std::ranges::count(way.reasons, code, &md::Reason::code) != 0;
  });
}

std::vector<Row> intra_node_rows(const Report& report) {
  std::vector<Row> rows{
      {{any_has(report, kAccessUnknown) ? "GPU TO GPU, IF PEER ACCESS WORKS" : "GPU TO GPU, TWO PROCESSES"}}};
  for (const GpuPair& pair : report.gpu_pairs) {
    Row& row = rows.emplace_back(Row{{label_of(pair)}});
    for (const MemoryRoute& way : pair.routes) {
      const std::size_t column = std::ranges::find(rows[0], way.memory, &Cell::text) - rows[0].begin();
      if (column == rows[0].size()) rows[0].push_back({std::string(way.memory)});
      row.resize(std::max(row.size(), column + 1), {"-"});
      row[column] = {way.route_name() + std::string(way.confidence == Confidence::verified ? "*" : ""),
                     !way.route                   ? kRed
                     : way.route == Route::staged ? kYellow
                                                  : kGreen};
    }
  }
  for (Row& row : rows) row.resize(rows[0].size(), {"-"});
  return rows;
}

void fold_rows(std::vector<Row>& rows) {
  const auto like = [](const Row& one) {
    return [one](const Row& other) {
      return std::ranges::equal(std::span(one).subspan(1), std::span(other).subspan(1), {}, &Cell::text,
                                &Cell::text);
    };
  };
  const auto count = [&](const Row& row) { return std::ranges::count_if(rows, like(row)); };
  Row common = *std::ranges::max_element(rows, {}, count);
  if (count(common) < 2) return;
  std::erase_if(rows, like(common));
  common[0].text = rows.size() == 1 ? "every pair" : "every other pair";
  if (const std::size_t others = rows.size() - 1; others > kMostRows + 1) {
    rows.resize(kMostRows + 1);
    rows.push_back({{fmt::format("{} more (-v)", others - kMostRows)}});
  }
  rows.push_back(common);
}

}  // namespace

std::vector<Row> intra_node_table(const Report& report, bool verbose) {
  std::vector<Row> rows = intra_node_rows(report);
  if (!verbose) fold_rows(rows);
  return rows;
}

std::string intra_node_legend(const Report& report) {
  if (any_has(report, kAccessUnknown)) return "";
  const bool verified =
      any_route(report, [](const MemoryRoute& way) { return way.confidence == Confidence::verified; });
  return fmt::format(
      "{}{}", any_has(report, kUnshareable) ? "Memory that the driver does not share cannot take ipc. " : "",
      verified ? "* verified by moving bytes." : "Inferred; --probe verifies it.");
}

bool is_in_legend(const md::Reason& reason) {
  return reason.code == kUnshareable || reason.code == kAccessUnknown;
}

std::string label_of(const GpuPair& pair) {
  const std::string& first = pair.gpu.device.pci_address;
  const bool same = pair.gpu.index == pair.peer.index && first == pair.peer.device.pci_address;
  return fmt::format("{} with {}", first, same ? "itself" : pair.peer.device.pci_address);
}

}  // namespace skua::info
