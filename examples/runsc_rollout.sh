#!/usr/bin/env bash
# Roll out a new runsc without stranding a snapshot, on a temporary server and worker. As root:
#
#   make tools && export PATH="$PWD/.venv/bin:$PWD/.tools/bin:$PATH"
#   examples/runsc_rollout.sh runsc-20221219 runsc-20240729 .tools/rootfs
set -euo pipefail

[ $# -ge 3 ] || { echo "usage: $0 OLD_RUNSC NEW_RUNSC ROOTFS [PORT]" >&2; exit 2; }
old=$(command -v "$1") || { echo "$1 is not a program" >&2; exit 2; }
new=$(command -v "$2") || { echo "$2 is not a program" >&2; exit 2; }
rootfs=$(realpath -e "$3")

# Clear the environment, so that no setting for a real fleet applies here.
unset "${!REWARM_@}" "${!THUNDER_@}"
export REWARM_SERVER=127.0.0.1:${4:-7421}
work=$(mktemp -d) server= worker=

step() { printf '\n== %s\n' "$*"; }
wait_for() { # PID LOG WORD
  until grep -qs "\"$3\"" "$2"; do
    kill -0 "$1" 2>/dev/null || { cat "$2" >&2; exit 1; }
    sleep 0.1
  done
}
stop() { [ -z "$1" ] || { kill "$1" && wait "$1"; } 2>/dev/null || true; }
restart_worker() { # FLAGS...
  stop "$worker" && rm -f "$work/worker.log"
  rewarm-worker --worker-id w1 --sandbox-class gvisor --allow-path "$rootfs" \
    --data-dir "$work/worker" --host-dir "$work/host" "$@" 2>"$work/worker.log" &
  worker=$!
  wait_for "$worker" "$work/worker.log" registered
}
clean_up() { # Stop the sandbox first, because it would outlive its worker.
  [ -z "$worker" ] || rewarm sandbox stop counter --grace-period 0s >/dev/null || true
  stop "$worker" && stop "$server" && rm -rf "$work"
}
trap clean_up EXIT

rewarm-server --listen "$REWARM_SERVER" --no-auth --data-dir "$work/server" 2>"$work/server.log" &
server=$!
wait_for "$server" "$work/server.log" serving

step "1. Take a snapshot under the old build"
# runsc 20221219 kills a sandbox whose checkpoint fails, so checkpoints need this flag.
restart_worker --runsc "$old" --allow-lossy-checkpoints
rewarm sandbox run counter --rootfs "$rootfs" -- \
  sh -c 'i=0; while :; do i=$((i+1)); echo $i; sleep 0.2; done'
rewarm sandbox checkpoint counter before
old_runtime=$(rewarm snapshot get before --json | sed -n 's/.*"runtime_id": "\(.*\)".*/\1/p')

step "2. Restart the worker with the new build; it has kept a copy of the old one"
restart_worker --runsc "$new"

step "3. The snapshot still restores warm, and the counter continues"
rewarm sandbox restore before counter
rewarm sandbox logs counter

step "4. The old build cannot be retired yet: the plan exits with 3"
rewarm plan --retire-runtime "$old_runtime" || [ $? = 3 ]

step "5. The worker drops the old build once its sandboxes have ended, and its snapshots are deleted or have expired"
rewarm sandbox stop counter --grace-period 0s
rewarm snapshot delete before
while rewarm runtime list --json | grep "$old_runtime" >/dev/null; do sleep 1; done
rewarm runtime list
