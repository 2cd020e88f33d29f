"""The one description of the native build.

CC and CFLAGS choose the C compiler, and nvcc is found through CUDA_HOME or PATH. CUDAARCHS limits
the GPUs that it compiles for: "80;90", or "native" for those of this machine. Without nvcc, or with
no GPU to compile for, the library handles CPU tensors only.
"""

import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
INCLUDES = [f"-I{ROOT / folder}" for folder in (".", "csrc", "csrc/include", "kernels")]
# No fused multiply-add in either compiler: a sum must have the same bits on CPU and GPU.
C_FLAGS = [
    "-std=c11",
    "-D_GNU_SOURCE",
    "-pthread",
    "-ffp-contract=off",
    "-fno-math-errno",
    *INCLUDES,
    "-idirafter/opt/amazon/efa/include",  # where EFA's installer puts libfabric
]
C_WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Wstrict-prototypes"]
NVCC_FLAGS = ["-std=c++17", "-O3", "--fmad=false", *INCLUDES]
ARCHITECTURES = (80, 90, 100, 120)
DEVICE_HEADER, OUR_NAME = "csrc/include/mscc_device.h", r"\b(?:mscc|MSCC)_\w+"


def files(*patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in ROOT.glob(pattern))


def c_sources(with_cuda: bool) -> list[Path]:
    """Of libmscc.so."""
    every = {*files("kernels/**/*.c", "csrc/**/*.c")} - {*files("csrc/nccl/*.c")}
    return sorted(every - {*files("csrc/api/cuda_stub.c" if with_cuda else "csrc/*/cuda/**/*.c")})


def algorithm_headers() -> list[str]:
    """Flags for a source that includes kernels/entry/dispatch.h, so that no file lists them."""
    names = (f"algorithms/{header.name}" for header in files("kernels/algorithms/*.h"))
    return [word for name in names for word in ("-include", name)]


def find_nvcc() -> Path | None:
    if home := os.environ.get("CUDA_HOME"):
        nvcc = Path(home, "bin", "nvcc")
        return nvcc if nvcc.exists() else None
    found = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    return Path(found) if found else None


def cuda_include(nvcc: Path) -> Path:
    """Asks nvcc, since toolkits differ in where they keep cuda.h."""
    listing = subprocess.check_output([nvcc, "-M", "-x", "cu", "-include", "cuda.h", os.devnull])
    return next(Path(word) for word in listing.decode().split() if word.endswith("/cuda.h")).parent


def architectures(nvcc: Path) -> list[int]:
    asked = os.environ.get("CUDAARCHS", "")
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    if asked == "native":
        query = "nvidia-smi --query-gpu=compute_cap --format=csv,noheader"
        found = re.findall(r"^(\d+)\.(\d)$", subprocess.getoutput(query), re.MULTILINE)
        present = {int(major + minor) for major, minor in found}
        newest = max(int(code[3:]) for code in known if code[3:].isdigit())
        return sorted({min(arch, newest) for arch in present if arch >= ARCHITECTURES[0]})
    wanted = sorted(map(int, re.findall(r"\d+", asked)))
    if wanted and wanted[0] < ARCHITECTURES[0]:
        sys.exit(f"CUDAARCHS holds {wanted[0]}, but torch_mscc needs sm_80 or later")
    return wanted or [arch for arch in ARCHITECTURES if f"sm_{arch}" in known]


def gencodes(wanted: list[int]) -> list[str]:
    """Machine code for each architecture, and the newest one's PTX for later GPUs."""
    codes = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in wanted]
    return [*codes, f"-gencode=arch=compute_{wanted[-1]},code=compute_{wanted[-1]}"]


def make(target: Path, inputs: Iterable[Path], command: Sequence[object]) -> Path:
    """Runs `command -o target`, unless it has already been run on these very inputs."""
    words = [*map(str, command), "-o", str(target)]
    digest = hashlib.sha256(shlex.join(words).encode())
    for path in inputs:
        digest.update(path.read_bytes())
    stamp = target.with_name(target.name + ".stamp")
    if not (target.exists() and stamp.exists() and stamp.read_text() == digest.hexdigest()):
        print(f"building {target.name}", flush=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(words, check=True)
        stamp.write_text(digest.hexdigest())
    return target


def build_libraries(folder: Path, pool: ThreadPoolExecutor, strict: bool) -> list[Path]:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    extra = shlex.split(os.environ.get("CFLAGS", ""))
    flags = [*C_FLAGS, *C_WARNINGS, "-O3", "-fPIC", "-fvisibility=hidden", *["-Werror"] * strict]
    for_kernels = files("kernels/**/*.*h", "kernels/**/*.def", "csrc/include/*.h")
    for_kernels += files("csrc/base/dtypes.*", "csrc/base/system.h")
    headers = for_kernels + files("csrc/**/*.h", "csrc/**/*.def")
    fatbin, entries = folder / "kernels.fatbin", ROOT / "kernels/entry/kernels.cu"

    nvcc = find_nvcc()
    wanted = architectures(nvcc) if nvcc else []
    if nvcc and wanted:
        print(f"CUDA kernels for sm_{', sm_'.join(map(str, wanted))}: a minute or two for each")
        flags += ["-isystem", str(cuda_include(nvcc)), f'-DMSCC_FATBIN="{fatbin}"']
        command = [nvcc, *NVCC_FLAGS, *gencodes(wanted), "--threads=0", "-Xfatbin=-compress-all"]
        command += shlex.split(os.environ.get("CUDAFLAGS", ""))
        command += [*["--Werror=all-warnings"] * strict, *algorithm_headers(), "-fatbin", entries]
        kernels = pool.submit(make, fatbin, [entries, *for_kernels], command)
    else:
        cause = "no GPU of sm_80 or later is here (see CUDAARCHS)" if nvcc else "nvcc was not found"
        print(f"{cause}: libmscc will handle CPU tensors only", file=sys.stderr)

    def compile_c(source: Path) -> Path:
        name = "-".join(source.relative_to(ROOT).with_suffix(".o").parts)
        inputs = [source, *(for_kernels if name.startswith("kernels") else headers)]
        if source.name == "module.c":
            inputs.append(kernels.result())
        forced = algorithm_headers() if source.parent == entries.parent else []
        return make(folder / name, inputs, [*compiler, *flags, *extra, *forced, "-c", source])

    sources = sorted(c_sources(bool(wanted)), key=lambda source: source.name == "module.c")
    objects = list(pool.map(compile_c, sources))

    def link(name: str, inputs: list[Path], options: str) -> Path:
        command = [*compiler, *extra, "-shared", f"-Wl,{options},-z,defs,-z,nodelete", *inputs]
        return make(folder / name, inputs, [*command, "-pthread", "-ldl"])

    library = link("libmscc.so", objects, "-soname,libmscc.so,-Bsymbolic-functions")
    # With NCCL's soname it stands in wherever that is asked for. Its own calls stay within it.
    layer = [*pool.map(compile_c, files("csrc/nccl/*.c")), library]
    options = "-soname,libnccl.so.2,-Bsymbolic-functions,-rpath,$ORIGIN"
    return [library, link("libmscc_nccl.so", layer, options)]


def install(source: Path, folder: Path) -> None:
    """Replaces the file instead of rewriting it: a running program may have it mapped."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / source.name).unlink(missing_ok=True)
    shutil.copy(source, folder)


def private_names(private: list[str]) -> set[str]:
    """Those in the texts of private headers that neither users nor the linker need."""

    def names_in(*texts: str) -> set[str]:
        return set(re.findall(OUR_NAME, re.sub(r"/\*.*?\*/", "", "".join(texts), flags=re.S)))

    for_host = {*files("csrc/include/*.h")} - {ROOT / DEVICE_HEADER}
    host_headers = (path.read_text() for path in for_host)
    listed = re.findall(r"Also public:(.*?)\*/", (ROOT / DEVICE_HEADER).read_text(), re.S)
    exported = re.findall(r"MSCC_API \w+ (\w+)", "".join(private))
    return names_in(*private) - names_in(*host_headers, *listed) - {*exported}


def install_headers(folder: Path) -> None:
    """Those of csrc/include, and under mscc/ the private ones that they include. Private names get
    a prefix, so that users' kernels neither come to rely on them nor collide with them."""
    include = re.compile(r'#include "((?:kernels|base)/.+)"')
    public = {Path(path.name): path.read_text() for path in files("csrc/include/*.h")}
    private: dict[Path, str] = {}
    pending = include.findall("".join(public.values()))
    while pending:
        if (name := Path("mscc", path := pending.pop())) not in private:
            private[name] = (ROOT / ("csrc" if path.startswith("base") else ".") / path).read_text()
            pending += include.findall(private[name])
    hidden = private_names([*private.values()])

    def hide(found: re.Match[str]) -> str:
        name = found[0]
        infix = "detail_" if name.startswith("mscc") else "DETAIL_"
        return name[:5] + infix + name[5:] if name in hidden else name

    shutil.rmtree(folder, ignore_errors=True)
    for name, text in (public | private).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(re.sub(OUR_NAME, hide, include.sub(r'#include "mscc/\1"', text)))


def describe_library(folder: Path) -> None:
    """For pkg-config and CMake."""
    for source in files("packaging/**/*.*"):
        target = folder / source.relative_to(ROOT / "packaging")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(source.read_text().replace("@VERSION@", version()))


def build_binding(package: Path, strict: bool) -> None:
    """Without torch, as under pip's build isolation, the binding is compiled on first use."""
    if importlib.util.find_spec("torch") is None:
        return
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    if strict:
        environment["CXXFLAGS"] = environment.get("CXXFLAGS", "") + " -Wall -Wextra -Werror"
    command = [sys.executable, "-B", "-m", "torch_mscc", "build"]
    subprocess.run(command, check=True, cwd=package.parent, env=environment)


class BuildNative(build_ext):  # type: ignore[misc, unused-ignore]
    """Puts the libraries, their headers, the binding and the binding's source into the package."""

    user_options = [*build_ext.user_options, ("strict", None, "treat warnings as errors")]  # noqa: RUF012
    boolean_options = [*build_ext.boolean_options, "strict"]  # noqa: RUF012

    def initialize_options(self) -> None:
        super().initialize_options()
        self.strict = False

    def run(self) -> None:
        in_place = self.inplace or getattr(self, "editable_mode", False)
        if not in_place:
            self.run_command("build_py")
        package = (ROOT if in_place else Path(self.build_lib).resolve()) / "torch_mscc"
        install_headers(package / "include")
        describe_library(package / "lib")
        shutil.rmtree(package / "src", ignore_errors=True)
        for source in files("csrc/c10d/**/*.[ch]pp"):
            install(source, package / "src" / source.parent.relative_to(ROOT / "csrc/c10d"))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0)) + 1) as pool:
            binding = pool.submit(build_binding, package, bool(self.strict))
            for library in build_libraries(ROOT / "build/native", pool, bool(self.strict)):
                install(library, package / "lib")
            binding.result()

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


def version() -> str:
    header = (ROOT / "csrc/include/mscc.h").read_text()
    return str(re.findall(r'#define MSCC_VERSION "(.+)"', header)[0])


if __name__ == "__main__":
    setup(
        version=version(),
        ext_modules=[Extension("torch_mscc.lib.libmscc", sources=[])],
        cmdclass={"build_ext": BuildNative},
    )
