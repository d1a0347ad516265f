"""Compares all that abi.h declares with the debug information of a UCX. It runs inside gdb: `make check-abi`.

What to check comes from the compiled header, and the tables only say what UCX calls each thing. So a
declaration that they do not know is a failure. The environment names the header ($ABI_HEADER), the command
that compiles C++ ($ABI_COMPILE), UCX's library folder ($ABI_LIBDIR) and skua's libraries ($ABI_USERS).

One build runs in several versions of UCX. So the public functions that those libraries import, and all the
types that these or abi.h lead to, must also be in this UCX as they are in the headers of the build.
"""

import glob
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
    "InterfaceAttributes": ("uct_iface_attr_v2_t", HEAD),
    "InternalOperations": ("struct uct_iface_internal_ops", WHOLE),
    "MessageHandler": ("uct_am_handler_t", WHOLE),
    "Operation": ("uct_ep_operation_t", WHOLE),
    "PackParameters": ("uct_md_mkey_pack_params_t", HEAD),
    "Performance": ("uct_perf_attr_t", WHOLE),
    "ReachParameters": ("uct_iface_is_reachable_params_t", HEAD),
    "RegisterParameters": ("uct_md_mem_reg_params_t", HEAD),
    "Transport": ("struct uct_tl", WHOLE),
}
# The first minor version that has each. Members like these stand last.
SINCE = {
    "kDomainCopiesMemoryTypes": 19, "Performance::kPathBandwidth": 19, "DomainOperations::mem_elem_pack": 21,
    "DomainAttributes::required_mem_flags": 22, "FlaggedMemoryAttributes": 22, "InterfaceAttributes": 22,
    "kControlDeviceOffset": 22, "ucs_topo_device_has_sibling": 20,
    "kMemoryIsRegistrable": 22, "ucs_topo_find_device_by_bus_id_and_user_value": 22, "uct_iface_base_query_v2": 20,
}
ABSENT_IN = {"uct_iface_base_query_v2": 21}
PADDING = {"Interface::unused", "Interface::tail"}

# A pointer to one of UCX's structs serves as a pointer to the public struct with which it starts.
EXTENDS = {"uct_priv_worker": "uct_worker", "uct_md_mem_attr_v2": "uct_md_mem_attr"}

CONSTANTS = {
    "kDomainInvalidatesRma": "UCT_MD_FLAG_INVALIDATE_RMA",
    "kDomainInvalidatesAtomics": "UCT_MD_FLAG_INVALIDATE_AMO",
    "kDomainCopiesMemoryTypes": "UCT_MD_FLAG_MEMTYPE_COPY",
    "kUnknownMemory": "UCS_MEMORY_TYPE_UNKNOWN",
    "kMemoryIsRegistrable": "UCS_MEM_FLAG_REGISTRABLE",
    "kControlDeviceOffset": "(long)&((uct_iface_attr_t*)0)->ctl_device",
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
    "InterfaceAttributes": ("UCT_IFACE_ATTR_FIELD_", {"kMaxPutList": "MAX_PUT_SGL_ZCOPY_COUNT", "kFlags": "CAP_FLAGS"}),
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

# Public types that skua uses though no imported function leads to them.
PUBLIC_TYPES = [
    "uct_iface_t", "uct_iface_params_t", "uct_md_mem_attr_t", "uct_md_resource_desc_t", "ucm_event_t",
    "ucm_global_config_t", "enum uct_iface_params_field", "enum uct_ep_params_field", "enum uct_md_mem_flags",
    "enum uct_md_mem_attr_field", "enum uct_flush_flags", "enum uct_progress_types", "enum uct_cb_flags",
    "enum uct_iface_event_types", "enum uct_iface_open_mode", "enum uct_msg_flags"]
# Their numbers move with each new type. base/ucx/older.cc translates the one that skua uses.
MOVING_ENUMERATORS = {"UCS_MEMORY_TYPE_LAST", "UCS_MEMORY_TYPE_UNKNOWN"}

checked = []
faults = []
not_here = []  # what is declared for other versions
their_constants = {}
minor = 0


def plain(name):
    return re.sub(r"(Until|_until)\d+", "", name)


def applies(name, names):
    """Whether, of the declarations in `names` that share a plain name, this one is for the UCX at hand."""
    def last_minor(rival):
        until = re.search(r"(?:Until|_until)(\d+)", rival)
        return int(until[1]) if until else 99

    lasts = [last_minor(rival) for rival in names if plain(rival) == plain(name)]
    since = max(SINCE.get(plain(name), 0), SINCE.get(plain(name).partition("::")[0], 0))
    exists = minor >= since and minor != ABSENT_IN.get(name)
    if exists and last_minor(name) == min((last for last in lasts if last >= minor), default=None):
        return True
    not_here.append(name)
    return False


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
    name = plain(name)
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
        if field.is_base_class or field.name in ("super", None):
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
    theirs, extent = counterpart(name), TYPES[plain(name)][1]
    unmatched = {member: (offset, kind) for member, offset, kind in members(theirs)}
    names = [f"{name}::{member}" for member, _, _ in members(ours)]
    size = ours.sizeof
    for what, (member, offset, kind) in zip(names, members(ours)):
        if minor < SINCE.get(what, 0):
            size = min(size, offset)
        elif not applies(member, [other.rpartition("::")[2] for other in names]):
            continue
        elif plain(member) in unmatched:
            their_offset, their_kind = unmatched.pop(plain(member))
            expect(f"the offset of {what}", offset, their_offset)
            expect_type(f"the type of {what}", kind, their_kind)
        elif what not in PADDING:
            faults.append(f"{what}: UCX has no such member")
    if extent == WHOLE:
        expect(f"the size of {name}", size, theirs.sizeof)
        faults.extend(f"{name}: abi.h lacks {member}" for member in unmatched)
    elif extent == ROOM:
        expect(f"the size of {name}", ours.sizeof, max(ours.sizeof, theirs.sizeof + 8))


def check_constant(name, value):
    name = plain(name)
    scope, _, last = name.rpartition("::")
    prefix, bits = BITS.get(scope, ("", {}))
    if scope == "Operation":
        expect(name, value, int(evaluate("c", f"UCT_EP_OP_{last.upper()}")))
    elif last in bits:
        expect(f"the mask of {name}", 1 << value, int(evaluate("c", prefix + bits[last])))
    elif name in CONSTANTS:
        expect(name, value, their_constants[name])
    else:
        raise LookupError("it is in no table of constants")


def check_function(name, symbol):
    ours = evaluate("c++", f"probe_{name}").type.target()
    expect_type(f"the signature of {name}", ours, evaluate("c", symbol).type)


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
    kinds = {name: gdb.lookup_type(NAMESPACE + name) for name in declared("types")}
    constants = {name: int(evaluate("c++", NAMESPACE + name)) for name in declared("variables")}
    for name, kind in kinds.items():
        if kind.code == gdb.TYPE_CODE_ENUM:
            constants.update({field.name[len(NAMESPACE):]: field.enumval for field in kind.fields()})
        elif kind.code != gdb.TYPE_CODE_TYPEDEF and applies(name, kinds):
            attempt(check_struct, name, kind)
    for name, value in constants.items():
        if applies(name, constants):
            attempt(check_constant, name, value)


def check_public(what, ours, theirs, seen):
    """Compares a type of the build's headers with this UCX's. Either may have members that the other lacks."""
    ours, theirs = bare(ours), bare(theirs)
    if ours.code != theirs.code:
        expect(what, str(ours), str(theirs))
    elif ours.code in (gdb.TYPE_CODE_PTR, gdb.TYPE_CODE_ARRAY):
        check_public(what, ours.target(), theirs.target(), seen)
    elif ours.code == gdb.TYPE_CODE_FUNC:
        expect(f"the number of arguments of {what}", len(ours.fields()), len(theirs.fields()))
        for a, b in [(ours.target(), theirs.target())] + [(a.type, b.type) for a, b in zip(ours.fields(), theirs.fields())]:
            check_public(what, a, b, seen)
    elif ours.code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION, gdb.TYPE_CODE_ENUM):
        key = (ours.tag, tuple(layout(ours)))
        if key in seen or not ours.fields() or not theirs.fields() or "_IO_FILE" in str(ours):
            return
        seen.add(key)
        what = ours.tag or what
        if what == "ucs_memory_info":  # skua passes room for two
            expect(f"the room for {what}", 2 * ours.sizeof, max(2 * ours.sizeof, theirs.sizeof))
        elif what != "ucm_global_config":  # it grows at its end, and skua only reads it
            expect(f"the size of {what}", ours.sizeof, theirs.sizeof)
        their_fields = {field.name: field for field in theirs.fields()}
        for field in ours.fields():
            other = their_fields.get(field.name)
            if other is None or field.name in MOVING_ENUMERATORS:
                continue
            if ours.code == gdb.TYPE_CODE_ENUM:
                expect(field.name, field.enumval, other.enumval)
            else:
                expect(f"the offset of {what}::{field.name}", field.bitpos // 8, other.bitpos // 8)
                check_public(f"{what}::{field.name}", field.type, other.type, seen)
    else:
        expect(f"the size of a {ours} in {what}", ours.sizeof, theirs.sizeof)


def symbols(flag, files):
    listing = subprocess.run(["nm", "-D", flag, *files], text=True, check=True, stdout=subprocess.PIPE).stdout
    return set(re.findall(r" [^wv] (uc[mpst]_\w+)$", listing, re.MULTILINE))


def compile_public(names, output):
    """Describes as probe_public_N each of `names`, a function or a type, as the build's headers have it."""
    headers = {"uct/api/uct.h"}
    for folder, _, files in os.walk(os.environ["ABI_SOURCES"]):
        for file in files:
            if file.endswith((".cc", ".h")):
                with open(f"{folder}/{file}", encoding="utf-8") as text:
                    headers.update(re.findall(r"#include <(uc[mst]/.*)>", text.read()))
    source = "".join(f"#include <{header}>\n" for header in sorted(headers))
    command = shlex.split(os.environ["ABI_COMPILE"]) + ["-x", "c++", "-", "-w"]
    text = subprocess.run(command + ["-E", "-P"], input=source, text=True, check=True, stdout=subprocess.PIPE).stdout
    names = [name for name in names if not re.fullmatch(r"\w+(?<!_t)", name) or re.search(rf"\b{name}\s*\(", text)]
    source += "".join(f"__typeof__({name})* probe_public_{number};\n" for number, name in enumerate(names))
    subprocess.run(command + ["-g", "-fno-lto", "-femit-class-debug-always", "-c", "-o", output], input=source, text=True, check=True)
    return names


def check_imports(libdir, scratch, own):
    imported = symbols("--undefined-only", os.environ["ABI_USERS"].split())
    exported = symbols("--defined-only", glob.glob(f"{glob.escape(libdir)}/libuc[mst].so"))
    faults.extend(f"skua imports {name}, and this UCX lacks it" for name in imported - exported)
    # Each of UCX's types is looked up before the probe can stand in for it.
    # The linker folds identical functions, and only one of them keeps its description.
    theirs = {name: evaluate("c", name).type for name in sorted(imported & exported - own)
              if gdb.lookup_global_symbol(name) is not None}
    theirs.update({name: evaluate("c", f"({name}*)0").type.target() for name in PUBLIC_TYPES})
    names = compile_public(list(theirs), f"{scratch}/public.o")
    gdb.execute(f'add-symbol-file "{scratch}/public.o"', to_string=True)
    seen = set()
    for number, name in enumerate(names):
        check_public(name, evaluate("c++", f"probe_public_{number}").type.target(), theirs[name], seen)


def compile_header(header, output):
    """Returns the C functions with their symbols, and the names of all that is named as a constant."""
    command = shlex.split(os.environ["ABI_COMPILE"]) + ["-x", "c++", "-", "-w"]
    source = f'#include "{header}"\n'
    text = subprocess.run(command + ["-E", "-P"], input=source, text=True, check=True, stdout=subprocess.PIPE).stdout
    text = text[text.index("namespace " + NAMESPACE[:-2]):]
    found = re.findall(r'(\w+)\([^()]*\)(?:\s*asm\("(\w+)"\))?;', text[text.index('extern "C"'):])
    functions = {name: symbol or name for name, symbol in found}
    source += "".join(f"decltype(&{name}) probe_{name};\n" for name in functions)
    keep_all = ["-O0", "-g", "-fno-lto", "-fno-eliminate-unused-debug-types", "-fno-eliminate-unused-debug-symbols"]
    subprocess.run(command + keep_all + ["-c", "-o", output], input=source, text=True, check=True)
    return functions, re.findall(r"\bk[A-Z]\w*", text)


def main(scratch):
    global minor
    libdir = os.environ["ABI_LIBDIR"]
    gdb.execute("set confirm off")
    gdb.execute(f'file "{libdir}/libuct.so"', to_string=True)
    if gdb.lookup_global_symbol("uct_md_open") is None:
        print(f"{libdir}/libuct.so has no debug information")
        return 77
    ask = "import ctypes, sys; f = ctypes.CDLL(sys.argv[1]).ucp_get_version_string; f.restype = ctypes.c_char_p; print(f())"
    version = subprocess.run(["python3", "-c", ask, f"{libdir}/libucp.so"], text=True, check=True, stdout=subprocess.PIPE,
                             env={**os.environ, "LD_LIBRARY_PATH": libdir}).stdout
    minor = int(version.split(".")[1])
    functions, constants = compile_header(os.path.abspath(os.environ["ABI_HEADER"]), f"{scratch}/probe.o")
    for name in ("libucp.so", "libucs.so", "libucm.so"):
        gdb.execute(f'add-symbol-file "{libdir}/{name}"', to_string=True)
    # Now, since the probes hold the constants of the build's headers under the same names.
    their_constants.update(
        {name: int(evaluate("c", value)) for name, value in CONSTANTS.items() if minor >= SINCE.get(name, 0)})
    check_imports(libdir, scratch, set(functions.values()))

    gdb.execute(f'remove-symbol-file "{scratch}/public.o"', to_string=True)
    gdb.execute(f'add-symbol-file "{scratch}/probe.o"', to_string=True)
    check_declarations()
    for name, symbol in functions.items():
        if applies(name, functions):
            attempt(check_function, name, symbol)
    # A compiler may leave an unused constant out of the debug information.
    for name in set(constants):
        if sum(re.search(rf"\b{plain(name)}\b", plain(line)) is not None for line in checked + faults + not_here) < sum(
                plain(other) == plain(name) for other in constants):
            faults.append(f"{name} is unchecked: the compiler did not describe it")

    print(*faults, f"abi.h and {libdir}: {len(checked)} comparisons, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


with tempfile.TemporaryDirectory() as folder:
    STATUS = main(folder)
gdb.execute(f"quit {STATUS}")
