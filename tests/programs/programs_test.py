"""The peerlane program and the examples, as a user runs them.

PEERLANE_BUILD names the build folder, and PEERLANE_SIM the simulated driver, if there is one.
"""

import json
import os
import random
import re
import struct
import subprocess
import tempfile
import textwrap
import unittest
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from faulty_link import faulty_link

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["PEERLANE_BUILD"])
SIM = Path(os.environ["PEERLANE_SIM"]) if os.environ.get("PEERLANE_SIM") else None
UPPER = ROOT / "tools/examples/pipeline/upper.cu"
ROW_KEYS = {"case", "bytes", "route", "p50_us", "p99_us", "baseline", "baseline_us", "wrong_bytes"}
NVTX_RECORDER = BUILD / "tests/support/libnvtx_recorder.so"
needs_sim = unittest.skipUnless(SIM, "the simulated driver needs the CUDA headers")


def run(program, *arguments, gpus=0, status=0, stdin=None, log=False, **variables):
    env = dict(os.environ, CUDA_VISIBLE_DEVICES="", PEERLANE_CACHE_DIR=str(BUILD / "tests/cache"))
    env.update(variables, PEERLANE_NCCL="none")
    if gpus:
        env.update(
            LD_LIBRARY_PATH=str(SIM.parent), PEERLANE_NVRTC=str(SIM), PEERLANE_SIM_GPUS=str(gpus)
        )
    command = [BUILD / program, *arguments]
    result = subprocess.run(command, env=env, capture_output=True, input=stdin, timeout=300)
    assert result.returncode == status, (command, result)
    return (result.stdout if status == 0 and not log else result.stderr).decode()


def bench(*arguments, gpus=0):
    return json.loads(run("peerlane", "bench", *arguments, "--seconds=0", "--json", gpus=gpus))


class Devices(unittest.TestCase):
    def test_without_a_gpu_it_says_why(self):
        self.assertRegex(run("peerlane", "devices"), "Using host,host .*no GPU.*(driver|Toolkit)")

    @needs_sim
    def test_every_pair_has_a_route_and_a_reason(self):
        found = json.loads(run("peerlane", "devices", "--json", gpus=3))
        self.assertEqual(
            [d["name"] for d in found["devices"]], ["cuda:0", "cuda:1", "cuda:2", "host"]
        )
        self.assertEqual([r["route"] for r in found["routes"]], ["direct"] * 6)
        self.assertIn("probe", found["routes"][0]["reason"])

    @needs_sim
    def test_links_numa_nodes_and_adapters(self):
        switch = "sys/devices/pci5100:10/5100:10:01.0/5100:11:00.0"
        places = {
            f"{switch}/5100:12:00.0/5100:00:00.0": 0,
            f"{switch}/5100:12:01.0/5100:20:00.0": 0,
            "sys/devices/pci5100:80/5100:80:01.0/5100:01:00.0": 1,
        }
        files = {f"{place}/numa_node": node for place, node in places.items()} | {
            "sys/devices/system/node/online": "0-1",
            "sys/devices/system/node/node0/cpulist": "0-3,8",
            "sys/devices/system/node/node1/cpulist": "4-7",
            "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE",
            "sys/class/infiniband/mlx5_0/ports/1/link_layer": "InfiniBand",
            "sys/class/infiniband/mlx5_0/ports/1/rate": "400 Gb/sec (4X NDR)",
        }
        with tempfile.TemporaryDirectory() as root:
            for name, text in files.items():
                Path(root, name).parent.mkdir(parents=True, exist_ok=True)
                Path(root, name).write_text(f"{text}\n")
            pci = Path(root, "sys/bus/pci/devices")
            pci.mkdir(parents=True)
            for place in places:
                (pci / Path(place).name).symlink_to(Path(root, place))
            Path(root, "sys/class/infiniband/mlx5_0/device").symlink_to(pci / "5100:20:00.0")
            text = run("peerlane", "devices", gpus=2, PEERLANE_TOPOLOGY_ROOT=root)
            found = json.loads(
                run("peerlane", "devices", "--json", gpus=2, PEERLANE_TOPOLOGY_ROOT=root)
            )
        self.assertEqual(
            [(d["pci_address"], d["numa_node"]) for d in found["devices"] + found["adapters"]],
            [("5100:00:00.0", 0), ("5100:01:00.0", 1), (None, None), ("5100:20:00.0", 0)],
        )
        self.assertEqual([node["cpus"] for node in found["numa_nodes"]], ["0-3,8", "4-7"])
        self.assertIn({"from": "cuda:0", "to": "mlx5_0", "distance": "PIX"}, found["links"])
        self.assertRegex(text, r"link +cuda:0 +cuda:1 +mlx5_0 *\ncuda:0 +- +SYS +PIX *\n")
        self.assertIn("port 1 ACTIVE, InfiniBand, 400 Gb/s; this process cannot open it", text)

    def test_exit_status(self):
        self.assertIn("cuda:N", run("peerlane", "devices", "--devices", "gpu0", status=2))
        self.assertIn("cuda:0", run("peerlane", "devices", "--devices", "cuda:0", status=1))
        run("peerlane", status=2)
        run("peerlane", "devices", "--devices", "host,,host", status=2)
        for command in ([], ["devices"], ["bench"], ["serve"], ["status"], ["selftest"]):
            self.assertIn("Examples:", run("peerlane", *command, "--help"))


class Selftest(unittest.TestCase):
    def results(self, **options):
        report = json.loads(run("peerlane", "selftest", "--json", UCX_NET_DEVICES="lo", **options))
        return {(row["check"], row["from"], row["to"]): row["result"] for row in report["checks"]}

    @needs_sim
    def test_every_pair_on_every_route(self):
        results = self.results(gpus=2, PEERLANE_UCX="none")
        self.assertEqual(len(results), 2 + 5 * 4)
        for (check, *_), result in results.items():
            self.assertEqual(result, "absent" if check == "ucx" else "passed", check)

    def test_a_failure_is_the_exit_status(self):
        broken = dict(
            PEERLANE_HOST_CXX="false", PEERLANE_UCX="none", PEERLANE_CACHE_DIR="/dev/null"
        )
        run("peerlane", "selftest", "--devices=host", status=1, **broken)

    def test_two_ends_need_one_secret_and_both_hear_of_a_wrong_byte(self):
        secret = dict(PEERLANE_SECRET="of the two machines", PEERLANE_UCX="none")
        start = partial(
            subprocess.Popen,
            env=os.environ | secret | {"CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        selftest = [BUILD / "peerlane", "selftest", "--json"]
        with start([*selftest, "--listen=tcp://127.0.0.1:0"]) as listener:
            try:
                command = listener.stderr.readline().partition("run: ")[2].split()
                self.assertIn("PEERLANE_SECRET", run(*command, status=2, PEERLANE_SECRET=""))
                self.assertIn("secrets differ", run(*command, status=1, PEERLANE_SECRET="other"))
                self.assertIn("--tls to both", run(*command, "--tls", status=1, **secret))
                with faulty_link(command[-1]) as address, start([*selftest, address]) as caller:
                    ends = (caller, listener)
                    checks = [json.loads(end.communicate(timeout=200)[0])["checks"] for end in ends]
            finally:
                listener.kill()
        self.assertEqual([end.returncode for end in ends], [1, 1])
        self.assertEqual(checks[0], checks[1])
        rows = {(row["check"], row["from"].split()[0]): row for row in checks[0]}
        self.assertIn("WRONG BYTES", rows.pop(("tcp", "caller"))["detail"])
        self.assertEqual(len(rows), 7)
        for (check, _), row in rows.items():
            self.assertEqual(row["result"], "absent" if check == "ucx" else "passed")
            if check in ("ipc", "tcp"):
                self.assertTrue(row["latency_us"] > 0 and row["gigabytes_per_second"] > 0)

    def test_an_end_that_nobody_meets_says_what_to_do(self):
        with tempfile.TemporaryDirectory() as folder:
            error = run("peerlane", "selftest", f"unix:{folder}/a", "--wait=1", status=1)
        self.assertIn("start `peerlane selftest --listen` there", error)
        self.assertIn("tcp://", run("peerlane", "selftest", "node1:7000", status=2))
        self.assertIn("two machines", run("peerlane", "selftest", "--tls", status=2))
        self.assertIn("empty", run("peerlane", "selftest", "", status=2))
        self.assertIn("empty", run("peerlane", "selftest", "--listen", "", status=2))


class Bench(unittest.TestCase):
    def check_rows(self, rows):
        for row in rows:
            self.assertLessEqual(ROW_KEYS, row.keys())
            self.assertEqual(row["wrong_bytes"], 0)
            self.assertTrue(0 < row["p50_us"] <= row["p99_us"] and row["baseline_us"] > 0)

    def test_transfer_on_host(self):
        rows = bench("transfer", "--sizes", "1001, 4kib:100K")["results"]
        self.assertEqual([row["bytes"] for row in rows], [1001, 4096, 16384, 65536, 102400])
        self.assertEqual({(row["route"], row["baseline"]) for row in rows}, {("direct", "memcpy")})
        self.check_rows(rows)

    def test_views_and_floods(self):
        for gpus in (0, 2) if SIM else (0,):
            rows = [
                row
                for case, sizes in [("small", "100"), ("blocks", "64"), ("strided", "1000")]
                for row in bench(case, "--sizes", sizes, gpus=gpus)["results"]
            ]
            self.assertEqual(
                [row["case"] for row in rows],
                ["small", "small_held", "blocks", "blocks_fresh", "strided", "strided_both"],
            )
            self.assertEqual((rows[2]["mover"], rows[2]["bytes"]), ("kernel", 8192 * 64))
            self.check_rows(rows)
        self.assertEqual(
            bench("blocks", "--sizes=16", "--copy-sms=0")["results"][0]["mover"], "batch"
        )

    def test_two_processes(self):
        for case, size in [("transfer", "3M"), ("small", "100"), ("plan", "64"), ("blocks", "64")]:
            rows = bench(case, "--sizes", size, "--processes=2", "--route=tcp")["results"]
            self.assertEqual([(row["case"], row["route"]) for row in rows], [(case, "tcp")])
            self.assertIn("loopback", rows[0]["link"])
            for options in ([], ["--wrapped"]):
                rows = bench(case, "--sizes", size, "--processes=2", *options)["results"]
                self.assertEqual([(row["route"], row["wrong_bytes"]) for row in rows], [("ipc", 0)])
            self.check_rows(rows)
        self.assertEqual(list(Path("/dev/shm").glob("peerlane*")), [])
        for options in (["launch", "--processes=2"], ["transfer", "--listen=tcp://127.0.0.1:0"]):
            run("peerlane", "bench", *options, status=2)

    @needs_sim
    def test_two_processes_that_cannot_pull_are_compared_with_sockets(self):
        options = ("transfer", "--sizes=1M", "--processes=2", "--devices=cuda:0,host")
        (row,) = bench(*options, gpus=1)["results"]
        self.assertEqual((row["route"], row["baseline"]), ("ipc", "bare loopback sockets"))
        self.check_rows([row])

    def test_listen_and_connect(self):
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            other = pool.submit(run, "peerlane", "bench", "transfer", f"--connect=unix:{folder}/a")
            self.check_rows(bench("transfer", "--sizes=1M", f"--listen=unix:{folder}/a")["results"])
            other.result()

    def test_pending_and_overlap(self):
        rows = bench("pending")["results"] + bench("overlap", "--sizes=64K")["results"]
        self.assertEqual(
            [row["case"] for row in rows], ["pending", "pieces", "overlap", "overlap_rows"]
        )
        self.check_rows(rows)

    @needs_sim
    def test_the_matrix_has_every_pair(self):
        devices = "--devices=cuda:0,cuda:1,host"
        rows = bench("matrix", "--sizes=4K", devices, gpus=2)["results"]
        self.assertEqual([row["case"] for row in rows], ["one_way"] * 6 + ["both_ways"] * 3)
        self.assertEqual(len({(row["from"], row["to"]) for row in rows}), 6)
        self.check_rows(rows)
        text = run("peerlane", "bench", "matrix", "--sizes=4K", "--seconds=0")
        self.assertRegex(text, r"\n +0 +- +[0-9.]+\n +1 +[0-9.]+ +-\n")

    def test_a_burst_may_have_any_length(self):
        for processes in (1, 2):
            rows = bench("small", "--sizes=4K", "--burst=3", f"--processes={processes}")["results"]
            self.check_rows(rows)
        too_long = ["small", "--sizes=1T", "--burst=200000"]
        self.assertIn("no room", run("peerlane", "bench", *too_long, status=1))

    def test_a_plot_has_a_curve_for_peerlane_and_one_for_its_baseline(self):
        with tempfile.TemporaryDirectory() as folder:
            bench("transfer", "--sizes=4K:64K", f"--plot={folder}/a.svg")
            curves = ElementTree.parse(f"{folder}/a.svg").findall("{*}polyline")
            self.assertEqual([len(curve.get("points").split()) for curve in curves], [3, 3])
            for path in ("absent/a.svg", "notes.txt"):
                run("peerlane", "bench", "transfer", f"--plot={folder}/{path}", status=2)

    def test_launch_on_host(self):
        rows = bench("launch")["results"]
        self.assertEqual([row["case"] for row in rows], ["launch", "launch_call", "launch_wait"])
        self.check_rows(rows)

    def test_plans(self):
        rows = bench("plan", "--sizes=100")["results"]
        self.assertEqual(
            [row["case"] for row in rows], ["plan", "plan_steps", "plan_call", "plan_call_large"]
        )
        self.check_rows(rows)

    def test_node(self):
        rows = bench("node", "--sizes=9M")["results"]
        self.assertEqual(
            [row["case"].removeprefix("node_") for row in rows],
            ["launch", "launch_wait", "write", "read", "100_clients"],
        )
        self.check_rows(rows)

    def test_kernels(self):
        rows = bench("kernels", "--sizes=2M")["results"]
        self.assertLessEqual(
            {"gelu", "sum_axis0", "softmax", "transpose"}, {row["case"] for row in rows}
        )
        self.check_rows(rows)

    def test_memory_and_compile(self):
        for gpus in (0, 1) if SIM else (0,):
            rows = (
                bench("memory", "--sizes=9M", gpus=gpus)["results"]
                + bench("compile", gpus=gpus)["results"]
            )
            self.assertEqual([row["case"] for row in rows], ["allocate", "write", "cache_hit"])
            self.check_rows(rows)

    @needs_sim
    def test_each_gpu_baseline(self):
        for options, baseline in [
            ([], "fenced copy"),
            (["--route=staged"], "pinned host-to-device"),
            (["--devices=cuda:1,host"], "pinned device-to-host"),
        ]:
            rows = bench("transfer", "--sizes=1001", *options, gpus=2)["results"]
            self.assertEqual(rows[0]["baseline"], baseline)
            self.check_rows(rows)
        self.check_rows(bench("launch", gpus=2)["results"])

    @needs_sim
    def test_a_same_gpu_figure_is_labelled(self):
        text = run("peerlane", "bench", "transfer", "--sizes=4K", "--seconds=0", gpus=1)
        self.assertIn("cuda:0,cuda:0 (the one GPU, twice)", text)
        self.assertIn("same GPU", text)
        self.assertIn("same GPU", bench("transfer", "--sizes=4K", gpus=1)["results"][0]["link"])

    def test_bad_options(self):
        for sizes in [
            "",
            "0",
            "-1",
            "4X",
            "1.5",
            "4K,",
            "1M:4K",
            "4K:",
            "99999999999999999999",
            "2000T",
        ]:
            run("peerlane", "bench", "transfer", "--sizes", sizes, status=2)
        for options in (
            ["nothing"],
            ["launch", "--sizes=4K"],
            ["launch", "--seconds=nan"],
            ["launch", "--burst=5"],
            ["small", "--burst=0"],
        ):
            run("peerlane", "bench", *options, status=2)
        self.assertIn("no room", run("peerlane", "bench", "transfer", "--sizes=1000T", status=1))


class Docs(unittest.TestCase):
    def test_all_code_of_the_readme_is_code_that_runs(self):
        blocks = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
        self.assertEqual([language for language, _ in blocks], ["sh", "cpp"])
        head, body = blocks[1][1].split("\n\n", 1)
        source = (ROOT / "tools/examples/hello/main.cpp").read_text()
        self.assertLessEqual(set(head.splitlines()), set(source.splitlines()))
        self.assertIn(textwrap.indent(body, "  "), source)
        self.assertIn("are right", run("examples/hello"))
        for command in blocks[0][1].splitlines():
            self.assertTrue(os.access(ROOT / command.split()[0], os.X_OK), command)

    def test_each_link_has_its_file_and_its_heading(self):
        def prose(page):
            return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)

        def anchors(page):
            headings = re.findall(r"^#+ (.*)", prose(page).lower(), re.MULTILINE)
            return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]

        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
            for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
                with self.subTest(page=page.name, path=path):
                    target = page.parent / path if path else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target))

    def test_the_readme_leads_to_every_page(self):
        linked = re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text())
        self.assertEqual(set(linked), {page.name for page in ROOT.glob("docs/*.md")})


class Examples(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def file(self, name, contents):
        (self.folder / name).write_bytes(contents)
        return self.folder / name

    @unittest.skipUnless(NVTX_RECORDER.exists(), "NVTX's headers are missing")
    def test_a_profiler_sees_launches_and_transfers(self):
        for devices in (["host", "host"], ["cuda:0", "host"]):
            log = run(
                "examples/hello", *devices, gpus=1, log=True, NVTX_INJECTION64_PATH=NVTX_RECORDER
            )
            self.assertEqual(log.count("range in peerlane: launch of scale"), 2)
            self.assertEqual(log.count("range in peerlane: send 7"), 1)
            self.assertEqual(log.count("range in"), log.count("range ended"))

    def test_several_devices_give_the_result_of_one(self):
        for name in ("stencil", "kv_cache", "all_reduce"):
            self.assertIn("matches", run(f"examples/{name}", "host", "host", "host"))
            if SIM:
                self.assertIn("On 4 devices, the result matches", run(f"examples/{name}", gpus=4))

    def test_files_of_any_size(self):
        for size in (0, 1, 4095, 4096, 100_001):
            data = random.Random(size).randbytes(size)
            path = self.file("a b.bin", data)
            run("examples/pipeline", path, UPPER, path, "--chunk=4K", "--devices=host,host,host")
            self.assertEqual(path.read_bytes(), data.upper())

    def test_pipes(self):
        self.assertEqual(
            run("examples/pipeline", "/dev/stdin", UPPER, "/dev/stdout", stdin=b"abc"), "ABC"
        )

    @needs_sim
    def test_a_typed_kernel_on_gpus(self):
        kernel = self.file(
            "twice.cu",
            b"\xef\xbb\xbf__global__ void twice(float* x, size_t n) {\r\n"
            b"size_t i = blockIdx.x * 256 + threadIdx.x; if (i < n) x[i] *= 2; }",
        )
        path = self.file("data", struct.pack("5000f", *range(5000)))
        run(
            "examples/pipeline",
            path,
            kernel,
            path,
            "--entry=twice",
            "--element-bytes=4",
            "--chunk=1001",
            gpus=2,
        )
        self.assertEqual(struct.unpack("5000f", path.read_bytes()), tuple(range(0, 10000, 2)))

    def test_a_failure_loses_nothing(self):
        data, out = self.file("in", b"abc"), self.file("out", b"precious")
        broken = self.file("broken.cu", b"\n__global__ void transform() { oops; }")
        wide = self.file("wide.cu", b"__global__ void transform(short*, size_t) {}")
        for arguments, words in [
            ([self.folder / "absent", UPPER, out], "absent"),
            ([self.folder, UPPER, out], "directory"),
            ([data, broken, out], "broken.cu:2"),
            ([data, wide, out], "--element-bytes"),
            ([data, wide, out, "--element-bytes=2"], "3 bytes"),
            ([data, UPPER, "/dev/full"], "No space"),
        ]:
            self.assertIn(words, run("examples/pipeline", *arguments, status=1))
        self.assertEqual(out.read_bytes(), b"precious")
        self.assertEqual(len(list(self.folder.iterdir())), 4)
