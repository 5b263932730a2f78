# Runs under busybox, on the host or in a guest, in the folder that verdicts.py has laid out.
# `take MACHINE` checkpoints a counter under each runtime. `restore` tries each checkpoint under each.
set -u
mkdir -p images
for runtime in 20221219-ptrace 20240729-ptrace 20240729-systrap; do
  runsc="./runsc-${runtime%-*} --root=state --platform=${runtime#*-} --network=none --ignore-cgroups"
  runsc="$runsc --overlay2=none"

  # Succeeds if the sandbox prints a few more lines, which an exit status would not prove.
  counts() {
    while [ "$(grep -ac '^tick' out)" -lt 3 ]; do
      kill -0 $! 2>/dev/null || return 1
      sleep 0.2
    done
  }
  start() {
    id=trial-$RANDOM$RANDOM
    : >out
    { $runsc "$@" "$id" 2>&1 </dev/null | cat >>out; } &
  }
  finish() {
    $runsc kill "$id" KILL >/dev/null 2>&1
    wait
    rm -f out
  }

  if [ "$1" = take ]; then
    mkdir "images/$2:$runtime"
    start run
    counts && $runsc checkpoint --image-path="images/$2:$runtime" "$id" && echo "TAKEN $runtime"
    finish
    continue
  fi
  for image in images/*; do
    start restore --image-path="$image"
    counts && outcome=ok || outcome=failed
    echo "RESULT ${image#*/} $runtime $outcome"
    finish
  done
done
