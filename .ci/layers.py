"""Checks that no folder includes one above it, and that none holds too many files."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

# From the top down. docs/architecture.md says what each is for.
LAYERS = (
    *("csrc/c10d", "csrc/nccl", "csrc/api", "csrc/channels"),
    *("csrc/engine/cuda", "csrc/engine/host", "csrc/engine"),
    *(
        "csrc/moe",
        "csrc/fused",
        "csrc/p2p",
        "csrc/tuning",
        "csrc/internode",
        "csrc/proxy",
        "csrc/regcache",
    ),
    *("csrc/bootstrap", "csrc/comm", "csrc/control", "csrc/select", "csrc/plans"),
    *("csrc/transport/net", "csrc/transport/cuda", "csrc/transport/mem"),
    *("kernels/entry", "kernels/nvls", "kernels/algorithms"),
    *("kernels/moe", "kernels/p2p", "kernels/plan", "kernels/internode"),
    *("csrc/include/mscc_device.h", "kernels/fused", "kernels/protocol", "kernels/prims"),
    *("csrc/base", "kernels/args", "csrc/include"),
)
MOST_FILES = 30


def layer_of(path: Path) -> str | None:
    return max((layer for layer in LAYERS if path.is_relative_to(layer)), key=len, default=None)


def sources(root: Path, *folders: str) -> list[Path]:
    every = (path for folder in folders for path in sorted((root / folder).rglob("*")))
    kept = (path for path in every if path.is_file() and "__pycache__" not in path.parts)
    return [path.relative_to(root) for path in kept]


def complaints(root: Path) -> Iterator[str]:
    for path in sources(root, "csrc", "kernels"):
        if not (layer := layer_of(path)):
            yield f"{path} is in no layer; add its folder to LAYERS"
            continue
        for name in re.findall(r'#include "(.+)"', (root / path).read_text()):
            paths = (Path(folder, name) for folder in (".", "csrc", "csrc/include", path.parent))
            used = next((layer_of(found) for found in paths if (root / found).exists()), None)
            if used and LAYERS.index(used) < LAYERS.index(layer):
                yield f"{path} includes {name}, but {used} is above {layer}"
    every = sources(root, "csrc", "kernels", "tests", "benchmarks", "docs", "examples")
    every += [path for path in sources(root, "torch_mscc") if path.suffix == ".py"]
    for folder, count in Counter(path.parent for path in every).items():
        if count > MOST_FILES:
            yield f"{folder} holds {count} files, and {MOST_FILES} is the most"


if __name__ == "__main__":
    sys.exit("\n".join(complaints(Path(__file__).resolve().parents[1])) or None)
