#!/bin/bash
# Runs the quick tests of the back ends and of the PyTorch adapter on the oldest version of each dependency that
# pyproject.toml admits. They are installed in .venv-oldest or $OLDEST, and with --install nothing else is done.
# It needs micromamba, because conda-forge's torch is a fifth the size of PyPI's. The oldest torch's FSDP2 does not run on a
# CPU, so the tests with several processes are left out.
set -eu
cd "$(dirname "$0")/.."
prefix=${OLDEST:-$PWD/.venv-oldest}
unset PYTHONDONTWRITEBYTECODE

oldest() {
    python3 -c "import tomllib
project = tomllib.load(open('pyproject.toml', 'rb'))['project']
print(*(requirement.split(',')[0].replace('>=', '==') for requirement in project$1))"
}

wanted="$(oldest '["optional-dependencies"]["torch"]' | sed 's/torch==/pytorch-cpu=/') $(oldest '["dependencies"]')"
if [ "$(cat "$prefix/installed" 2>/dev/null)" != "$wanted" ]; then
    micromamba create --yes --quiet --no-pyc --prefix "$prefix" --channel conda-forge python=3.11 pip "${wanted%% *}"
    # shellcheck disable=SC2086
    "$prefix/bin/python" -m pip install --quiet --no-compile --root-user-action ignore ${wanted#* } \
        expecttest hypothesis psutil pytest pytest-xdist
    echo "$wanted" >"$prefix/installed"
fi
[ "${1:-}" != --install ] || exit 0

"$prefix/bin/python" -m pip install --quiet --root-user-action ignore --no-deps --editable .
POCL_WORK_GROUP_SPECIALIZATION=1 FUSEDOPT_CACHE_DIR="$prefix/kernels" "$prefix/bin/python" -m pytest -q -p no:cacheprovider \
    --numprocesses auto --dist worksteal \
    tests/backends/test_llvm_kernels.py tests/backends/test_llvm_matcher.py tests/backends/test_opencl_errors.py \
    tests/backends/test_opencl_queues.py tests/backends/test_opencl_transfer.py \
    tests/pytorch/test_{classes,configuration,cuda,cuda_steps,evaluation,in_backward,keywords,matcher,protocol}.py \
    tests/pytorch/test_{released,shared_memory,state,tensors,wrappers}.py \
    -k 'not (qemu or sse2 or avx2 or gibibytes or example or under_trainer or schedulefree)' "$@"
