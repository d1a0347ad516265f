#include <sys/ioctl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>

#include "config.h"
#include "tools/info/inquiry.h"
#include "tools/info/render.h"
#include "tools/info/snapshot.h"

namespace skua::info {
namespace {

constexpr int kUnmet = 1;
constexpr int kFailed = 2;

struct Options {
  bool verbose = false;
  bool json = false;
  bool probe = false;
  bool passive = false;
  std::string require;
  std::optional<std::string> root;
  std::optional<std::string> capture;
  std::optional<std::string> program;
  int timeout = 30;
};

void declare(CLI::App& app, Options& options) {
  app.set_version_flag("--version", PACKAGE_STRING);
  app.add_flag("-v,--verbose", options.verbose, "List every pair, and every source tried");
  app.add_flag("--json", options.json, "Print the report as JSON");
  auto* probe = app.add_flag("--probe", options.probe,
                             "Move bytes through each NIC and between GPUs, and compare them; time staging")
                    ->option_text(" ");
  app.add_flag("--passive", options.passive, "Allocate and register nothing on the GPUs")
      ->option_text(" ")
      ->excludes(probe);
  app.add_option("--require", options.require, "Exit with 1 unless each GPU has such a route")
      ->option_text("zero-copy")
      ->check(CLI::IsMember({"zero-copy"}));
  app.add_option("--capture", options.capture, "Save an anonymised snapshot in this new folder")
      ->type_name("DIR");
  app.add_option("--root", options.root, "Judge this snapshot, and not the host")
      ->option_text("DIR")
      ->excludes(probe);
  app.add_option("--for", options.program,
                 "Say instead which UCX this program or Python uses, and if skua fits")
      ->option_text("PROGRAM")
      ->excludes(probe, "--root", "--capture", "--require");
  app.add_option("--timeout", options.timeout, "Time limit for each step in a driver (default 30)")
      ->option_text("SECONDS")
      ->check(CLI::Range(1, 3600));
  app.footer("Exit status: 0 report made, 1 --require or --for not met, 2 no report. See skua_info(1).");
}

Result<Survey> take_survey(host::Root& root, const Options& options) {
  const auto manifest = root.is_live() ? std::optional<Manifest>() : open_snapshot(root);
  SKUA_TRY(manifest);
  Survey survey = survey_files(root, *manifest ? (*manifest)->settings : Settings::read());
  if (*manifest) survey.answers = (*manifest)->answers;
  const Depth depth = options.probe     ? Depth::transfer
                      : options.passive ? Depth::questions
                                        : Depth::registration;
  if (root.is_live()) inquire(survey, depth, std::chrono::seconds(options.timeout));
  survey.apply_trials();
  return survey;
}

Style style_for(int output, bool verbose) {
  Style style{verbose};
  if (isatty(output) == 0) return style;
  const auto setting = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string_view(value != nullptr ? value : "");
  };
  style.colour = setting("NO_COLOR").empty() && setting("TERM") != "dumb";
  if (winsize size{}; ioctl(output, TIOCGWINSZ, &size) == 0 && size.ws_col != 0) style.width = size.ws_col;
  return style;
}

Result<int> tell_ucx_of(const std::string& program, bool json) {
  if (programs::locate(program).empty() && programs::locate(program + "/bin/python").empty())
    return fail(UCS_ERR_NO_ELEM, "--for: '{}' is no program, library or Python environment", program);
  const auto found = programs::find_ucx({program});
  const std::string text = json ? render_json(found) : programs::describe(found);
  if (dprintf(STDOUT_FILENO, "%s", text.c_str()) < 0) return system_failure("writing the report", errno);
  return programs::all_fit(found) ? 0 : kUnmet;
}

Result<int> run(const Options& options) {
  if (options.program) return tell_ucx_of(*options.program, options.json);
  // UCX and the drivers log to standard output, which belongs to the report.
  const FileDescriptor output(dup(STDOUT_FILENO));
  dup2(STDERR_FILENO, STDOUT_FILENO);

  auto root = options.root ? host::Root::open(*options.root) : host::Root::live();
  SKUA_TRY(root);
  if (options.capture) SKUA_TRY(prepare_capture(*options.capture));
  const auto survey = take_survey(*root, options);
  SKUA_TRY(survey);
  const Report report = judge(*survey);
  const std::string text = options.json
                               ? render_json(*survey, report, options.verbose)
                               : render_text(*survey, report, style_for(output.get(), options.verbose));
  if (dprintf(output.get(), "%s", text.c_str()) < 0) return system_failure("writing the report", errno);

  if (options.capture) {
    SKUA_TRY(capture(*root, *survey, *options.capture));
    std::fprintf(stderr, "skua_info: saved a snapshot in %s\n", options.capture->c_str());
  }
  if (options.require.empty()) return 0;
  const auto shortfalls = zero_copy_shortfalls(*survey, report);
  for (const std::string& shortfall : shortfalls)
    std::fprintf(stderr, "skua_info: zero-copy is required: %s\n", shortfall.c_str());
  return shortfalls.empty() ? 0 : kUnmet;
}

}  // namespace
}  // namespace skua::info

int main(int argc, char** argv) {
  using namespace skua::info;
  CLI::App app("Says which route each GPU takes to each NIC and GPU, why, and how to get a better one.",
               "skua_info");
  Options options;
  declare(app, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kFailed;
  }
  const auto status = run(options);
  if (!status) std::fprintf(stderr, "skua_info: %s\n", status.error().message.c_str());
  return status ? *status : kFailed;
}
