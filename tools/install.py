"""Install what pyproject.toml lists into the running environment. The Makefile calls this.

Standard library only: nothing else is installed yet.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
INSTALL = [*PIP, "install"]
CPU_INDEX = os.environ.get("TORCH_CPU_INDEX", "https://download.pytorch.org/whl/cpu")
IMPATIENT = ["--retries=0", "--timeout=5"]


def has_nvidia_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return tool is not None and b"GPU 0" in subprocess.run([tool, "-L"], capture_output=True).stdout


def cpu_versions(*source: str) -> list[str]:
    """The CPU builds of torch that pip finds for this Python with these options, newest first."""
    listing = subprocess.run([*PIP, "index", "versions", "torch", *IMPATIENT, *source], capture_output=True)
    return re.findall(r"[\d.]+\+cpu\b", listing.stdout.decode().partition("Available versions:")[2])


def install_cpu_torch(requirement: str) -> None:
    """On Linux, PyPI's torch brings gigabytes of CUDA libraries. Prefer a CPU build to those.

    Look in pip's configured sources, then on PyTorch's index. With none on offer, the next step takes
    PyPI's build. Only torch itself comes from here: its dependencies come from the usual index.
    """
    if platform.system() != "Linux" or has_nvidia_gpu():
        return
    for source in ([], ["--index-url", CPU_INDEX]):
        for version in cpu_versions(*source)[:3]:  # a user's constraints may rule out the newest
            if subprocess.call([*INSTALL, "--no-deps", *source, f"{requirement},=={version}"]) == 0:
                return
    print("No CPU build of torch is on offer, so the default build will be installed.", file=sys.stderr)


def main(step: str) -> None:
    config = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))
    dependencies = config["project"]["dependencies"]
    if step == "torch":
        install_cpu_torch(next(line for line in dependencies if re.match(r"torch\b", line)))
    elif step == "dev":
        # Only these are left uncompiled: where Python may not write bytecode, it compiles at every start.
        tools = config["project"]["optional-dependencies"]["dev"]
        sys.exit(subprocess.call([*INSTALL, "--no-compile", *tools]))
    else:
        build_tools = [*config["build-system"]["requires"], "cmake>=3.24", "ninja"]
        sys.exit(subprocess.call([*INSTALL, *dependencies, *build_tools]))


if __name__ == "__main__":
    main(sys.argv[1])
