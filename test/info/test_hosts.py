"""Hosts on which detection goes wrong elsewhere. The files and the verdicts are model-written."""

import gzip

from tree import CLOSED_MODULE, DOWNSTREAM, GPU, NIC, NIC_PATH, SWITCH, Case, codes, config, gpu_routes, report_of, skua_info

NO_PEER = "peer-memory-missing"


class KernelEvidence(Case):
    def test_coreos(self):
        release = self.host.kernel("6.8.4-200.fc39.x86_64")
        self.host.write(f"usr/lib/modules/{release}/config", config("6.8.4"))
        self.host.amd_gpu("6.16.6")
        self.host.nic("bnxt_re0")
        report = self.expect_kernel("yes", "yes", f"/usr/lib/modules/{release}/config")
        self.assertEqual((report["pairs"][0]["route"], report["nics"][0]["gid_index"]), ("dmabuf", 3))

    def test_container_on_coreos(self):
        self.host.kernel("6.8.4-200.fc39.x86_64")
        self.host.symbols("pci_p2pdma_distance_many", "dma_buf_move_notify")
        self.host.amd_gpu("6.16.6")
        self.host.nic("bnxt_re0")
        self.expect_kernel("yes", "unknown", "/proc/kallsyms")
        self.assertEqual(self.expect_route("dmabuf", "move-notify-unknown")["confidence"], "inferred")

    def test_sources_rank_in_order(self):
        r = self.host.kernel("6.8.0-60-generic")
        named = [f"/boot/config-{r}", f"/usr/lib/modules/{r}/config", f"/lib/modules/{r}/config",
                 f"/lib/modules/{r}/build/.config", f"/usr/lib/ostree-boot/config-{r}", f"/usr/lib/kernel/config-{r}",
                 f"/usr/src/linux-headers-{r}/.config", f"/usr/src/linux-{r}/.config", f"/usr/src/kernels/{r}/.config"]
        order = ["/etc/mine", "/proc/config.gz", *named, f"/host{named[0]}", f"/host{named[8]}", f"/run/host{named[2]}",
                 f"/rootfs{named[1]}", f"/host-boot/config-{r}", f"/host-usr/lib/modules/{r}/config",
                 "/boot/config", "/usr/src/linux/.config", "/host/boot/config"]
        for path in reversed(order):
            self.host.write(path, config("6.8.0"))
            report = report_of("--root", self.host.root, UCX_SKUA_KERNEL_CONFIG="/etc/mine")
            self.assertEqual(report["kernel"]["p2pdma"]["source"], path)
            self.assertEqual("kernel-config-unusable" in codes(report["problems"]), path != "/etc/mine")

    def test_compressed_config_only(self):
        self.host.kernel("6.16.3")
        self.host.write_gzip("proc/config.gz", config())
        self.expect_kernel("yes", "yes", "/proc/config.gz")

    def test_configs_copied_through_other_systems(self):
        text = config(move_notify=False)
        middle = len(text) // 2
        forms = {"crlf": text.replace("\n", "\r\n").encode(), "cr": text.replace("\n", "\r").encode(),
                 "bom": text.encode("utf-8-sig"),
                 "no last newline": text.rstrip().encode(), "blanks": text.replace("\n", " \t\n  ").encode(),
                 "two gzip members": gzip.compress(text[:middle].encode()) + gzip.compress(text[middle:].encode()),
                 "padded gzip": gzip.compress(text.encode()) + bytes(512)}
        self.host.kernel("6.16.3")
        for name, data in forms.items():
            with self.subTest(name):
                self.host.write("boot/config", data)
                self.expect_kernel("yes", "no", "/boot/config")

    def test_absolute_link_inside_a_mounted_host(self):
        release = self.host.kernel("6.8.0-60-generic")
        self.host.write("host/opt/build/.config", config())
        self.host.write("opt/build/.config", config(p2pdma=False))
        self.host.place(f"host/lib/modules/{release}/build").symlink_to("/opt/build")
        self.expect_kernel("yes", "yes", f"/host/lib/modules/{release}/build/.config")
        (self.host.root / "host").rename(self.host.root / "mnt")
        (self.host.root / "host").symlink_to("/mnt")
        self.expect_kernel("yes", "yes", f"/host/lib/modules/{release}/build/.config")

    def test_config_is_final(self):
        self.host.kernel("6.1.0-37-amd64", p2pdma=False, move_notify=False)
        self.host.symbols("pci_p2pdma_distance_many", "dma_buf_invalidate_mappings")
        self.expect_kernel("no", "no")

    def test_misleading_symbols_only(self):
        self.host.kernel("6.1.0-37-amd64")
        self.host.symbols("dma_buf_move_notify", "__pfx_pci_p2pdma_distance_many", "pci_p2pdma_distance_many.cold")
        self.expect_kernel("no", "unknown")

    def test_symbols_without_a_last_newline(self):
        for last, state in [("ib_umem_get", "no"), ("pci_p2pdma_dist", "unknown"), ("pci_p2pdma_distance_many", "yes")]:
            self.host.write("proc/kallsyms", f"0 T dma_buf_export\n0 T {last}")
            self.expect_kernel(state, "unknown")

    def test_option_removed(self):
        self.host.kernel("7.3.0", move_notify=None)
        self.host.amd_gpu()
        self.host.nic("bnxt_re0")
        self.expect_kernel("yes", "unknown")
        self.host.symbols("pci_p2pdma_distance_many", "dma_buf_invalidate_mappings")
        self.expect_kernel("yes", "yes", "/boot/config-7.3.0")
        self.expect_route("dmabuf")

    def test_config_of_another_kernel(self):
        self.host.kernel("6.12.19-gentoo")
        for version in ["6.6.30", "6.12.1", "6.12.19-arch1"]:
            self.host.write("usr/src/linux/.config", config(version))
            self.expect_kernel("unknown", "unknown")

    def test_symbols_of_30_megabytes(self):
        self.host.kernel("6.16.3")
        line = f"{0:016x} t some_function_of_a_module\t[module]\n"
        self.host.write("proc/kallsyms", line * (30_000_000 // len(line)) + f"{0:016x} T pci_p2pdma_distance_many\n")
        self.expect_kernel("yes", "unknown")


class AmdRoutes(Case):
    def test_both_options_off(self):
        self.host.kernel("6.1.0-37-amd64", p2pdma=False, move_notify=False)
        self.host.amd_gpu()
        self.host.nic("mlx5_0")
        self.expect_route("staged", "p2pdma-off", "move-notify-off", NO_PEER)
        self.assertEqual(self.judge()["peer_memory"]["rocm"]["state"], "no")
        self.expect_route("none", "p2pdma-off", "move-notify-off", NO_PEER, "route-disabled",
                          UCX_SKUA_ROUTES="dmabuf,peermem")
        self.expect_route("dmabuf", "p2pdma-off", "move-notify-off", UCX_SKUA_FORCE_DMABUF="y")

    def test_pinning_nic_with_old_amdgpu(self):
        for name in ["bnxt_re0", "rocep65s0"]:
            host = self.new_host()
            host.kernel("6.8.0-60-generic", p2pdma=True)
            host.amd_gpu()
            host.nic(name)
            self.expect_route("staged", "vram-pinning-unsupported", NO_PEER, host=host)

    def test_renamed_mlx5_and_an_accelerator(self):
        self.host.kernel("6.8.0-60-generic", p2pdma=True)
        self.host.amd_gpu(kind=0x120000)
        self.host.nic("ibp65s0", driver="mlx5_core")
        self.expect_route("dmabuf")

    def test_peer_memory_without_dmabuf(self):
        for top in ["sys/kernel/mm", "sys/kernel", "sys"]:
            host = self.new_host()
            host.kernel("5.15.0-130-generic", p2pdma=False, move_notify=False)
            host.write(f"{top}/memory_peers/amdkfd/version", "1.0\n")
            host.amd_gpu("6.8.5")
            host.nic("mlx5_0")
            self.expect_route("peermem", "p2pdma-off", "move-notify-off", host=host)

    def test_small_bar(self):
        self.host.good_amd()
        self.host.amd_gpu(bar=256 << 20)
        self.expect_route("staged", "vram-beyond-bar", NO_PEER)

    def test_intel_host_bridges(self):
        self.host.good_amd()
        self.host.intel(("00", 0x09A2))
        self.assertEqual(self.expect_route("dmabuf")["distance"], "host-bridge")
        self.host.intel(("00", 0x3E30))
        self.expect_route("staged", "pcie-path-refused", NO_PEER)

    def test_acs_on_a_shared_switch(self):
        self.host.kernel("6.16.3", p2pdma=True)
        self.host.intel(("00", 0x3E30))
        self.host.amd_gpu(path=f"{DOWNSTREAM[0]}/{GPU}")
        self.host.nic("mlx5_0", path=f"{DOWNSTREAM[1]}/{NIC}")
        for bridge in [SWITCH, *DOWNSTREAM]:
            self.host.write(f"sys/devices/{bridge}/config", bytes(64))  # all that a user may read
        self.assertEqual(self.expect_route("dmabuf", "pcie-path-unknown", "acs-unknown")["distance"], "switch")
        for bridge in [SWITCH, *DOWNSTREAM]:
            self.host.acs(bridge, 0x01)
        self.expect_route("dmabuf")
        self.host.acs(DOWNSTREAM[1], 0x1D)
        pair = self.expect_route("staged", "pcie-path-refused", NO_PEER)
        self.assertIn("'pci=disable_acs_redir=0000:02:01.0'", pair["reasons"][0]["fix"])
        self.host.cpu("AuthenticAMD", 23)
        self.expect_route("dmabuf", "acs-redirect")

    def test_chosen_is_not_cannot(self):
        self.host.good_amd()
        pair = self.expect_route("staged", "route-disabled", NO_PEER, UCX_SKUA_ROUTES="staged")
        self.assertEqual([reason["kind"] for reason in pair["reasons"]], ["chosen", "cannot"])
        self.expect_route("staged", "route-outranked", NO_PEER, UCX_SKUA_ROUTES="staged,dmabuf")


class NvidiaRoutes(Case):
    def setUp(self):
        super().setUp()
        self.host.kernel("6.1.0-37-amd64", p2pdma=False, move_notify=False)
        self.host.nic("mlx5_0")

    def test_kernel_options_do_not_matter(self):
        self.host.nvidia_gpu()
        self.host.pci("pci0000:00/0000:00:01.1/0000:03:00.1", 0x10DE, 0x22BA, 0x040300, "snd_hda_intel")
        self.expect_route("dmabuf", "gpu-attributes-unknown")
        self.assertEqual(len(self.judge()["gpus"]), 1)

    def test_closed_module(self):
        self.host.nvidia_gpu(CLOSED_MODULE)
        self.host.write("sys/kernel/mm/memory_peers/amdkfd/version", "1.0\n")
        self.expect_route("staged", "nvidia-closed-module", NO_PEER)
        for entry in ["module/nvidia_peermem", "module/nv_peer_mem", "kernel/mm/memory_peers/nv_mem", "memory_peers/nv_mem_nc"]:
            self.host.write(f"sys/{entry}/version", "1.0\n")
            self.expect_route("peermem", "nvidia-closed-module")
            self.host.place(f"sys/{entry}/version")

    def test_nouveau(self):
        self.host.nvidia_gpu(driver="nouveau")
        self.expect_route("staged", "gpu-wrong-driver")

    def test_small_bar_and_iommu(self):
        self.host.nvidia_gpu(bar=256 << 20)
        self.host.iommu(NIC_PATH, "DMA-FQ")
        self.expect_route("dmabuf", "gpu-attributes-unknown", "iommu-translated", "bar-small")
        self.host.iommu(NIC_PATH, "identity")
        self.expect_route("dmabuf", "gpu-attributes-unknown", "bar-small")

    def test_unlike_gpus_and_a_hidden_one(self):
        for bus in ["03", "04", "05"]:
            self.host.nvidia_gpu(path=f"pci0000:00/0000:00:01.1/0000:{bus}:00.0")
        devices = [{"name": "Big", "pci_address": GPU, "exports_dmabuf": True, "supports_rdma": True},
                   {"name": "Small", "pci_address": "0000:04:00.0", "exports_dmabuf": False, "supports_rdma": False}]
        self.host.answers(drivers=[{"vendor": "cuda", "devices": devices}])
        report = self.judge()
        self.assertEqual([(pair["route"], codes(pair["reasons"])) for pair in report["pairs"]],
                         [("dmabuf", []), ("staged", ["gpu-no-rdma"])])
        self.assertEqual(codes(report["problems"]), ["gpu-hidden"])
        self.assertEqual(skua_info("--root", self.host.root, "--require", "zero-copy").returncode, 1)

    def test_driver_that_does_not_answer(self):
        self.host.nvidia_gpu()
        self.host.answers(drivers=[{"vendor": "cuda", "error": "no NVIDIA driver"}])
        self.assertEqual(codes(self.judge()["problems"]), ["gpu-runtime-failed"])
        self.assertEqual(skua_info("--root", self.host.root, "--require", "zero-copy").returncode, 1)


class SecondGpus(Case):
    """Beside an NVIDIA GPU that takes dma-buf."""

    SECOND = "pci0000:00/0000:00:08.1/0000:c1:00.0"
    CUDA = {"vendor": "cuda", "devices": [{"name": "Big", "pci_address": GPU, "exports_dmabuf": True}]}

    def setUp(self):
        super().setUp()
        self.host.nic("mlx5_0")
        self.host.nvidia_gpu()

    def expect(self, status, problem, left_out):
        report = self.judge()
        self.assertEqual((codes(report["problems"]), report["gpus"][1]["left_out"]), ([problem], left_out))
        done = skua_info("--root", self.host.root, "--require", "zero-copy")
        self.assertEqual(done.returncode, status)
        return done.stdout

    def test_one_that_drives_the_screen(self):
        failed = {"vendor": "rocm", "error": "no runtime"}
        without_plugin = {"tls": "skua_cuda,skua_rc", "plugins": [{"name": "rocm"}]}
        self.host.amd_gpu(path=self.SECOND, bar=256 << 20)
        for answers in [{"drivers": [self.CUDA, failed]}, {"drivers": [self.CUDA], "ucx": without_plugin}]:
            self.host.answers(**answers)
            self.assertNotIn("ROCm", self.expect(0, "gpu-display-only", "display"))
        self.host.answers(drivers=[self.CUDA, failed])
        for accelerator in [0x120000, 0x038000]:
            self.host.amd_gpu(path=self.SECOND, kind=accelerator)
            self.assertIn("install ROCm", self.expect(1, "gpu-runtime-failed", None))

    def test_one_that_another_driver_holds(self):
        for driver in [None, "nouveau", "vfio-pci"]:
            self.host.nvidia_gpu(path=self.SECOND, driver=driver)
            for drivers in [[self.CUDA], []]:
                self.host.answers(drivers=drivers)
                text = self.expect(0, "gpu-wrong-driver", "other-driver")
                self.assertIn(f"bound to {driver or 'no driver'}", text)
                self.assertNotIn("VISIBLE_DEVICES", text)


class GpuToGpu(Case):
    UNSHARED = "memory-not-shareable"

    def gpus(self, count, apart=lambda device, peer: False, **answers):
        devices = [{"name": "Big", "pci_address": f"0000:1{index}:00.0"} for index in range(count)]
        access = [{"device": device, "peer": peer, "error": f"{device} lacks {peer}" * apart(device, peer)}
                  for device in range(count) for peer in range(count) if peer != device]
        amd = {"vendor": "rocm", "devices": [{"name": "Other", "pci_address": "0000:c1:00.0"}]}
        self.host.answers(drivers=[{"vendor": "cuda", "devices": devices, "peer_access": access}, amd][:1 + (count == 1)],
                          **answers)

    def test_each_kind_of_memory(self):
        self.gpus(2)
        relay = f"relay {self.UNSHARED}"
        self.assertEqual(gpu_routes(self.judge(), 1), {"device": "ipc", "vmm-fd": "ipc", "pool-fd": "ipc",
                                                       "vmm": relay, "pool": relay, "managed": relay})

    def test_peer_access_counts_both_ways(self):
        self.gpus(2, lambda device, peer: device == 1)
        report = self.judge()
        self.assertEqual(set(gpu_routes(report, 1).values()), {"staged no-peer-access"})
        self.assertEqual(gpu_routes(report, 2)["device"], "ipc")

    def test_two_vendors(self):
        self.gpus(1)
        report = self.judge()
        self.assertEqual(set(gpu_routes(report, 1).values()), {"staged two-vendors"})
        self.assertEqual(gpu_routes(report, 2), {"device": "ipc", "vmm": "ipc", "pool": "ipc"})

    def test_settings(self):
        self.host.nvidia_gpu()
        for routes, device, pool in [("staged", "staged route-disabled route-disabled", f"staged {self.UNSHARED} route-disabled"),
                                     ("relay,ipc", "relay route-outranked", f"relay {self.UNSHARED}"),
                                     ("ipc", "ipc", f"none {self.UNSHARED} route-disabled route-disabled")]:
            found = gpu_routes(self.judge(UCX_SKUA_ROUTES=routes))
            self.assertEqual((found["device"], found["pool"]), (device, pool))
        for ucx in [{"tls": "sm,skua_cuda"}, {"shm_devices": "other"}, {"modules": "^skuas*"}]:
            self.gpus(1, ucx=ucx)
            self.assertEqual(gpu_routes(self.judge())["device"], "none shm-not-selected")

    def test_trials_outrank_the_facts(self):
        for ipc, expected in [("verified", "ipc*"), ("refused", "relay* sharing-refused"), ("fault", "none intra-node-fault"),
                              ("undecided", "ipc trial-undecided")]:
            self.gpus(1, intra_node_trials=[{"vendor": "cuda", "peer_vendor": "cuda", "route": route, "outcome": outcome}
                                            for route, outcome in [("ipc", ipc), ("relay", "verified")]])
            found = gpu_routes(self.judge())
            self.assertEqual((found["device"], found["vmm-fd"]), (expected, "ipc"))

    def test_eight_gpus_in_two_islands_fit_the_screen(self):
        self.gpus(8, lambda device, peer: device // 4 != peer // 4)
        text = skua_info("--root", self.host.root).stdout
        self.assertRegex(text, r"0000:10:00.0 with 0000:14:00.0( +staged){6}\n(.*\n){7}8 more.*\nevery other pair +ipc")
        self.assertEqual(text.count("[no-peer-access]"), 1)
        self.assertEqual(skua_info("--root", self.host.root, "-v").stdout.count(" with itself "), 8)


class Trials(Case):
    def judge_trials(self, **by_route):
        self.host.nic("mlx5_0")
        self.host.nvidia_gpu()
        self.host.answers(drivers=[{"vendor": "cuda", "devices": [{"name": "Big", "pci_address": GPU}]}],
                          trials=[{"vendor": "cuda", "nic": "mlx5_0:1", "route": route} | trial
                                  for route, trial in by_route.items()])
        return skua_info("--root", self.host.root).stdout

    def test_the_header_shows_what_a_trial_has_used(self):
        text = self.judge_trials(dmabuf={"outcome": "refused", "errno": 95}, peermem={"outcome": "verified"})
        self.assertIn("peer memory yes (a trial)", text)
        self.assertIn("dma-buf export yes", self.judge_trials(dmabuf={"outcome": "verified"}))

    def test_peer_memory_is_no_cure_for_a_full_bar(self):
        text = self.judge_trials(dmabuf={"outcome": "refused", "errno": 12}, peermem={"outcome": "refused", "errno": 14})
        self.expect_route("staged", "bar-full")
        self.assertNotIn("modprobe", text)


class Nics(Case):
    def test_lists_mean_what_they_mean_to_ucx(self):
        for index in range(3):
            self.host.nic(f"rxe{index}", path=f"pci0000:00/0000:00:03.1/0000:4{index}:00.0")
        self.host.nvidia_gpu()
        for version, devices, chosen in [("1.22.0", "rxe*", ""), ("1.22.0", "rxe[1-3]", "12"), ("1.22.0", "^rxe[1-3]:1", "0"),
                                         ("1.22.0", "rxe0, rxe1", "0"), ("1.21.0", "rxe[1-3],rxe0", "0"),
                                         ("1.20.1", "rxe0,rxe1:1", "1"), ("1.20.1", "^rxe0:1", ""), ("1.20.1", "lo,all", "012")]:
            self.host.answers(ucx={"version": version, "net_devices": devices})
            pairs = report_of("--root", self.host.root)["pairs"]
            self.assertEqual("".join(pair["nic"][3] for pair in pairs if pair["route"] != "none"), chosen, devices)
        for settings, problems in [({"tls": "skua_*,self"}, ["tls-lacks-copy", "tls-lacks-rc"]),
                                   ({"tls": "\\skua_rc,skua_cuda"}, []), ({"tls": "^skua_*"}, []),
                                   ({"tls": "all,self"}, ["list-invalid"]),
                                   ({"acc_devices": "cuda0"}, ["copy-device-not-selected"])]:
            self.host.answers(ucx=settings)
            self.assertEqual(codes(report_of("--root", self.host.root)["problems"]), problems, settings)

    def test_gid_table_with_holes(self):
        self.host.nic("mlx5_0", {6: ("fe80::9", 1), 7: ("fe80::9", 2), 9: ("2001:db8::9", 2),
                                 10: ("::ffff:198.51.100.4", 1), 11: ("::ffff:198.51.100.4", 2)})
        self.assertEqual(self.judge()["nics"][0]["gid_index"], 11)

    def test_infiniband_with_two_ports(self):
        self.host.good_amd()
        gids = {0: ("fe80::2:c903:a:1", 1), 1: ("fe80::", None)}
        self.host.nic("mlx5_0", gids, layer="InfiniBand", state="2: INIT")
        self.host.nic("mlx5_0", gids, layer="InfiniBand", port=2)
        self.assertIn("opensm", self.expect_route("none", "port-down")["reasons"][0]["fix"])
        self.assertEqual([(nic["name"], nic["gid_index"]) for nic in self.judge()["nics"]],
                         [("mlx5_0:1", 0), ("mlx5_0:2", 0)])
        self.assertEqual(skua_info("--root", self.host.root, "--require", "zero-copy").returncode, 0)

    def test_empty_gid_table(self):
        self.host.good_amd()
        self.host.nic("mlx5_0", {})
        self.expect_route("none", "no-gid")

    def test_container_without_the_device_nodes(self):
        self.host.good_amd()
        self.host.answers(verbs={"nics": []})
        self.expect_route("none", "nic-inaccessible")

    def test_memlock(self):
        self.host.good_amd()
        for limit, capabilities, kinds in [(65536, 0, ["cannot"]), (8 << 20, 0, ["warning"]), (65536, 1 << 14, []),
                                           ("unlimited", 0, [])]:
            self.host.memlock(limit, capabilities)
            problems = self.judge()["problems"]
            self.assertEqual([(p["code"], p["kind"]) for p in problems], [("memlock-low", kind) for kind in kinds])

    def test_the_screen_names_whom_a_problem_concerns(self):
        self.host.kernel("6.8.0-60-generic", p2pdma=True)
        self.host.amd_gpu()
        self.host.nic("bnxt_re0")
        self.host.memlock(65536)
        text = skua_info("--root", self.host.root).stdout
        self.assertIn("GPUDirect RDMA is off", text)
        self.assertIn("fix: ulimit -l unlimited\n", text)
        self.assertNotIn("; for", text)
        self.host.nic("mlx5_0", path="pci0000:00/0000:00:04.1/0000:42:00.0")
        self.assertRegex(skua_info("--root", self.host.root).stdout, r"host memory;\s+for\s+bnxt_re0:1\n")

    def test_eight_gpus_and_eight_nics_fit_one_screen(self):
        self.host.kernel("6.8.0-60-generic", p2pdma=True)
        for i in range(8):
            switch = f"pci0000:{i}0/0000:{i}0:01.0/0000:{i}1:00.0"
            self.host.nvidia_gpu(path=f"{switch}/0000:{i}2:00.0/0000:{i}3:00.0", numa=i // 4)
            self.host.nic(f"mlx5_{i}", path=f"{switch}/0000:{i}2:01.0/0000:{i}4:00.0", numa=i // 4)
        distances = [pair["distance"] for pair in self.judge()["pairs"][:8]]
        self.assertEqual(distances, ["switch"] + ["numa-node"] * 3 + ["across-numa"] * 4)
        text = skua_info("--root", self.host.root).stdout
        self.assertRegex(text, r"0000:13:00.0 +Di NODE +Di PIX +Di NODE +Di NODE +Di SYS")
        self.assertIn("GPUDirect RDMA is available on 8 of 8 GPUs", text)
        self.assertLessEqual(len(text.splitlines()), 30)
        self.assertLessEqual(max(map(len, text.splitlines())), 100)
