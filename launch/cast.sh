#!/usr/bin/env bash
# Sets up an environment, and casts a checkpoint on this node. Arguments go to cast.py; settings are in setup.sh.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"

set_up hf
launch 4 cast.py "$@"
