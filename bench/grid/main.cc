// The ranks of bench/compare's grid that need no MPI.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>

#include "grid/work.h"

namespace {

int time_start_up() {
  try {
    const auto start = std::chrono::steady_clock::now();
    const auto work = skua::bench::start_kv();
    const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
    std::printf("start-up %g\n", took.count());
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "skua_grid: %s\n", error.what());
    return 1;
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view role = argc > 1 ? argv[1] : "";
  if (argc == 2 && role == "start-up") return time_start_up();
  if (argc == 6 && (role == "kv" || role == "limit")) {
    return skua::bench::serve({argv[2], argv[3], std::atoi(argv[4]), std::atoi(argv[5])},
                              role == "kv" ? skua::bench::start_kv : skua::bench::start_limit);
  }
  std::fputs("usage: skua_grid start-up | kv|limit FOLDER GPU RANK RANKS    (bench/compare starts it)\n",
             stderr);
  return 2;
}
