"""Damaged and hostile files, and snapshots."""

import gzip
import json
import os
import random
import tarfile
from pathlib import Path

from tree import DOWNSTREAM, GPU, NIC, SERIAL, Case, config, report_of, skua_info

HERE = Path(__file__).parent
OFF = config(p2pdma=False, move_notify=False)


def with_keys_of(model, value):
    """`value` without the keys that `model` lacks, at any depth."""
    if isinstance(model, dict):
        return {key: with_keys_of(model[key], value[key]) for key in model}
    if isinstance(model, list) and len(model) == len(value):
        return [with_keys_of(*pair) for pair in zip(model, value)]
    return value


class HostileFiles(Case):
    def damages(self):
        """Ways to spoil a file, by the words that name each."""
        outside = self.folder() / "outside"
        outside.write_text(OFF)

        def sparse(file):
            file.touch()
            os.truncate(file, 1 << 40)

        return [("empty", lambda file: file.touch()),
                ("a FIFO", os.mkfifo),
                ("a folder", lambda file: file.mkdir()),
                ("a link loop", lambda file: file.symlink_to(file.name)),
                ("a link out of the root", lambda file: file.symlink_to(os.path.relpath(outside, file.parent))),
                ("a link to nothing", lambda file: file.symlink_to(outside)),
                ("a link to nothing", lambda file: file.symlink_to("/dev/zero")),
                ("not text", sparse),
                ("not text", lambda file: file.write_bytes(random.Random(1).randbytes(9000))),
                ("cut short", lambda file: file.write_bytes(gzip.compress(OFF.encode())[:-20]))]

    def expect_skipped(self, report, path, words):
        self.assertIn(words, {entry["path"]: entry["why"] for entry in report["skipped"]}.get(path, "not skipped"))

    def test_a_spoilt_config_gives_way_to_the_next(self):
        checksum = bytearray(gzip.compress(OFF.encode()))
        checksum[-6] ^= 1
        contents = [("damaged", checksum), ("not a kernel config", b"<html>404</html>\n"),
                    ("not a kernel config", b"# Busybox version: 1.36\nCONFIG_HAVE_DOT_CONFIG=y\n"),
                    ("cut short", OFF[:OFF.index("CONFIG_PCI")].encode()),
                    ("cut short", OFF[:OFF.index("P2PDMA")].encode()),
                    ("not text in ASCII or UTF-8", OFF.encode("utf-16")), ("not text", OFF.encode("utf-16-be")),
                    ("larger than 64 MiB", gzip.compress(b"#" * (1 << 20)) * 4000)]
        for words, spoil in self.damages() + [(w, lambda file, d=d: file.write_bytes(d)) for w, d in contents]:
            with self.subTest(words):
                host = self.new_host()
                host.kernel("6.16.3", p2pdma=True)
                spoil(host.place("proc/config.gz"))
                report = self.expect_kernel("yes", "yes", "/boot/config-6.16.3", host)
                self.expect_skipped(report, "/proc/config.gz", words)

    def test_spoilt_symbols_are_no_answer(self):
        for words, spoil in self.damages() + [("not a whole list", lambda file: file.write_text("0 T a\n0 T pci_p2p")),
                                              ("not a whole list", lambda file: file.write_text("Permission denied\n"))]:
            with self.subTest(words):
                host = self.new_host()
                spoil(host.place("proc/kallsyms"))
                self.expect_skipped(self.expect_kernel("unknown", "unknown", host=host), "/proc/kallsyms", words)

    def test_no_spoilt_file_turns_the_route_off(self):
        self.host.kernel("6.8.0", p2pdma=True)
        self.host.amd_gpu("6.16.6")
        self.host.nic("bnxt_re0", {0: ("fe80::1", 2)})
        self.host.memlock("unlimited")
        files = [file for file in self.host.root.rglob("*") if file.is_file()]
        self.assertGreater(len(files), 30)
        for file in files:
            whole = file.read_bytes()
            for spoil in [os.mkfifo, lambda file: file.write_bytes(b"\xff\xfb? \x9b2J\n")]:
                file.unlink()
                spoil(file)
                routes = [pair["route"] for pair in report_of("--root", self.host.root)["pairs"]]
                self.assertEqual(routes, ["dmabuf"], file)
            file.write_bytes(whole)

    def test_a_garbled_cpu_maker_or_port_state_rules_nothing_out(self):
        port = self.host.good_amd()
        self.host.write(f"{port}/state", "4: ACT")
        self.host.cpu("Authentic\u00a0", 25)
        self.expect_route("dmabuf", "pcie-path-unknown")
        self.expect_skipped(self.judge(), "/proc/cpuinfo", "no known CPU maker")

    def test_an_unreadable_peer_memory_entry_is_tried(self):
        self.host.good_amd()
        self.host.kernel("6.16.3", move_notify=False)
        os.mkfifo(self.host.place("sys/kernel/memory_peers/amdkfd/version"))
        self.expect_route("peermem", "move-notify-off", "peer-memory-unknown")

    def test_an_unreadable_file_is_named(self):
        self.host.kernel("6.16.3", p2pdma=False)
        (self.host.root / "boot/config-6.16.3").chmod(0)
        drop = ["--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
        text = skua_info(*drop, "skua_info", "--root", self.host.root, program="setpriv").stdout
        self.assertIn("/boot/config-6.16.3: Permission denied", text)
        self.assertIn("p2pdma unknown", text)

    def test_nothing_outside_the_root_is_read(self):
        outside = self.folder() / "config"
        outside.write_text(config())
        self.host.kernel(f"6.1/../../..{outside}")
        for path in [outside, f"../../..{outside}"]:
            self.expect_kernel("unknown", "unknown", UCX_SKUA_KERNEL_CONFIG=str(path))

    def test_a_snapshot_cannot_steer_the_terminal(self):
        self.host.answers(accidents=["\x1b[2J"])
        text = skua_info("--root", self.host.root).stdout
        self.assertIn("?[2J", text)


class Snapshots(Case):
    def test_names_and_addresses_are_replaced(self):
        host, saved = self.host, self.folder() / "new/snapshot"
        host.write("proc/sys/kernel/hostname", "falcon7.lab.example\n")
        host.kernel("6.16.3-falcon7")
        host.write("home/alice/k/config", config("6.16.3-falcon7") + 'CONFIG_DEFAULT_HOSTNAME="falcon7"\n')
        host.write("proc/cpuinfo", "vendor_id\t: AuthenticAMD\ncpu family\t: 25\nSerial\t: 77aa77aa\n")
        host.nvidia_gpu(path=f"{DOWNSTREAM[0]}/{GPU}")
        host.nic("rocex0c42a1fffe9d3b7a", {0: ("fe80::e42:a1ff:fe9d:3b7a", 2), 2: ("2001:db8::77aa", 2),
                                           3: ("::ffff:203.0.113.9", 2)}, f"{DOWNSTREAM[1]}/{NIC}")
        host.acs(DOWNSTREAM[0], 0x1D)
        host.answers(ucx={"plugins": [{"name": "rc", "path": "/home/alice/falcon7/libuct_skuarc.so.0"}]})
        manifest = host.root / "skua-snapshot.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"settings": {"kernel_config": "/home/alice/k/config"}}))
        before, after = report_of("--root", host.root, "--capture", saved), report_of("--root", saved)

        everything = b""
        for file in saved.rglob("*"):
            everything += bytes(file.relative_to(saved))
            if file.is_symlink():
                everything += os.readlink(file).encode()
                self.assertTrue(file.resolve().is_relative_to(saved), file)
            elif file.is_file():
                everything += file.read_bytes()
        for secret in [b"falcon7", b"alice", b"3b7a", b"77aa", b"cb00:7109", b"buildbox", SERIAL]:
            self.assertNotIn(secret, everything)
        self.assertEqual((after["kernel"]["p2pdma"]["state"], after["nics"][0]["gid_index"]), ("yes", 3))
        self.assertEqual(after["pairs"][0]["reasons"], before["pairs"][0]["reasons"])

    def test_a_folder_in_use_is_left_alone(self):
        saved = self.folder()
        (saved / "thesis").write_text("mine")
        done = skua_info("--root", self.host.root, "--capture", saved)
        self.assertEqual((done.returncode, [file.name for file in saved.iterdir()]), (2, ["thesis"]))
        self.assertIn("not empty", done.stderr)

    def test_a_later_format_is_refused(self):
        self.host.write("skua-snapshot.json", '{"format": 2}')
        done = skua_info("--root", self.host.root)
        self.assertEqual(done.returncode, 2)
        self.assertIn("format 2", done.stderr)

    def test_a_damaged_manifest_is_an_error_with_its_cause(self):
        self.host.good_amd()
        for text, words in [("", "end of input"), ('{"format": 1,\n}', "line 2, column 1"), ("[" * 100000, "too deeply"),
                            ("{}", "'format' not found"), ('{"format": 1, "answers": {"drivers": 7}}', "number"),
                            ('{"format": 1, "settings": {"routes": ["host"]}}', "unknown value"), (None, "a FIFO")]:
            file = self.host.place("skua-snapshot.json")
            os.mkfifo(file) if text is None else file.write_text(text)
            done = skua_info("--root", self.host.root)
            self.assertEqual((done.returncode, done.stdout), (2, ""), words)
            self.assertRegex(done.stderr, f"skua-snapshot.json.*{words}")

    def test_a_folder_that_is_no_host_is_not_a_host_without_gpus(self):
        self.assertIn("/sys/bus/pci/devices is missing", report_of("--root", self.folder())["problems"][0]["text"])

    def test_format_1_opens_for_ever(self):
        """Never replace the archive: users hold snapshots like it."""
        saved = self.folder()
        with tarfile.open(HERE / "snapshot-format-1.tar.gz") as archive:
            archive.extractall(saved)
        released = json.loads((HERE / "snapshot-format-1.json").read_text())  # the first release's report on it
        released["peer_memory"]["rocm"] = {"state": "yes", "source": "a trial"}  # which that got wrong
        report = report_of("--root", saved)
        self.assertEqual(with_keys_of(released, report), released)
        self.assertEqual(report["gpu_pairs"][0]["memory"]["device"]["route"], "ipc")

    def test_the_first_release_can_read_todays_routes(self):
        saved = self.folder()
        report_of("--root", self.host.root, "--capture", saved)
        settings = json.loads((saved / "skua-snapshot.json").read_text())["settings"]
        self.assertEqual(settings["routes"], ["dmabuf", "peermem", "staged"])
