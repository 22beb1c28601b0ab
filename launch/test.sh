#!/usr/bin/env bash
# Sets up an environment, and runs pytest, with these arguments, from the root. Settings are in setup.sh.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"

set_up test
cd "$root"
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# Many tests start ranks of their own, so a few workers fill a large machine.
exec "$python" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
