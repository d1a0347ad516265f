"""Compares all that abi.h declares with the debug information of a UCX. It runs inside gdb: `make check-abi`.

What to check comes from the compiled header, and the tables only say what UCX calls each thing. So a
declaration that they do not know is a failure. The environment names the header ($ABI_HEADER), the command
that compiles C++ ($ABI_COMPILE) and UCX's library folder ($ABI_LIBDIR).
"""

import os
import re
import shlex
import subprocess
import tempfile

import gdb

NAMESPACE = "skua::ucx::abi::"

# Of a WHOLE struct we declare every member. A HEAD is the start of one that UCX allocates. Into ROOM, which
# we allocate, UCX's struct must fit, also with the pointer that --enable-stats appends.
WHOLE, HEAD, ROOM = "whole", "head", "room"
TYPES = {
    "AllocationOrder": ("struct uct_base_iface.config", HEAD),
    "Component": ("struct uct_component", WHOLE),
    "ConnectedParameters": ("uct_ep_is_connected_params_t", HEAD),
    "DeregisterParameters": ("uct_md_mem_dereg_params_t", HEAD),
    "DeviceResource": ("uct_tl_device_resource_t", WHOLE),
    "Domain": ("struct uct_md", WHOLE),
    "DomainAttributes": ("uct_md_attr_v2_t", WHOLE),
    "DomainOperations": ("struct uct_md_ops", WHOLE),
    "FlaggedMemoryAttributes": ("uct_md_mem_attr_v2_t", WHOLE),
    "Interface": ("struct uct_base_iface", ROOM),
    "InternalOperations": ("struct uct_iface_internal_ops", WHOLE),
    "MessageHandler": ("uct_am_handler_t", WHOLE),
    "Operation": ("uct_ep_operation_t", WHOLE),
    "PackParameters": ("uct_md_mkey_pack_params_t", HEAD),
    "Performance": ("uct_perf_attr_t", WHOLE),
    "ReachParameters": ("uct_iface_is_reachable_params_t", HEAD),
    "RegisterParameters": ("uct_md_mem_reg_params_t", HEAD),
    "Transport": ("struct uct_tl", WHOLE),
}
PADDING = {"Interface::unused", "Interface::tail"}

# A pointer to one of UCX's structs serves as a pointer to the public struct with which it starts.
EXTENDS = {"uct_priv_worker": "uct_worker", "uct_md_mem_attr_v2": "uct_md_mem_attr"}

CONSTANTS = {
    "kDomainInvalidatesRma": "UCT_MD_FLAG_INVALIDATE_RMA",
    "kDomainInvalidatesAtomics": "UCT_MD_FLAG_INVALIDATE_AMO",
    "kDomainCopiesMemoryTypes": "UCT_MD_FLAG_MEMTYPE_COPY",
    "DeregisterParameters::kInvalidate": "UCT_MD_MEM_DEREG_FLAG_INVALIDATE",
    "PackParameters::kExport": "UCT_MD_MKEY_PACK_FLAG_EXPORT",
    "ReachParameters::kSameDevice": "UCT_IFACE_REACHABILITY_SCOPE_DEVICE",
}

# Ours are the numbers of bits, and UCX's are masks: the prefix of its names, and the rest of each.
BITS = {
    "ConnectedParameters": ("UCT_EP_IS_CONNECTED_FIELD_", {"kDevice": "DEVICE_ADDR", "kInterface": "IFACE_ADDR"}),
    "DeregisterParameters": (
        "UCT_MD_MEM_DEREG_FIELD_", {"kHandle": "MEMH", "kFlags": "FLAGS", "kCompletion": "COMPLETION"}),
    "FlaggedMemoryAttributes": ("UCT_MD_MEM_ATTR_V2_FIELD_", {"kFlags": "MEM_FLAGS"}),
    "PackParameters": ("UCT_MD_MKEY_PACK_FIELD_", {"kFlags": "FLAGS"}),
    "Performance": ("UCT_PERF_ATTR_FIELD_", {
        "kOperation": "OPERATION", "kLocalType": "LOCAL_MEMORY_TYPE", "kRemoteType": "REMOTE_MEMORY_TYPE",
        "kLocalDevice": "LOCAL_SYS_DEVICE", "kRemoteDevice": "REMOTE_SYS_DEVICE",
        "kPreOverhead": "SEND_PRE_OVERHEAD", "kPostOverhead": "SEND_POST_OVERHEAD",
        "kReceiveOverhead": "RECV_OVERHEAD", "kBandwidth": "BANDWIDTH", "kPathBandwidth": "PATH_BANDWIDTH",
        "kLatency": "LATENCY", "kMaxEndpoints": "MAX_INFLIGHT_EPS", "kFlags": "FLAGS"}),
    "ReachParameters": ("UCT_IFACE_IS_REACHABLE_FIELD_", {
        "kDevice": "DEVICE_ADDR", "kInterface": "IFACE_ADDR", "kInfo": "INFO_STRING",
        "kInfoLength": "INFO_STRING_LENGTH", "kScope": "SCOPE", "kDeviceLength": "DEVICE_ADDR_LENGTH",
        "kInterfaceLength": "IFACE_ADDR_LENGTH"}),
    "RegisterParameters": ("UCT_MD_MEM_REG_FIELD_", {"kFlags": "FLAGS"}),
}

checked = []
faults = []


def expect(what, ours, theirs):
    checked.append(what)
    if ours != theirs:
        faults.append(f"{what}: abi.h has {ours}, and UCX has {theirs}")


def evaluate(language, expression):
    gdb.execute(f"set language {language}")
    return gdb.parse_and_eval(expression)


def bare(kind):
    return kind.strip_typedefs().unqualified()


def counterpart(name):
    if name not in TYPES:
        raise LookupError(f"{name} is not in the table of types")
    outer, _, member = TYPES[name][0].partition(".")
    kind = bare(evaluate("c", f"({outer}*)0").type.target())
    return bare(kind[member].type) if member else kind


def members(kind, offset=0):
    """Each member's name, offset and type, with those of a base in its place."""
    for field in kind.fields():
        if not hasattr(field, "bitpos"):
            continue
        if field.is_base_class or field.name == "super":
            yield from members(bare(field.type), offset + field.bitpos // 8)
        else:
            yield field.name, offset + field.bitpos // 8, field.type


def layout(kind):
    return [(field.name, getattr(field, "bitpos", None)) for field in kind.fields()]


def is_same_named(ours, theirs):
    name = ours.tag or ours.name or ""
    if name.startswith(NAMESPACE):
        ours = counterpart(name[len(NAMESPACE):])
    # C++ names an anonymous struct after its typedef, and C leaves it without a name.
    if ours.tag and theirs.tag:
        return ours.tag in (theirs.tag, EXTENDS.get(theirs.tag))
    return layout(ours) == layout(theirs)


def is_same(ours, theirs):
    ours, theirs = bare(ours), bare(theirs)
    if ours.code == gdb.TYPE_CODE_INT and theirs.code == gdb.TYPE_CODE_ENUM:
        return ours.sizeof == theirs.sizeof
    if ours.code != theirs.code:
        return False
    if ours.code == gdb.TYPE_CODE_PTR:
        is_opaque = bare(ours.target()).code == gdb.TYPE_CODE_VOID
        if is_opaque:
            return bare(theirs.target()).code != gdb.TYPE_CODE_FUNC
        return is_same(ours.target(), theirs.target())
    if ours.code == gdb.TYPE_CODE_FUNC:
        return (len(ours.fields()) == len(theirs.fields()) and is_same(ours.target(), theirs.target())
                and all(is_same(a.type, b.type) for a, b in zip(ours.fields(), theirs.fields())))
    if ours.code == gdb.TYPE_CODE_ARRAY:
        return ours.range() == theirs.range() and is_same(ours.target(), theirs.target())
    if ours.code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION, gdb.TYPE_CODE_ENUM):
        return is_same_named(ours, theirs)
    return ours.sizeof == theirs.sizeof and (ours.code != gdb.TYPE_CODE_INT or ours.is_signed == theirs.is_signed)


def expect_type(what, ours, theirs):
    expect(what, str(ours), str(ours) if is_same(ours, theirs) else f"'{bare(theirs)}'")


def check_struct(name, ours):
    theirs, extent = counterpart(name), TYPES[name][1]
    unmatched = {member: (offset, kind) for member, offset, kind in members(theirs)}
    for member, offset, kind in members(ours):
        what = f"{name}::{member}"
        if member in unmatched:
            their_offset, their_kind = unmatched.pop(member)
            expect(f"the offset of {what}", offset, their_offset)
            expect_type(f"the type of {what}", kind, their_kind)
        elif what not in PADDING:
            faults.append(f"{what}: UCX has no such member")
    if extent == WHOLE:
        expect(f"the size of {name}", ours.sizeof, theirs.sizeof)
        faults.extend(f"{name}: abi.h lacks {member}" for member in unmatched)
    elif extent == ROOM:
        expect(f"the size of {name}", ours.sizeof, max(ours.sizeof, theirs.sizeof + 8))


def check_constant(name, value):
    scope, _, last = name.rpartition("::")
    prefix, bits = BITS.get(scope, ("", {}))
    if scope == "Operation":
        expect(name, value, int(evaluate("c", f"UCT_EP_OP_{last.upper()}")))
    elif last in bits:
        expect(f"the mask of {name}", 1 << value, int(evaluate("c", prefix + bits[last])))
    elif name in CONSTANTS:
        expect(name, value, int(evaluate("c", CONSTANTS[name])))
    else:
        raise LookupError("it is in no table of constants")


def check_function(name):
    ours = evaluate("c++", f"probe_{name}").type.target()
    expect_type(f"the signature of {name}", ours, evaluate("c", name).type)


def attempt(check, name, *arguments):
    try:
        check(name, *arguments)
    except (LookupError, gdb.error) as error:
        faults.append(f"{name} is unchecked: {error}")


def declared(what):
    gdb.execute("set language c++")
    listing = gdb.execute(f"info {what} -q ^{NAMESPACE}", to_string=True)
    return sorted(set(re.findall(NAMESPACE + r"([\w:]+);$", listing, re.MULTILINE)))


def check_declarations():
    for name in declared("types"):
        kind = gdb.lookup_type(NAMESPACE + name)
        if kind.code == gdb.TYPE_CODE_ENUM:
            for field in kind.fields():
                attempt(check_constant, field.name[len(NAMESPACE):], field.enumval)
        elif kind.code != gdb.TYPE_CODE_TYPEDEF:
            attempt(check_struct, name, kind)
        gdb.execute("set language c++")
    for name in declared("variables"):
        attempt(check_constant, name, int(evaluate("c++", NAMESPACE + name)))


def compile_header(header, output):
    """Returns the names of the C functions, and of all that is named as a constant."""
    command = shlex.split(os.environ["ABI_COMPILE"]) + ["-x", "c++", "-", "-w"]
    source = f'#include "{header}"\n'
    text = subprocess.run(command + ["-E", "-P"], input=source, text=True, check=True, stdout=subprocess.PIPE).stdout
    text = text[text.index("namespace " + NAMESPACE[:-2]):]
    functions = re.findall(r"(\w+)\([^()]*\);", text[text.index('extern "C"'):])
    source += "".join(f"decltype(&{name}) probe_{name};\n" for name in functions)
    keep_all = ["-O0", "-g", "-fno-lto", "-fno-eliminate-unused-debug-types", "-fno-eliminate-unused-debug-symbols"]
    subprocess.run(command + keep_all + ["-c", "-o", output], input=source, text=True, check=True)
    return functions, re.findall(r"\bk[A-Z]\w*", text)


def main(scratch):
    libdir = os.environ["ABI_LIBDIR"]
    gdb.execute("set confirm off")
    gdb.execute(f'file "{libdir}/libuct.so"', to_string=True)
    if gdb.lookup_global_symbol("uct_md_open") is None:
        print(f"{libdir}/libuct.so has no debug information")
        return 77
    functions, constants = compile_header(os.path.abspath(os.environ["ABI_HEADER"]), f"{scratch}/probe.o")
    for path in (f"{libdir}/libucp.so", f"{libdir}/libucm.so", f"{scratch}/probe.o"):
        gdb.execute(f'add-symbol-file "{path}"', to_string=True)

    check_declarations()
    for name in functions:
        attempt(check_function, name)
    # A compiler may leave an unused constant out of the debug information.
    for name in set(constants):
        if sum(re.search(rf"\b{name}\b", line) is not None for line in checked + faults) < constants.count(name):
            faults.append(f"{name} is unchecked: the compiler did not describe it")

    print(*faults, f"abi.h and {libdir}: {len(checked)} comparisons, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


with tempfile.TemporaryDirectory() as folder:
    STATUS = main(folder)
gdb.execute(f"quit {STATUS}")
