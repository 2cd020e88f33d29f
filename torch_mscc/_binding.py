"""Finds or compiles the c10d binding, which fits only the torch and Python it was built for."""

import fcntl
import functools
import hashlib
import importlib.util
import logging
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

from torch_mscc import _abi, _library

SOURCES = _library.PACKAGE / "src"
IN_PACKAGE = _library.PATH.parent


@functools.cache
def _names() -> tuple[str, str]:
    """What tells one torch and Python from another, and one version of our source from another."""
    sources = [*sorted(SOURCES.rglob("*.[ch]pp")), *sorted(_library.INCLUDE.glob("*.h"))]
    digest = hashlib.sha256(str(torch.version.git_version).encode())
    for source in sources:
        digest.update(source.read_bytes())
    return f"_c10d-{torch.__version__}-{sysconfig.get_config_var('SOABI')}", digest.hexdigest()[:16]


def _file_name() -> str:
    return "-".join(_names()) + ".so"


def cache_folder() -> Path:
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(root or Path.home() / ".cache", "torch_mscc")


def find() -> Path | None:
    prebuilt = IN_PACKAGE / _file_name()
    if prebuilt.exists():
        return prebuilt
    cached = cache_folder() / _file_name()
    return cached if cached.exists() else None


def _cpp_extension() -> ModuleType:
    """Importing it warns of a missing GPU, which the binding has no need of."""
    logger = logging.getLogger("torch.utils.cpp_extension")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return importlib.import_module(logger.name)
    finally:
        logger.disabled = was_disabled


def _cuda_headers() -> list[Path]:
    """torch's allocator needs the runtime's. Where no toolkit is installed, Triton has them."""
    toolkit, triton = _cpp_extension().CUDA_HOME, importlib.util.find_spec("triton")
    folders = [Path(toolkit, "include")] if toolkit else []
    if triton and triton.origin:
        folders.append(Path(triton.origin).parent / "backends/nvidia/include")
    return [folder for folder in folders if (folder / "crt/host_defines.h").exists()][:1]


def compile_flags(sources: Path = SOURCES) -> list[str]:
    """All that the compiler needs but the name of module.cpp, into which the rest is included."""
    system = [*_cpp_extension().include_paths(), sysconfig.get_path("include"), *_cuda_headers()]
    parts = [path for path in sorted(sources.rglob("*.cpp")) if path.name != "module.cpp"]
    return [
        "-std=c++20",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{_library.INCLUDE}",
        f"-iquote{sources}",
        *(f"-isystem{path}" for path in system),
        *(word for path in parts for word in ("-include", str(path))),
    ]


def _compile(target: Path) -> None:
    partial = target.with_suffix(".partial")
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-O2", "-fPIC", "-fvisibility=hidden"]
    command += [*compile_flags(), *shlex.split(os.environ.get("CXXFLAGS", ""))]
    command += [str(SOURCES / "module.cpp"), "-shared", "-s", "-o", str(partial)]
    command += [f"-L{path}" for path in _cpp_extension().library_paths()]
    command += ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise RuntimeError(
            f"{getattr(error, 'stderr', error)}\ntorch_mscc could not compile its binding for "
            f"torch {torch.__version__}. That takes a C++20 compiler (CXX) and Python's headers; "
            "for an image without them, run `python -m torch_mscc build` while it has them."
        ) from None
    partial.rename(target)


def build(folder: Path) -> Path:
    """Ranks that get here together take turns, and only the first has anything to do."""
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / _file_name()
    lock_path = target.with_suffix(".lock")
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            message = (
                f"torch_mscc: compiling the binding for torch {torch.__version__} into {folder}"
            )
            print(f"{message}; this happens once, and takes about a minute", file=sys.stderr)
            _compile(target)
        lock_path.unlink(missing_ok=True)
    return target


def build_ahead() -> Path:
    """Into the package if we may write there, where it replaces those of older sources."""
    if not os.access(IN_PACKAGE, os.W_OK):
        return find() or build(cache_folder())
    target = build(IN_PACKAGE)
    for outdated in set(IN_PACKAGE.glob(f"{_names()[0]}-*.so")) - {target}:
        outdated.unlink()
    return target


@functools.cache
def load() -> ModuleType:
    _abi.load()
    spec = importlib.util.spec_from_file_location(
        "torch_mscc._c10d", find() or build(cache_folder())
    )
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
