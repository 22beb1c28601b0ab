#!/usr/bin/env bash
# Runs benchmarks/nodes.py on 2 nodes of 4 CPU ranks. Each node is a network namespace with a host name of its own.
# It needs root and iproute2. Run it from the root of the checkout: bash benchmarks/nodes.sh [--output FOLDER]
set -euo pipefail
python=${PYTHON:-python3}
nodes=("mxshard$$a" "mxshard$$b")

trap 'for node in "${nodes[@]}"; do ip netns delete "$node"; done' EXIT
for node in "${nodes[@]}"; do ip netns add "$node"; done
ip link add wire netns "${nodes[0]}" type veth peer name wire netns "${nodes[1]}"

jobs=()
for index in 0 1; do
    node=${nodes[index]}
    ip -n "$node" address add "10.0.0.$((index + 1))/24" dev wire
    ip -n "$node" link set wire up
    ip -n "$node" link set lo up
    GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 ip netns exec "$node" unshare --uts \
        bash -c 'hostname "$0" && exec "$@"' "$node" \
        "$python" -m torch.distributed.run --nnodes 2 --node-rank "$index" --nproc-per-node 4 \
        --master-addr 10.0.0.1 -m benchmarks.nodes --device cpu "$@" &
    jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job"; done
