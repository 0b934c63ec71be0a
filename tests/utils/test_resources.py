"""Test resource limits with mock /proc and cgroup files, on a mock host with 64 CPUs and 256 GiB."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from visionkit.models.runtime.micro_batching import estimate_micro_batch_size
from visionkit.utils import resources
from visionkit.utils.resources import get_memory_limit, get_thread_count

GIB = 2**30
V1_UNLIMITED = 9223372036854771712


@pytest.fixture(autouse=True)
def _mock_host(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("SLURM_") or "THREADS" in name:
            monkeypatch.delenv(name)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GIB))
    monkeypatch.setattr(resources, "_PROC_DIRECTORY", tmp_path)


def write_cgroups(directory, membership, mounts, files):
    """Write mock cgroup files. `mounts` lists each hierarchy's root, mount point, filesystem and options."""
    lines = ["22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]
    for root, name, filesystem, options in mounts:
        mount_point = (directory / name).as_posix().replace(" ", r"\040")
        lines.append(f"30 22 0:26 {root} {mount_point} rw shared:4 - {filesystem} cgroup {options}")
    for name, content in {"cgroup": membership, "mountinfo": "\n".join(lines), **files}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{content}\n", newline="\n")


V2_MOUNTS = [("/", "v 2", "cgroup2", "rw")]
CGROUP_CASES = {
    "v2 container": ("0::/", V2_MOUNTS, {"v 2/cpu.max": "150000 100000", "v 2/memory.max": 4 * GIB}, 2, 4),
    "v2 unlimited": ("0::/", V2_MOUNTS, {"v 2/cpu.max": "max 100000", "v 2/memory.max": "max"}, 64, 256),
    "v2 nested": (
        "0::/job/step/task",
        V2_MOUNTS,
        {
            "v 2/job/cpu.max": "300000 100000",
            "v 2/job/memory.max": 16 * GIB,
            "v 2/job/step/memory.high": 8 * GIB,
            "v 2/job/step/task/cpu.max": "800000 100000",
            "v 2/job/step/task/memory.max": "max",
            "v 2/other_job/memory.max": GIB,
        },
        3,
        8,
    ),
    "v1 container": (
        "4:memory:/docker/a\n3:cpuset:/other\n2:cpu,cpuacct:/docker/a",
        [
            ("/docker/a", "memory", "cgroup", "rw,memory"),
            ("/docker/a", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ],
        {
            "cpu/cpu.cfs_quota_us": 50000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {2 * GIB}",
        },
        1,
        2,
    ),
    "v1 nested with v2": (
        "4:memory:/slurm/job/step\n2:cpu:/\n0::/",
        [("/", "memory", "cgroup", "rw,memory"), ("/", "cpu", "cgroup", "rw,cpu"), *V2_MOUNTS],
        {
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/slurm/job/memory.limit_in_bytes": 6 * GIB,
            "memory/slurm/job/step/memory.limit_in_bytes": V1_UNLIMITED,
        },
        64,
        6,
    ),
}


@pytest.mark.parametrize("case", CGROUP_CASES)
def test_resource_limits_respect_cgroups(tmp_path, case):
    membership, mounts, files, thread_count, gibibytes = CGROUP_CASES[case]
    write_cgroups(tmp_path, membership, mounts, files)
    assert (get_thread_count(), get_memory_limit()) == (thread_count, gibibytes * GIB)


@pytest.mark.parametrize(
    ("environment", "thread_count", "gibibytes"),
    [
        ({}, 64, 256),
        ({"SLURM_CPUS_PER_TASK": 4, "SLURM_CPUS_ON_NODE": 8, "SLURM_MEM_PER_CPU": 2048}, 4, 16),
        ({"SLURM_CPUS_ON_NODE": 8, "SLURM_MEM_PER_NODE": 4096}, 8, 4),
        ({"SLURM_GPUS_ON_NODE": 2, "SLURM_MEM_PER_GPU": 3072}, 64, 6),
        ({"SLURM_CPUS_ON_NODE": 128, "SLURM_MEM_PER_NODE": 0}, 64, 256),
        ({"SLURM_CPUS_PER_TASK": 4, "OMP_NUM_THREADS": "6,1"}, 6, 256),
        ({"SLURM_CPUS_PER_TASK": 4, "OMP_NUM_THREADS": ""}, 4, 256),
    ],
)
def test_resource_limits_respect_environment_variables(monkeypatch, environment, thread_count, gibibytes):
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    assert (get_thread_count(), get_memory_limit()) == (thread_count, gibibytes * GIB)


def test_ulimit_lowers_memory_limit(tmp_path):
    (tmp_path / "limits").write_text(
        f"Max data size  unlimited  unlimited  bytes\nMax address space  {3 * GIB}  unlimited  bytes\n"
    )
    assert get_memory_limit() == 3 * GIB


def test_micro_batch_size_respects_cgroup_limit(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 7, 1), nn.ReLU())
    sample = torch.zeros(2, 3, 512, 512)  # 10 MiB of activations each: 3 input and 7 output channels
    assert estimate_micro_batch_size(model, sample, 64) is None
    write_cgroups(tmp_path, "0::/", V2_MOUNTS, {"v 2/memory.max": 2 * GIB})
    assert estimate_micro_batch_size(model, sample, 64) == 38  # half of the 768 MiB above the reserve


@pytest.mark.skipif(sys.platform != "linux" or os.process_cpu_count() < 2, reason="needs Linux and two CPUs")
@pytest.mark.parametrize(
    ("imports", "environment", "expected"),
    [
        ("visionkit, torch, cv2", {}, [1, 1, [1]]),
        ("torch, cv2, visionkit", {}, [1, 1, [1]]),
        ("torch, cv2, visionkit", {"OPENBLAS_NUM_THREADS": "2", "OPENCV_FOR_THREADS_NUM": "2"}, [1, 2, [2]]),
    ],
)
def test_library_thread_pools_respect_cpu_limit(imports, environment, expected):
    program = f"""import {imports}, threadpoolctl
counts = {{pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}}
print([torch.get_num_threads(), cv2.getNumThreads(), sorted(counts)])"""
    environment = {**os.environ, "SLURM_CPUS_PER_TASK": "1", **environment}
    assert json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment)) == expected
