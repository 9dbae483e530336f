"""What a run needs of the machine: its files, and its environment variables."""

import os
import re
import shutil
import site
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

from nightlab.referee.sandbox.launch import Policy

PACKAGE = Path(__file__).resolve().parents[2]
SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "opt", "nix", "sys", "proc", "run/opengl-driver")
# Not all of /etc: rented machines keep the owner's keys in /etc/environment and the like.
CONFIGURATION = ("ld.so.*", "passwd", "group", "nsswitch.conf", "localtime", "os-release", "mime.types", "python3*")
PLAIN_DEVICES = ("null", "zero", "full", "random", "urandom")
GPU_DEVICES = ("nvidia*", "dxg")
METAL_FOLDERS = {65_537: "com.apple.MetalPerformanceShadersGraph", 65_538: "com.apple.metal"}  # by _CS_DARWIN_USER_*
TOOL_FOLDERS = ("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")

PASSED_NAMES = re.compile(
    r"PATH|LANG|TZ|CC|CXX|CPATH|LIBRARY_PATH|SDKROOT|DEVELOPER_DIR|CONDA_PREFIX"
    r"|(LC|LD|DYLD|CUDA|NVIDIA|CUBLAS|CUDNN|NCCL|TRITON|OMP|GOMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|ATEN|MALLOC)_\w+"
    r"|(PY)?TORCH\w+|PYTHON\w+"
)
SECRET_NAMES = re.compile(r"KEY|TOKEN(?!S)|SECRET|PASS(?!ES)|PWD|CREDENTIAL|AUTH|(^|_)PIN($|_)", re.IGNORECASE)
PLAIN_VALUES = re.compile(r"-?[\d.]{1,8}(e-?\d+)?|true|false", re.IGNORECASE)  # a knob, such as DEPTH=4


def run_policy(read: Sequence[Path], write: Sequence[Path], hidden: Sequence[Path], uses_cuda: bool) -> Policy:
    """Adds the system, this Python and its compilers to what is given."""
    system = [Path("/", name) for name in SYSTEM] + _matching("/etc", CONFIGURATION)
    python = [Path(each) for each in (sys.prefix, sys.base_prefix, *sys.path[1:]) if each]
    python = [each for each in python if not (each / "lab.yaml").exists()]  # an editable checkout is a lab too
    tools = [Path(each) for name in TOOL_FOLDERS for each in os.environ.get(name, "").split(os.pathsep) if each]
    devices = _matching("/dev", PLAIN_DEVICES + GPU_DEVICES * uses_cuda)
    threads = [Path("/proc")] * uses_cuda  # CUDA fails to start in any process where it can't name them
    libraries = _resolved([Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")])  # even as a corpus
    return Policy(
        read=_resolved([*system, *python, *tools, *_compiler_folders(), PACKAGE, *read]),
        write=_resolved([*devices, *threads, *write]),
        hidden=[each for each in _resolved([Path.home(), *hidden]) if not any(map(each.is_relative_to, libraries))],
        listed=[PACKAGE.parent],
    )


def metal_folders() -> list[Path]:
    """Where an Apple GPU's libraries keep their files. They ask the system, and pass over TMPDIR."""
    return [Path(os.confstr(name) or "/tmp", folder) for name, folder in METAL_FOLDERS.items()]


def run_environment(ours: Mapping[str, str], home: Path) -> dict[str, str]:
    """Only variables that can't hold a key."""
    passed = {
        name: value
        for name, value in ours.items()
        if (PASSED_NAMES.fullmatch(name) or PLAIN_VALUES.fullmatch(value)) and not SECRET_NAMES.search(name)
    }
    python_path = [str(Path(__file__).with_name("site"))] * (sys.platform == "linux")
    python_path += [str(Path(each).resolve()) for each in ours.get("PYTHONPATH", "").split(os.pathsep) if each]
    user_packages = ours.get("PYTHONUSERBASE", site.getuserbase())  # which would move with HOME
    return passed | {"HOME": str(home), "PYTHONPATH": os.pathsep.join(python_path), "PYTHONUSERBASE": user_packages}


def _compiler_folders() -> list[Path]:
    found = filter(None, map(shutil.which, (os.environ.get("CXX", "g++"), os.environ.get("CC", "gcc"))))
    prefixes = {Path(program).resolve().parent.parent for program in found}
    return [each for each in prefixes if (each / "lib/gcc").is_dir() or (each / "lib/clang").is_dir()]


def _matching(folder: str, patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in Path(folder).glob(pattern)]


def _resolved(paths: Sequence[Path]) -> list[Path]:
    return sorted({path.resolve() for path in paths})
