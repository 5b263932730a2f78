#!/usr/bin/env bash
# Replace runsc on two temporary workers while sandboxes keep starting from a template. As root:
#
#   make tools && export PATH="$PWD/.venv/bin:$PWD/.tools/bin:$PATH"
#   cp .tools/bin/runsc-20240729 old-runsc && echo >> old-runsc    # another digest is another build
#   examples/runsc_rollout.sh ./old-runsc runsc-20240729 .tools/rootfs
set -euo pipefail

[ $# -ge 3 ] || { echo "usage: $0 OLD_RUNSC NEW_RUNSC ROOTFS [PORT]" >&2; exit 2; }
old=$(command -v "$1") || { echo "$1 is not a program" >&2; exit 2; }
new=$(command -v "$2") || { echo "$2 is not a program" >&2; exit 2; }
rootfs=$(realpath -e "$3")

# Clear the environment, so that no setting for a real fleet applies here.
unset "${!REWARM_@}" "${!THUNDER_@}"
export REWARM_SERVER=127.0.0.1:${4:-7421}
work=$(mktemp -d)
# Under runsc 20221219, only /tmp is writable.
app=$([[ $("$old" --version) = *20221219* ]] && echo /tmp/app || echo /app)
declare -A pids

step() { printf '\n== %s\n' "$*"; }
wait_for() { # NAME TEXT: wait until that process has logged the text.
  until grep -qs "$2" "$work/$1.log"; do
    kill -0 "${pids[$1]}" 2>/dev/null || { cat "$work/$1.log" >&2; exit 1; }
    sleep 0.1
  done
}
stop() { [ -z "${pids[$1]:-}" ] || { kill "${pids[$1]}" && wait "${pids[$1]}"; } 2>/dev/null || true; }
restart_worker() { # ID RUNSC
  stop "$1" && rm -f "$work/$1.log"
  # runsc 20221219 kills a sandbox whose checkpoint fails, so it needs the last flag.
  rewarm-worker --worker-id "$1" --runsc "$2" --sandbox-class gvisor --allow-path "$rootfs" \
    --data-dir "$work/$1" --host-dir "$work/host" --snapshot-store "file://$work/store" \
    --allow-lossy-checkpoints 2>"$work/$1.log" &
  pids[$1]=$!
  wait_for "$1" '"registered"'
}
clean_up() { # Stop the sandboxes first, because they would outlive their workers.
  stop load
  # If our server is not running, whatever answers on its port is someone else's.
  if grep -qs '"serving"' "$work/server.log" && kill -0 "${pids[server]}" 2>/dev/null; then
    for id in $(rewarm sandbox list --json | sed -n 's/.*"sandbox_id": "\(.*\)".*/\1/p'); do
      rewarm sandbox stop "$id" --grace-period 0s >/dev/null || true
    done
  fi
  stop w1 && stop w2 && stop server && rm -rf "$work"
}
trap clean_up EXIT

rewarm-server --listen "$REWARM_SERVER" --no-auth --data-dir "$work/server" 2>"$work/server.log" &
pids[server]=$!
wait_for server '"serving"'

step "1. Under the old build, apply a template, and leave work in three of its sandboxes"
restart_worker w1 "$old"
restart_worker w2 "$old"
rewarm template apply app --rootfs "$rootfs" --cpu 0.25 --memory 256Mi --no-command \
  --setup "mkdir $app && cd $app && echo installed > library && touch unwanted"
for id in first second asleep; do
  rewarm sandbox run $id --template app --allow-reboot
  rewarm sandbox exec $id -w $app -- sh -c "echo $id > /tmp/notes; ln -s /tmp/notes link; rm unwanted"
done
rewarm sandbox suspend asleep
old_runtime=$(rewarm sandbox get first --json | sed -n 's/.*"runtime_id": "\(.*\)".*/\1/p')

step "2. Keep starting sandboxes from the template"
python3 "$(dirname "$0")/steady_starts.py" app >"$work/load.log" 2>&1 &
pids[load]=$!
wait_for load '^start 1:'

step "3. Restart each worker with the new build; the template is built for it unasked"
for id in w1 w2; do
  rewarm worker drain $id --reason "new runsc"
  # Let the start that may be under way on this worker finish.
  wait_for load "^start $(($(wc -l <"$work/load.log") + 1)):"
  restart_worker $id "$new"
  rewarm worker resume $id
done

step "4. Forecast the retirement of the old build: the plan exits with 3 while sandboxes use it"
rewarm plan --retire-runtime "$old_runtime" || [ $? = 3 ]

step "5. Retire it: the sandboxes reboot with their files, and then the workers drop it"
SECONDS=0
rewarm runtime retire "$old_runtime" --reason "security fix" --wait
while rewarm runtime list --json | grep "$old_runtime" >/dev/null; do sleep 1; done
echo "The old build was gone after $SECONDS s."
rewarm runtime list

step "6. Every sandbox has its files, and every start was warm"
for id in first second asleep; do
  rewarm sandbox exec $id -w $app -- sh -c 'echo $(cat link library; ls)'
done
kill "${pids[load]}"
wait "${pids[load]}" || { cat "$work/load.log" >&2; exit 1; }
unset 'pids[load]'
tail -n 1 "$work/load.log"
