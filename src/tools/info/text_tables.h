#pragma once

#include <string>
#include <vector>

#include "tools/info/report.h"

// The tables of the text report.
namespace skua::info {

inline constexpr std::size_t kMostRows = 8;  // beyond this, a list is folded unless -v is given
inline constexpr const char* kGreen = "32";
inline constexpr const char* kYellow = "33";
inline constexpr const char* kRed = "31";
inline constexpr const char* kBold = "1";

struct Cell {
  std::string text;
  const char* colour = nullptr;
};
using Row = std::vector<Cell>;

// A heading, and a row for each pair of GPUs. Unless `verbose`, the most common row stands once.
std::vector<Row> intra_node_table(const Report& report, bool verbose);
std::string intra_node_legend(const Report& report);

// Whether the heading or the legend tells of a reason, which is no problem of the host.
bool is_in_legend(const md::Reason& reason);

std::string label_of(const GpuPair& pair);

}  // namespace skua::info
