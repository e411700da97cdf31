#!/usr/bin/env bash
# Cross-compiles the CPU kernels for aarch64, and runs their tests under qemu. Arguments go to pytest.
# It needs Debian, with g++-aarch64-linux-gnu, qemu-user and mmdebstrap.
set -euo pipefail
folder=$PWD/build/arm
root=$folder/root
python=$root/usr/bin/emulated-python

# Debian's Python for ARM, of the cross compiler's own release. It is only unpacked.
if [[ ! -x $python ]]; then
    mkdir -p "$root"
    mmdebstrap --variant=extract --architectures=arm64 --include=python3,libpython3-dev,libstdc++6 \
        "$(. /etc/os-release && echo "$VERSION_CODENAME")" - | tar -x -C "$root" --exclude=./dev
    printf '#!/bin/sh\nexec qemu-aarch64 -cpu neoverse-n1 -L "%s" -0 "$0" "%s" "$@"\n' "$root" "$root/usr/bin/python3" > "$python"
    chmod +x "$python"
fi

# This release of torch for ARM needs no CUDA libraries. Packages of pure Python are borrowed from .venv.
if [[ ! -d $folder/packages ]]; then
    .venv/bin/python -m pip install --no-deps --no-compile --target "$folder/packages" --platform manylinux_2_28_aarch64 \
        --python-version "$("$python" -V | cut -d ' ' -f 2)" numpy torch==2.9.1
fi

tools/build_kernels.sh "$folder" -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
    -DPython_EXECUTABLE="$python" -DCMAKE_CXX_FLAGS="-idirafter '$root/usr/include'"

PYTHONPATH=$folder/site:$folder/packages:$(echo .venv/lib/python*/site-packages) \
    PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 CHROMA3D_CUDA=off \
    "$python" .venv/bin/pytest tests/kernels "$@"
