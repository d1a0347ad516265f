"""Packs a UCX as auditwheel does: under changed names, beside the extension that uses it.

usage: pack.py UCX_PREFIX FOLDER EXTENSION...

FOLDER gets each EXTENSION, and the UCX in FOLDER.libs. Its libraries end in $WHEEL_ENDING (default: .so.0.0.0).
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

source, package = Path(sys.argv[1]) / "lib", Path(sys.argv[2])
libs = package.with_name(package.name + ".libs")
ending = os.environ.get("WHEEL_ENDING", ".so.0.0.0")
names = {f"libuc{letter}.so.0": f"libuc{letter}-{hashlib.sha256(bytes(libs / letter)).hexdigest()[:8]}{ending}"
         for letter in "mstp"}


def pack(file, copy, *options):
    copy.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["strip", "--strip-debug", "-o", copy, file], check=True)
    renames = [word for old, new in names.items() for word in ("--replace-needed", old, new)]
    # One at a time: old releases of patchelf garble a file otherwise.
    for change in (renames, ["--set-rpath", f"$ORIGIN/{os.path.relpath(libs, copy.parent)}"], options):
        if change:
            subprocess.run(["patchelf", *change, copy], check=True)


shutil.rmtree(libs, ignore_errors=True)
for old, new in names.items():
    pack(source / old, libs / new, "--set-soname", new)
for module in ("uct_cma", "uct_cuda", "ucm_cuda"):
    if (file := source / f"ucx/lib{module}.so.0").exists():
        pack(file, libs / f"ucx/lib{module}{ending}")
for extension in map(Path, sys.argv[3:]):
    pack(extension, package / extension.name)
