# Sourced by the wrappers beside it. It leaves the working directory alone, so the caller's relative paths hold.
# Run by itself, it only installs what training needs.
#
#   TORCH=2.11.0          use that release of torch, in .venv-2.11.0 instead of .venv
#   MXSHARD_PYTHON=PATH   use that interpreter as it is, and install nothing
#   NPROC=N               the number of ranks
#   RESTARTS=N            how many times torchrun starts the ranks again after a failure

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv${TORCH:+-$TORCH}
python=${MXSHARD_PYTHON:-$venv/bin/python}

requirements() {
    cat "$root/pyproject.toml" "$root/setup.py"
}

# is_ready EXTRA: whether $python has mxshard[EXTRA].
is_ready() {
    [[ -n ${MXSHARD_PYTHON:-} ]] || cmp -s <(requirements) "$venv/installed-$1.txt"
}

# set_up EXTRA: installs mxshard[EXTRA] for $python, unless it is there.
set_up() {
    if ! is_ready "$1"; then
        echo "Installing mxshard[$1] in $venv" >&2
        [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
        (cd "$root" && "$python" -m pip install ${TORCH:+"torch==$TORCH"} --editable ".[$1]") >&2
        # The record is made last, so an install that was cut short, or is out of date, runs again.
        requirements >"$venv/installed-$1.txt"
    fi
}

# require EXTRA: as set_up, but installs nothing. Compute nodes often cannot reach a package index.
require() {
    if ! is_ready "$1"; then
        echo "error: $venv is missing or out of date; run 'bash launch/setup.sh' first, or set MXSHARD_PYTHON" >&2
        exit 1
    fi
}

# launch CPU_RANKS PROGRAM [ARGUMENTS]: one rank for each GPU of this node, or CPU_RANKS if none can be used.
launch() {
    local count="import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else $1)"
    local ranks=${NPROC:-$("$python" -c "$count")}
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
    # Without "--", torchrun takes an argument such as --log for an abbreviation of its own options.
    exec "$python" -m torch.distributed.run --standalone --nproc-per-node "$ranks" \
        --max-restarts "${RESTARTS:-0}" -- "$root/launch/$2" "${@:3}"
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
    set -euo pipefail
    set_up hf
fi
