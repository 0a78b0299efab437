#!/usr/bin/env bash
# A Prefect worker on a node of the Ray cluster. A flow reaches Ray through a raylet on its own
# machine, as Ray Client is not supported. The node has no CPUs to offer, so no trainer lands here.
set -euo pipefail

# The newest child stops first, so Ray outlives the worker, which needs it to stop its runs. The
# children are read from the shell's job table, since a signal can come before `$!` is stored.
stop() {
    trap '' INT TERM
    for child in $(jobs -p | tac); do
        kill "$child" 2>/dev/null && wait "$child" || true
    done
}
trap stop EXIT
trap 'exit 0' INT TERM

# KubeRay's command holds quotes.
eval "exec ${KUBERAY_GEN_RAY_START_CMD:-ray start --address=${RAY_HEAD:?} --num-cpus=0 --block}" &
# The worker stops by sending itself SIGINT, which a shell ignores in what it starts with `&`.
env --default-signal=INT prefect worker start --pool relight --type process &

# Either is useless alone: end, so that the container is started again.
wait -n
exit 1
