#!/bin/sh
# Tests this checkout on an NVIDIA GPU, in under eight minutes, and writes gpu-report.txt. It uses python3 or $PYTHON as
# it is, installs nothing and needs no network. See --help.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
PYTHONPATH="$root/tools${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python3}" -m gpucheck.report "$@"
