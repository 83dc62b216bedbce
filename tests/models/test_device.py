import math

import pytest
import torch

from buzzasr import BuzzError
from buzzasr.models import host
from buzzasr.models.device import Hardware, _probe_cuda_device

MIB = 2**20
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write_files(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(host, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(host, "MOUNT_DIRECTORY", tmp_path)
    return write_files


MEMORY_LIMITS = {
    "v2 container": ("0::/", {"memory.max": 100 * MIB, "memory.current": 40 * MIB}),
    "v2 with page cache": (
        "0::/",
        {
            "memory.max": 100 * MIB,
            "memory.current": 95 * MIB,
            "memory.stat": f"anon {40 * MIB}\nactive_file {5 * MIB}\ninactive_file {50 * MIB}",
        },
    ),
    "v2 job whose limit is on an ancestor": (
        "0::/job/step",
        {
            "job/memory.max": 100 * MIB,
            "job/memory.current": 40 * MIB,
            "job/step/memory.max": "max",
            "job/step/memory.current": MIB,
        },
    ),
    "v1 container that mounts only its own cgroup": (
        "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/",
        {
            "memory/memory.limit_in_bytes": 100 * MIB,
            "memory/memory.usage_in_bytes": 90 * MIB,
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {50 * MIB}",
        },
    ),
    "v1 job": (
        "4:memory:/slurm/job",
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.usage_in_bytes": 900 * MIB,
            "memory/slurm/job/memory.limit_in_bytes": 100 * MIB,
            "memory/slurm/job/memory.usage_in_bytes": 40 * MIB,
        },
    ),
}


@pytest.mark.parametrize("layout", MEMORY_LIMITS)
def test_free_memory_respects_a_cgroup_limit(write_cgroups, layout):
    write_cgroups(*MEMORY_LIMITS[layout])
    assert Hardware.detect("cpu").get_free_memory() == 60 * MIB


@pytest.mark.usefixtures("write_cgroups")
def test_a_system_without_cgroups_has_no_limits():
    assert host.get_memory_headroom() == math.inf
    assert host.get_cpu_quota() == math.inf


def test_training_is_rejected_if_it_would_exceed_the_memory_limit(write_cgroups, train_random_model):
    write_cgroups("0::/", {"memory.max": 100 * MIB, "memory.current": 99 * MIB})
    with pytest.raises(BuzzError, match=r"has 0\.0 GB free"):
        train_random_model()


@pytest.mark.parametrize(
    ("membership", "files", "omp_num_threads", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, None, [2]),
        ("0::/", {"cpu.max": "50000 100000"}, None, [1]),
        ("0::/", {"cpu.max": "150000 100000"}, "64", []),
        ("0::/", {"cpu.max": "max 100000"}, None, []),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, None, [4]),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None, []),
    ],
)
def test_threads_follow_the_cpu_quota(write_cgroups, monkeypatch, membership, files, omp_num_threads, expected):
    thread_counts = []
    write_cgroups(membership, files)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if omp_num_threads:
        monkeypatch.setenv("OMP_NUM_THREADS", omp_num_threads)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    Hardware.detect("cpu")
    assert thread_counts == expected


@pytest.fixture
def _gpu_without_kernels(monkeypatch):
    def launch_kernel(*_, **__):
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device\nSearch")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1080")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    monkeypatch.setattr(torch, "ones", launch_kernel)
    _probe_cuda_device.cache_clear()
    yield
    _probe_cuda_device.cache_clear()


@pytest.mark.usefixtures("_gpu_without_kernels")
@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_a_requested_gpu_without_kernels_is_rejected(name):
    with pytest.raises(BuzzError, match=r"GTX 1080, which is sm_61 .* built for sm_75, sm_90\. .* --device cpu"):
        Hardware.detect(name)


@pytest.mark.usefixtures("_gpu_without_kernels")
def test_auto_skips_a_gpu_without_kernels(get_log_text):
    assert Hardware.detect("auto").device.type == "cpu"
    assert "cannot run on GTX 1080" in get_log_text()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
def test_free_memory_respects_the_cuda_memory_fraction():
    torch.cuda.set_per_process_memory_fraction(0.01)
    try:
        free_bytes = Hardware.detect("cuda").get_free_memory()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert free_bytes + torch.cuda.memory_allocated() == pytest.approx(0.01 * torch.cuda.mem_get_info()[1], abs=1)
