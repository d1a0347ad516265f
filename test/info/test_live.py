"""skua_info on this machine, with the simulated GPU drivers."""

import ctypes
import json
import os
import platform
import pty
import re
import shutil
import struct
import subprocess
from pathlib import Path

from tree import Case, codes, gpu_routes, report_of, skua_info

TOP = Path(__file__).parents[2]
STAGE = Path(os.environ["SKUA_BUILD"]) / "stage"


def problems(**environment):
    return {problem["code"]: problem for problem in report_of("--passive", **environment)["problems"]}


class Commands(Case):
    def test_each_gpu_is_listed_with_its_own_attributes(self):
        report = report_of("--passive", SKUA_SIM_NO_GDR="1", SKUA_SIM_ROCM_GPUS="1")
        gpus = [gpu for gpu in report["gpus"] if gpu["name"]]
        self.assertEqual([gpu["vendor"] for gpu in gpus], ["cuda", "cuda", "rocm"])
        self.assertEqual([gpu["supports_rdma"] for gpu in gpus[:2]], [True, False])
        self.assertEqual(report["kernel"]["release"], platform.release())

    def test_a_capture_gives_the_same_report_without_the_drivers(self):
        saved = self.folder()
        live = report_of("--capture", saved, UCX_TLS="sm", UCX_SKUA_ROUTES="staged")
        replayed = report_of("--root", saved, SKUA_SIM_CUDA_GPUS="0")
        for key in ["kernel", "gpus", "pairs", "ucx", "limits"]:
            self.assertEqual(replayed[key], live[key])
        self.assertEqual(codes(replayed["problems"]), codes(live["problems"]))

    def test_probe_measures_staging_and_verifies_each_route_between_gpus(self):
        saved = self.folder()
        report = report_of("--probe", "--capture", saved, SKUA_SIM_CUDA_GPUS="2", SKUA_SIM_ROCM_GPUS="1")
        self.assertGreater(next(gpu for gpu in report["gpus"] if gpu["name"])["staged"][0]["bandwidth_gb_s"], 0)
        self.assertEqual(set(gpu_routes(report, 1).values()), {"ipc*", "relay* memory-not-shareable"})
        self.assertEqual(set(gpu_routes(report, 2).values()), {"staged* two-vendors"})
        self.assertEqual(report_of("--root", saved)["gpu_pairs"], report["gpu_pairs"])

    def test_the_driver_tells_of_peer_access(self):
        report = report_of("--passive", SKUA_SIM_NO_PEER_ACCESS="1")
        self.assertEqual([gpu_routes(report, pair)["device"] for pair in (0, 1)], ["ipc", "staged no-peer-access"])

    def test_probe_names_what_breaks_a_route_between_gpus(self):
        for fault, expected, words in [("cuIpcOpenMemHandle", "relay* sharing-refused", "cuIpcOpenMemHandle"),
                                       ("cuIpcGetMemHandle=crash", "none intra-node-fault", "second process crashed")]:
            report = report_of("--probe", SKUA_SIM_CUDA_GPUS="1", SKUA_SIM_ROCM_GPUS="0", SKUA_SIM_FAIL=fault)
            found = gpu_routes(report)
            self.assertEqual((found["device"], found["vmm-fd"]), (expected, "ipc*"))
            text = report["gpu_pairs"][0]["memory"]["device"]["reasons"][0]["text"]
            self.assertTrue(words in text and "UCX_SKUA_ROUTES" not in text, text)

    def test_a_driver_that_hangs_or_crashes_is_a_finding(self):
        for fault, words in [("hang", "asking the NVIDIA driver hung for 2 s"), ("crash", "asking the NVIDIA driver crashed")]:
            report = report_of("--timeout", 2, SKUA_SIM_FAIL=f"cuInit={fault}")
            self.assertIn(words, {p["code"]: p["text"] for p in report["problems"]}["query-died"])
            self.assertIn("Simulated AMD GPU", [gpu["name"] for gpu in report["gpus"]])

    def test_require(self):
        self.assertEqual(skua_info("--root", self.host.root, "--require", "zero-copy").returncode, 1)
        self.host.good_amd()
        self.assertEqual(skua_info("--root", self.host.root, "--require", "zero-copy").returncode, 0)
        done = skua_info("--root", self.host.root, "--require", "zero-copy", "--json", UCX_SKUA_ROUTES="staged")
        self.assertEqual((done.returncode, json.loads(done.stdout)["pairs"][0]["route"]), (1, "staged"))
        self.assertIn("0000:03:00.0", done.stderr)

    def test_bad_input_names_what_is_valid(self):
        for arguments, environment, words in [(["--require", "speed"], {}, "zero-copy"),
                                              (["--root", "/no/such"], {}, "/no/such"), (["--root", ""], {}, "no folder"),
                                              (["--root", "/", "--probe"], {}, "excludes")]:
            done = skua_info(*arguments, **environment)
            self.assertEqual((done.returncode, done.stdout), (2, ""), arguments)
            self.assertIn(words, done.stderr)

    def test_verbose_lists_the_sources_tried(self):
        self.host.kernel("6.16.3")
        self.assertNotIn("/rootfs/boot", skua_info("--root", self.host.root).stdout)
        self.assertRegex(skua_info("--root", self.host.root, "-v").stdout, "missing +/rootfs/boot/config-6.16.3")

    def test_colour_only_on_a_terminal(self):
        def on_terminal(**environment):
            ours, theirs = pty.openpty()
            subprocess.run(["skua_info", "--root", self.host.root], stdout=theirs, check=True,
                           env=os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment)
            text = os.read(ours, 4096)
            os.close(ours)
            os.close(theirs)
            return text

        self.assertIn(b"\x1b[", on_terminal())
        self.assertNotIn(b"\x1b[", on_terminal(NO_COLOR="1"))
        self.assertNotIn("\x1b[", skua_info("--root", self.host.root, TERM="xterm").stdout)

    def test_denied_system_calls(self):
        numbers = {"x86_64": (239, 237), "aarch64": (236, 235)}.get(platform.machine())
        if not numbers:
            self.skipTest("the system call numbers of this machine are not listed")

        def confine():
            load, jump_if, answer = 0x20, 0x15, 0x06
            rules = [(load, 0, 0, 0), (jump_if, 0, 1, numbers[0]), (answer, 0, 0, 0x50001),  # EPERM
                     (jump_if, 0, 1, numbers[1]), (answer, 0, 0, 0x80000000), (answer, 0, 0, 0x7FFF0000)]  # kill, allow
            code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
            prctl = ctypes.CDLL(None).prctl
            assert prctl(38, 1, 0, 0, 0) == 0  # no new privileges
            assert prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0

        done = subprocess.run(["skua_info", "--json", "--passive"], preexec_fn=confine, capture_output=True, check=True)
        report = json.loads(done.stdout)
        self.assertEqual(report["denied_calls"][:2], ["get_mempolicy", "mbind"])
        self.assertIn("system-calls-denied", codes(report["problems"]))


class UcxSide(Case):
    def test_transport_lists(self):
        for tls, fix in [("sm,skua_rocm", "export UCX_TLS=sm,skua_rocm,skua_cuda"), ("^cuda,skua_cuda", "export UCX_TLS='^cuda'")]:
            problem = problems(UCX_TLS=tls)["tls-lacks-copy"]
            self.assertEqual((problem["kind"], problem["fix"]), ("cannot", fix))
        self.assertEqual(problems(UCX_TLS="sm,cuda,skua_rocm")["tls-lacks-copy"]["kind"], "warning")
        self.assertEqual(problems(UCX_TLS="sm,cuda_cpy")["tls-names-domain"]["fix"], "export UCX_TLS='sm,cuda_copy'")
        for tls in ["all", "^tcp", "sm,skua_cuda,skua_rocm"]:
            self.assertNotIn("tls-lacks-copy", problems(UCX_TLS=tls))

    def test_ucx_configuration_files_count(self):
        folder = self.folder()
        (folder / "ucx.conf").write_text("UCX_TLS=sm\n")
        self.assertIn("tls-lacks-copy", problems(UCX_CONFIG_DIR=str(folder)))

    def test_a_module_that_does_not_load(self):
        folder = self.folder()
        (folder / "libuct_skuacuda.so.0").write_text("not a library")
        report = report_of("--passive", UCX_PLUGIN_PATH=str(folder))
        self.assertEqual((report["ucx"]["plugins"]["skua_cuda"], report["ucx"]["plugins"]["skua_rocm"]), ("failed", "loaded"))
        self.assertIn(str(folder), {p["code"]: p["text"] for p in report["problems"]}["plugin-failed"])

    def test_a_module_that_is_switched_off(self):
        self.assertEqual(problems(UCX_MODULES="^skuac*")["plugin-disabled"]["fix"], "unset UCX_MODULES")

    def test_plugins_are_found_beside_the_program(self):
        prefix = self.folder()
        shutil.copytree(STAGE / "lib/skua", prefix / "lib/skua")
        (prefix / "bin").mkdir()
        program = shutil.copy(STAGE / "bin/skua_info", prefix / "bin")
        report = report_of("--passive", program=program, UCX_MODULE_DIR=None, LD_LIBRARY_PATH=None)
        self.assertEqual(report["ucx"]["plugins"]["skua_cuda"], "loaded")
        self.assertIn(f"UCX_MODULE_DIR={prefix}/lib/skua", {p["code"]: p["fix"] for p in report["problems"]}["plugins-not-on-path"])
        self.assertNotIn("plugins-not-on-path", problems())

    def test_another_version_of_ucx(self):
        ours = report_of("--passive")["ucx"]["version"].rpartition(".")[0]
        others = [ucx for ucx in Path(os.environ["SKUA_DEPS"]).glob("ucx-1.[0-9][0-9]") if ucx.name != f"ucx-{ours}"]
        if not others:
            self.skipTest("no other UCX is installed; contrib/check installs some")
        for ucx in others:
            found = report_of("--passive", LD_LIBRARY_PATH=f"{ucx}/lib:{os.environ['LD_LIBRARY_PATH']}")["ucx"]
            self.assertEqual((found["version"][:4], found["plugins"]["skua_cuda"]), (ucx.name[4:], "loaded"))


class Manual(Case):
    def test_each_reason_code_is_explained(self):
        source = "".join(file.read_text() for file in (TOP / "src").rglob("*.cc"))
        made = set(re.findall(r'\b(?:cannot|chosen|warning|unknown)\)?\(\s*"([a-z0-9-]+)",', source))
        explained = set(re.findall(r"^\| `([a-z0-9]+(?:-[a-z0-9]+)+)` \|", (TOP / "docs/troubleshooting.md").read_text(), re.M))
        self.assertGreater(len(made), 40)
        self.assertEqual(made, explained)

    def test_each_option_is_in_the_man_page(self):
        page = (TOP / "docs/man/skua_info.1").read_text().replace("\\-", "-")
        for option in re.findall(r"--[a-z]+", skua_info("--help").stdout):
            self.assertIn(option, page)
