#!/bin/sh
# Runs the back ends' quick tests on the oldest version of each dependency that pyproject.toml admits.
set -eu
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

oldest=$(python3 -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"])' | sed -E 's/>=/==/g; s/,<[^ ]*//g')
python3 -m venv "$scratch/venv"
"$scratch/venv/bin/pip" install --quiet --no-compile $oldest pytest hypothesis --editable .
POCL_WORK_GROUP_SPECIALIZATION=1 FUSEDOPT_CACHE_DIR="$scratch/cache" "$scratch/venv/bin/pytest" -q -p no:cacheprovider \
    tests/backends/test_llvm_kernels.py tests/backends/test_llvm_matcher.py tests/backends/test_opencl_errors.py \
    tests/backends/test_opencl_queues.py tests/backends/test_opencl_transfer.py \
    -k 'not (qemu or sse2 or avx2 or gibibytes or example)'
