#pragma once

#include <chrono>
#include <cstdint>

#include "tools/info/survey.h"

namespace skua::info {

enum class Depth : std::uint8_t {
  questions,
  registration,  // of a GPU buffer with each NIC
  transfer,
};

// Fills in the survey's answers on the live host. Every driver call happens in a child process, and no step
// gets longer than `limit`.
void inquire(Survey& survey, Depth depth, std::chrono::seconds limit);

}  // namespace skua::info
