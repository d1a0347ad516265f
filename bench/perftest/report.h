#pragma once

#include <cstdio>
#include <string>

#include "perftest/options.h"

namespace skua::perftest {

// "tag_bw, 64 KiB"
std::string describe(const Case& setup);

// Results go to `output`, as a table or as JSON lines. Progress goes to standard error.
class Report {
 public:
  Report(const Options& options, std::FILE* output) : options_(options), output_(output) {}

  void progress(const Case& setup, std::uint64_t done, std::uint64_t iterations, double seconds);
  void add(const Case& setup, const Outcome& outcome);

 private:
  void print_heading();

  const Options& options_;
  std::FILE* output_;
  bool heading_printed_ = false;
  bool progress_on_screen_ = false;
  double last_logged_ = 0;
};

}  // namespace skua::perftest
