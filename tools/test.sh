#!/bin/sh
# Sets up what the tests need, in .venv or $VENV, and runs them. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
unset PYTHONDONTWRITEBYTECODE  # modules are compiled as they are imported, and many tests start processes

# A driver that knows recent CPUs, a race detector, and tools for the targets that this machine is not.
packages="pocl-opencl-icd oclgrind clang lld qemu-user"
# shellcheck disable=SC2086
if ! command -v apt-get >/dev/null; then
    echo "Some tests need your system's builds of: $packages"
elif ! dpkg -s $packages >/dev/null 2>&1; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $packages >/dev/null
fi

python3 -m venv "$venv"
export DS_BUILD_OPS=0  # DeepSpeed installs from source, and the tests need none of its C++
"$venv/bin/pip" install --quiet --no-compile --editable '.[test,pocl,lint,docs]'
# Its optimizers do not need torchvision, which must match torch's build, and breaks transformers if it does not.
"$venv/bin/pip" install --quiet --no-compile --no-deps timm==1.0.32
"$venv/bin/pytest" --numprocesses auto --dist worksteal "$@"
