#pragma once

#include <string>

#include "tools/info/report.h"
#include "tools/programs/find_ucx.h"

namespace skua::info {

struct Style {
  bool verbose = false;
  bool colour = false;
  std::size_t width = 100;
};

std::string render_text(const Survey& survey, const Report& report, const Style& style);
std::string render_json(const Survey& survey, const Report& report, bool verbose);
std::string render_json(const std::vector<programs::FoundUcx>& found);

}  // namespace skua::info
