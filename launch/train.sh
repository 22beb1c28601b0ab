#!/usr/bin/env bash
# Sets up an environment, and trains on this node. Arguments go to train.py; settings are in setup.sh.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"

set_up hf
launch 2 train.py "$@"
