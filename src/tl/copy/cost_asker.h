#pragma once

namespace skua::tl::copy {

// Whether UCP is asking what a copy would cost in the part of a rendezvous that follows its control message.
// It asks the same for an eager send, so this reads the stack, which takes some tens of microseconds.
bool is_pricing_rendezvous_copy();

}  // namespace skua::tl::copy
