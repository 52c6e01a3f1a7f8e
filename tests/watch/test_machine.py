import sys
from types import SimpleNamespace

import pytest
import torch

import nbgpu
from nbgpu._machine import gpus, host
from nbgpu._show.chart import describe_chart
from nbgpu._show.machine import machine_text
from nbgpu._show.report import describe_run, headline
from tests.watch.parts import Clock, FakeNvml, QueuedDevice, card, loader_of, recorded


def record_on(monkeypatch, *cards):
    nvml, clock = FakeNvml(*cards), Clock()
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with recorded(clock=clock, device=QueuedDevice(clock)) as result:
        for _ in loader_of():
            clock.sleep(1)
    assert nvml.open == 0
    return result[0]


def test_the_card_in_use_is_matched_by_uuid(monkeypatch):
    recording = record_on(monkeypatch, card("ffff-bbbb", 90), card("0000-aaaa", 12, bits=0x21))
    assert [(gpu.used, gpu.throttle_reasons) for gpu in recording.gpus] == [
        (False, []),
        (True, ["heat"]),
    ]
    assert recording.gpu_utilization == pytest.approx(0.12)
    assert "GPU 12% busy" in headline(recording)
    labels = [series.label for series in describe_chart(recording).panels[0].series]
    assert labels == ["Data wait", "GPU 0 busy", "GPU 1 busy", "CPU"]


def test_an_imbalance_between_cards_in_use_is_in_the_headline(monkeypatch):
    recording = record_on(monkeypatch, card("ffff-bbbb", 35), card("0000-aaaa", 80))
    recording.gpus[0].used = True
    assert "2 GPUs 35% to 80% busy (uneven)" in headline(recording)


def test_a_refused_metric_is_unknown_and_the_rest_is_shown(monkeypatch):
    recording = record_on(monkeypatch, card("0000-aaaa", busy=None))
    assert recording.gpu_utilization is None
    assert recording.gpus[0].memory_peak == 2e9
    assert "GPU utilization unknown" in headline(recording)
    assert "NVML gives no utilization" in describe_run(recording, []).details
    shares, _, memory = describe_chart(recording).panels
    assert not any("GPU" in series.label for series in shares.series)
    assert memory.series[0].label == "GPU: 2 GB"


@pytest.mark.parametrize(
    ("driver", "words"), [("missing", "no NVIDIA driver"), (".", "pip install nvidia-ml-py")]
)
def test_without_nvml_it_says_so(monkeypatch, tmp_path, driver, words):
    monkeypatch.setattr(gpus, "DRIVER_FILES", [tmp_path / driver])
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with nbgpu.watch(show=False) as run:
        list(loader_of())
    assert (run.gpus, run.gpu_utilization) == ([], None)
    assert "no GPU" in repr(run)
    assert words in machine_text()


def test_the_machine_report_names_what_is_wrong(monkeypatch):
    cards = card("a", 3, capability=(6, 0)), card("b", None)
    monkeypatch.setitem(sys.modules, "pynvml", FakeNvml(*cards))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: "sm_75 compute_90", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    text = machine_text()
    assert "Tesla T4, 13 GB of 15 GB free, 3% busy" in text
    assert "no kernels for compute capability 6.0" in text
    assert "GPU 1 is hidden" in text


@pytest.mark.parametrize(
    ("setting", "visible"),
    [("1", True), ("0", False), ("", False), ("-1,1", False), ("GPU-ab", True), ("0, 1", True)],
)
def test_cuda_visible_devices(monkeypatch, setting, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert gpus._visible(1, "GPU-abcd") is visible


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/cpu.max": "100000 100000",
                "pod/box/cpu.max": "max 100000",
                "pod/box/memory.max": "1000000000",
                "pod/box/memory.current": "900000000",
                "pod/box/memory.stat": "active_file 100000000\ninactive_file 400000000",
            },
        ),
        (
            "4:memory:/not/mounted\n2:cpu,cpuacct:/not/mounted",
            {
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000000000",
                "memory/memory.usage_in_bytes": "900000000",
                "memory/memory.stat": "inactive_file 7\ntotal_inactive_file 500000000",
            },
        ),
    ],
)
def test_the_containers_limits_bind(tmp_path, monkeypatch, own, files):
    for name, text in {**files, "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    assert host.usable_cores() == 1
    assert host.ram() == host.Space(used=400_000_000, total=1_000_000_000)


@pytest.mark.parametrize("is_mounted", [True, False])
def test_on_colab_the_kernels_group_is_outside_the_containers(tmp_path, monkeypatch, is_mounted):
    mounts = [f"1 0 0:26 / {tmp_path}/box ro,nosuid - cgroup2 cgroup rw"]
    if is_mounted:
        mounts.append(f"2 0 0:26 /../.. {tmp_path}/colab rw shared:4 - cgroup2 cgroup rw")
    files = {
        "own": "0::/../../jupyter-children",
        "mounts": "\n".join(mounts),
        "box/cpu.stat": "usage_usec 1",
        "colab/jupyter-children/cpu.stat": "usage_usec 2",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, path in {"CGROUP": "box", "OWN_CGROUPS": "own", "MOUNTS": "mounts"}.items():
        monkeypatch.setattr(host, name, tmp_path / path)
    monkeypatch.setattr(host.psutil, "cpu_times", lambda: SimpleNamespace(user=5, system=2))
    assert host.Load().cpu_seconds() == (2e-6 if is_mounted else 7)


@pytest.mark.parametrize("kind", ["mps", "xpu"])
@pytest.mark.parametrize(("nbytes", "words"), [(0, "GPU not used"), (64, "utilization unknown")])
def test_a_gpu_that_is_not_nvidias_is_not_called_no_gpu(monkeypatch, kind, nbytes, words):
    held = [nbytes]
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: kind == "mps")
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: held[0])
    monkeypatch.setattr(torch.xpu, "is_initialized", lambda: kind == "xpu")
    monkeypatch.setattr(torch.xpu, "memory_allocated", lambda: held[0])
    with nbgpu.watch(show=False) as run:
        list(loader_of())
        held[0] = 0  # the function that trained has returned
    assert words in repr(run)
    assert "NVIDIA" not in repr(run)
    assert "none" not in machine_text()
