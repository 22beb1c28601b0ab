# Sourced by the wrappers beside it. It leaves the working directory alone, so the caller's relative paths hold.
#
#   TORCH=2.11.0          use that release of torch, in .venv-2.11.0 instead of .venv
#   MXSHARD_PYTHON=PATH   use that interpreter as it is, and install nothing
#   NPROC=N               the number of ranks
#   RESTARTS=N            how many times torchrun starts the ranks again after a failure

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)

# set_up EXTRA: sets $python to an interpreter that has mxshard[EXTRA].
set_up() {
    if [[ -n ${MXSHARD_PYTHON:-} ]]; then
        python=$MXSHARD_PYTHON
        return
    fi
    local venv=$root/.venv${TORCH:+-$TORCH}
    python=$venv/bin/python
    # The copy of pyproject.toml is made last, so an install that was cut short, or is out of date, runs again.
    if ! cmp -s "$root/pyproject.toml" "$venv/installed-$1.toml"; then
        echo "Installing mxshard[$1] in $venv" >&2
        [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
        (cd "$root" && "$python" -m pip install ${TORCH:+"torch==$TORCH"} --editable ".[$1]") >&2
        cp "$root/pyproject.toml" "$venv/installed-$1.toml"
    fi
}

# launch CPU_RANKS PROGRAM [ARGUMENTS]: one rank for each GPU of this node, or CPU_RANKS if it has none.
launch() {
    local ranks=${NPROC:-$("$python" -c "import torch; print(torch.cuda.device_count() or $1)")}
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
    # Without "--", torchrun takes an argument such as --log for an abbreviation of its own options.
    exec "$python" -m torch.distributed.run --standalone --nproc-per-node "$ranks" \
        --max-restarts "${RESTARTS:-0}" -- "$root/launch/$2" "${@:3}"
}
