// libFuzzer's entry for the parsers of a kernel's config and symbols.
#include <cstdint>
#include <cstdlib>

#include "base/host/kernel.h"

namespace {

// What a snapshot keeps of a file must say the same as the file.
template <class Parse>
void check_round_trip(std::string_view bytes, Parse parse) {
  const auto parsed = parse(skua::host::input_of(bytes));
  if (!parsed) return;
  const std::string kept = to_text(*parsed);
  const auto again = parse(skua::host::input_of(kept));
  if (!again || *again != *parsed) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  check_round_trip(bytes, skua::host::parse_kernel_config);
  check_round_trip(bytes, skua::host::parse_kernel_symbols);
  return 0;
}
