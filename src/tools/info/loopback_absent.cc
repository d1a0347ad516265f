#include "tools/info/loopback.h"

// For a build without rdma-core.
namespace skua::info {

Result<std::unique_ptr<Loopback>> open_loopback(const std::string& /*nic*/) {
  return fail(UCS_ERR_UNSUPPORTED, "{}", ask_verbs().error);
}

VerbsAnswer ask_verbs() { return {"skua was built without rdma-core (configure --with-verbs)", {}}; }

}  // namespace skua::info
