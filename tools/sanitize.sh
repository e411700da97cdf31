#!/usr/bin/env bash
# Runs the kernels' tests under AddressSanitizer and UBSan. It needs Linux and GCC. Arguments go to pytest.
set -euo pipefail
folder=$PWD/build/sanitize

tools/build_kernels.sh "$folder" -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_COMPILER=g++ \
    -DPython_EXECUTABLE="$PWD/.venv/bin/python" \
    -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"

# Python is not instrumented, so the runtime is preloaded, with the C++ library whose exceptions it intercepts.
# -S leaves out the editable install, and --capture=sys lets a report through as the process ends.
PYTHONPATH=$folder/site:$(echo .venv/lib/python*/site-packages) \
    LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
    CHROMA3D_CUDA=off CHROMA3D_FUZZ_ROUNDS=${CHROMA3D_FUZZ_ROUNDS:-300} \
    .venv/bin/python -S .venv/bin/pytest --capture=sys tests/kernels "$@"
