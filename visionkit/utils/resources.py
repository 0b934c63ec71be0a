"""The CPUs and memory that this process may use, under its affinity, cgroup (v1 or v2) and Slurm limits."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC_DIRECTORY = Path("/proc/self")
_MEBIBYTE = 2**20


def get_thread_count() -> int:
    """Return the size for a thread pool. `OMP_NUM_THREADS` overrides the cgroup and Slurm limits."""
    cpu_count = os.process_cpu_count() or 1
    if requested_count := _get_environment_count("OMP_NUM_THREADS"):
        return min(cpu_count, requested_count)
    cpus_per_task = _get_environment_count("SLURM_CPUS_PER_TASK")
    slurm_count = cpus_per_task or _get_environment_count("SLURM_CPUS_ON_NODE")
    return min(cpu_count, slurm_count or cpu_count, *_read_cgroup_cpu_limits())


def get_memory_limit() -> int:
    """Return the bytes of main memory that this process may use, whether or not they are free."""
    import psutil  # imported lazily to keep `import visionkit` fast

    slurm_mebibytes = (
        _get_environment_count("SLURM_MEM_PER_NODE")
        or _get_environment_count("SLURM_MEM_PER_CPU") * _get_environment_count("SLURM_CPUS_ON_NODE")
        or _get_environment_count("SLURM_MEM_PER_GPU") * _get_environment_count("SLURM_GPUS_ON_NODE")
    )
    total_bytes = psutil.virtual_memory().total
    # Job schedulers other than Slurm set `ulimit -v` or `ulimit -d`.
    ulimits = re.findall(r"Max (?:address space|data size) +(\d+)", _read_text(_PROC_DIRECTORY / "limits"))
    slurm_bytes = slurm_mebibytes * _MEBIBYTE
    return min(total_bytes, slurm_bytes or total_bytes, *map(int, ulimits), *_read_cgroup_memory_limits())


def limit_library_threads() -> None:
    """Lower the thread pools of torch, OpenMP, BLAS and OpenCV to `get_thread_count()`.

    The pools default to the host's core count, and a CPU quota then throttles their busy-waiting threads.
    A library is skipped if its environment variable is set.
    """
    thread_count = get_thread_count()
    if thread_count == os.process_cpu_count():
        return
    # Environment variables affect only libraries that load later. Loaded libraries need an API call.
    if not os.environ.get("OPENCV_FOR_THREADS_NUM"):
        os.environ["OPENCV_FOR_THREADS_NUM"] = str(thread_count)
        if cv2 := sys.modules.get("cv2"):
            cv2.setNumThreads(min(thread_count, cv2.getNumThreads()))
    if _get_environment_count("OMP_NUM_THREADS"):
        return
    os.environ["OMP_NUM_THREADS"] = str(thread_count)
    if torch := sys.modules.get("torch"):
        mkl_thread_count = _get_environment_count("MKL_NUM_THREADS")  # overrides OMP_NUM_THREADS in torch
        torch.set_num_threads(mkl_thread_count or min(thread_count, torch.get_num_threads()))

    from threadpoolctl import ThreadpoolController

    for pool in ThreadpoolController().lib_controllers:
        prefix = "MKL" if pool.user_api == "openmp" else pool.internal_api.upper()
        if pool.num_threads > thread_count and not _get_environment_count(f"{prefix}_NUM_THREADS"):
            pool.set_num_threads(thread_count)


def _get_environment_count(name: str) -> int:
    """Return the first integer in the environment variable `name` (OpenMP allows a list), or 0."""
    value = os.environ.get(name, "").partition(",")[0].strip()
    return int(value) if value.isdecimal() else 0


def _read_cgroup_cpu_limits() -> Iterator[int]:
    for directory in _find_cgroup_directories("cpu"):
        fields = _read_text(directory / "cpu.max").split() or [
            _read_text(directory / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if all(map(str.isdecimal, fields)):  # an unlimited quota is "max" or -1
            quota, period = map(int, fields)
            yield math.ceil(quota / period)


def _read_cgroup_memory_limits() -> Iterator[int]:
    for directory in _find_cgroup_directories("memory"):
        limit_values = [
            _read_text(directory / f"memory.{name}") for name in ("max", "high", "limit_in_bytes")
        ]
        # In cgroup v1, `hierarchical_memory_limit` includes ancestors outside the container's namespace.
        limit_values += re.findall(r"hierarchical_memory_limit (\d+)", _read_text(directory / "memory.stat"))
        yield from (int(value) for value in limit_values if value.isdecimal())


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup directory and its ancestors, since a limit on any of them applies."""
    cgroup_paths = {}
    for line in _read_text(_PROC_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_text(_PROC_DIRECTORY / "mountinfo").split("\n"):
        if not (mount := re.fullmatch(r"(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)", line)):
            continue
        root, mount_point, filesystem, options = map(_unescape_octal, mount.groups())
        if filesystem in cgroup_paths and (filesystem == "cgroup2" or controller in options.split(",")):
            # A container mounts a subtree, whose root may or may not be a prefix of the cgroup's path.
            cgroup_path = cgroup_paths[filesystem]
            path_components = cgroup_path.relative_to(root).parts if cgroup_path.is_relative_to(root) else ()
            yield from (
                Path(mount_point, *path_components[:depth]) for depth in range(len(path_components) + 1)
            )


def _unescape_octal(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_text(path: Path) -> str:
    """Return the stripped text of `path`, or "" if this system or cgroup version lacks the file."""
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""
