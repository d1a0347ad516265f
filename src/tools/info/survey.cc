#include "tools/info/survey.h"

#include <algorithm>

namespace skua::info {
namespace {

template <class Item, class Key>
const Item* find_by(const std::vector<Item>& items, Key Item::*key, const Key& wanted) {
  const auto found = std::ranges::find(items, wanted, key);
  return found == items.end() ? nullptr : &*found;
}

bool has_other_driver(const host::GpuStack& stack, const host::Gpu& gpu) {
  const std::string wanted = md::rules_of(stack.family).family.module;
  if (!gpu.place.driver.empty()) return gpu.place.driver != wanted;
  // No driver at all, unless the files just do not show any.
  return std::ranges::any_of(stack.gpus,
                             [&](const host::Gpu& other) { return other.place.driver == wanted; });
}

// For a GPU that no runtime lists.
std::optional<LeftOut> judge_unlisted(const Survey& survey, const host::GpuStack& stack,
                                      const host::Gpu& gpu) {
  const bool any_listed = std::ranges::any_of(
      survey.answers.drivers, [](const DriverAnswer& driver) { return !driver.devices.empty(); });
  const bool any_bound = std::ranges::any_of(survey.machine.stacks, [](const host::GpuStack& each) {
    return std::ranges::any_of(each.gpus,
                               [&](const host::Gpu& other) { return !has_other_driver(each, other); });
  });
  if (has_other_driver(stack, gpu) && (any_listed || any_bound)) return LeftOut::other_driver;
  const DriverAnswer* driver = survey.driver(stack.family);
  if (driver != nullptr && !driver->devices.empty()) return LeftOut::hidden;
  return any_listed && gpu.is_display_adapter ? std::optional(LeftOut::display) : std::nullopt;
}

}  // namespace

const char* name_of(LeftOut why) {
  constexpr const char* names[] = {"hidden", "other-driver", "display"};
  return names[static_cast<int>(why)];
}

void Survey::apply_trials() {
  for (const Trial& trial : answers.trials) {
    if (trial.outcome != Trial::Outcome::registered && trial.outcome != Trial::Outcome::verified) continue;
    for (host::GpuStack& stack : machine.stacks) {
      host::Fact& fact = stack.peer_memory;
      if (trial.route == Route::peermem && stack.family == trial.vendor && fact.state != host::State::yes)
        fact = {host::State::yes, "a trial"};
    }
    if (trial.route != Route::dmabuf) continue;
    for (DriverAnswer& driver : answers.drivers) {
      if (driver.vendor == trial.vendor && static_cast<std::size_t>(trial.device) < driver.devices.size())
        driver.devices[trial.device].exports_dmabuf = true;
    }
    for (NicAnswer& nic : answers.verbs ? std::span(answers.verbs->nics) : std::span<NicAnswer>()) {
      if (trial.nic.starts_with(nic.name + ":")) nic.imports_dmabuf = true;
    }
  }
}

std::vector<GpuEntry> Survey::gpus() const {
  std::vector<GpuEntry> used = all_gpus();
  std::erase_if(used, [](const GpuEntry& gpu) { return gpu.left_out.has_value(); });
  return used;
}

std::vector<GpuEntry> Survey::all_gpus() const {
  std::vector<GpuEntry> all;
  for (const host::GpuStack& stack : machine.stacks) {
    const DriverAnswer* answer = driver(stack.family);
    const std::vector<md::Device> listed = answer != nullptr ? answer->devices : std::vector<md::Device>();
    for (std::size_t i = 0; i < listed.size(); ++i)
      all.push_back({stack.family, listed[i], static_cast<int>(i)});
    for (const host::Gpu& gpu : stack.gpus) {
      if (find_by(listed, &md::Device::pci_address, gpu.place.address) != nullptr) continue;
      all.push_back(
          {stack.family, {"", gpu.place.address, {}, {}}, std::nullopt, judge_unlisted(*this, stack, gpu)});
    }
  }
  std::ranges::stable_sort(all, {}, [](const GpuEntry& gpu) { return gpu.device.pci_address; });
  return all;
}

const DriverAnswer* Survey::driver(const std::string& vendor) const {
  return find_by(answers.drivers, &DriverAnswer::vendor, vendor);
}

const NicAnswer* Survey::nic_answer(const std::string& name) const {
  return answers.verbs ? find_by(answers.verbs->nics, &NicAnswer::name, name) : nullptr;
}

UcxList Survey::ucx_list(const char* setting, std::string UcxAnswer::*text, UcxList::Kind kind) const {
  const UcxAnswer ucx = answers.ucx.value_or(UcxAnswer());
  return {setting, ucx.*text, kind, ucx.version};
}

md::Pairing Survey::pairing(const GpuEntry& gpu, const NicPort* port) const {
  md::Pairing pairing{.rules = md::rules_of(gpu.vendor), .kernel = kernel, .device = gpu.device};
  if (port != nullptr) pairing.nic = port->nic;
  if (const NicAnswer* answer = nic_answer(pairing.nic.name))
    pairing.nic_imports_dmabuf = answer->imports_dmabuf;
  pairing.locate(machine);
  return pairing;
}

const Trial* Survey::trial(const GpuEntry& gpu, const std::string& nic, Route route) const {
  const auto found = std::ranges::find_if(answers.trials, [&](const Trial& trial) {
    return trial.vendor == gpu.vendor && trial.device == gpu.index && trial.nic == nic &&
           trial.route == route;
  });
  return found == answers.trials.end() ? nullptr : &*found;
}

std::vector<const Trial*> Survey::staging_trials(const GpuEntry& gpu) const {
  std::vector<const Trial*> found;
  for (const Trial& trial : answers.trials) {
    if (trial.vendor == gpu.vendor && trial.device == gpu.index && trial.route == Route::staged)
      found.push_back(&trial);
  }
  return found;
}

Survey survey_files(host::Root& root, const Settings& settings) {
  Survey survey;
  survey.settings = settings;
  survey.kernel = host::collect_kernel(root, settings.kernel_config);
  survey.config_problem = md::judge_preferred_config(root, settings.kernel_config);
  survey.machine = host::collect_machine(root, md::gpu_families());
  for (const host::Nic& nic : survey.machine.nics) {
    for (const host::Port& port : host::collect_ports(root, nic))
      survey.ports.push_back({fmt::format("{}:{}", nic.name, port.number), nic, port});
  }
  survey.limits = host::collect_limits(root);

  std::set<std::string> seen;
  for (const host::Source& source : root.trail().sources) {
    if (seen.insert(source.path).second) survey.sources.push_back(source);
  }
  return survey;
}

}  // namespace skua::info
