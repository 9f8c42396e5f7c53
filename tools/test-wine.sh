#!/bin/bash
# Runs tools/test-portable.sh on a Windows Python under Wine, which it sets up in .venv-wine or $WINE_FOLDER.
# It needs micromamba, and Debian's wine, wine64, clang and lld. CI does not run it.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=${WINE_FOLDER:-$PWD/.venv-wine}
python=$folder/python

# Microsoft's C library comes with that Python. Wine's own lacks functions that NumPy needs.
export WINEPREFIX="$folder/prefix" WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml,winedbg.exe='
export WINEPATH="Z:$python;Z:$python/Library/bin"
export KMP_AFFINITY=disabled  # torch's OpenMP would ask Wine for what it does not know
export PYTEST_ADDOPTS='-k "not autograd_sees"'  # under Wine, torch loses the message of an error in backward()
unset FUSEDOPT_CACHE_DIR PYTHONDONTWRITEBYTECODE

install() {
    python3 -m pip install --quiet --no-compile --upgrade --target "$python/Lib/site-packages" \
        --platform win_amd64 --python-version 3.11 --only-binary :all: "$@"
}

if [ ! -d "$WINEPREFIX" ]; then
    micromamba create --yes --quiet --prefix "$python" --platform win-64 --channel conda-forge python=3.11
    # pip reads the markers of a requirement as for Linux, so the ones that differ on Windows are named here.
    install . colorama hypothesis psutil pytest filelock fsspec networkx setuptools sympy typing_extensions
    install --no-deps torch==2.13.0
    # Rust, and so safetensors, takes its random numbers from a library that Wine 8 lacks.
    clang --target=x86_64-pc-windows-msvc -x c -c -o "$folder/empty.obj" /dev/null
    lld-link /dll /noentry /export:ProcessPrng=advapi32.SystemFunction036 \
        "/out:$python/bcryptprimitives.dll" "$folder/empty.obj"
    wine winecfg -v win10
fi
install --no-deps .
tools/test-portable.sh wine "$python/python.exe" -P </dev/null 2>&1 | cat  # that Python starts only if its output is a pipe
