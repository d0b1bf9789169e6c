# Sourced by .ci/run: headings, and functions that run in the background, each with a log.

logs=$PWD/.tools/logs
mkdir -p "$logs"
declare -A running=()

section() { printf '\n== %s (at %d min %d s)\n' "$1" $((SECONDS / 60)) $((SECONDS % 60)); }

start() { # a function's name
    set -m # for a process group of its own, in which SIGINT is not ignored
    "$1" </dev/null >"$logs/$1.log" 2>&1 &
    running[$1]=$!
    set +m
}

finish() { # waits for that function, and fails with its log if it failed
    local code=0
    wait "${running[$1]}" || code=$?
    unset "running[$1]"
    if ((code)); then
        cat "$logs/$1.log"
        echo "$1 failed with code $code" >&2
        exit "$code"
    fi
}

# An interrupt lets pytest stop its containers and daemons.
interrupt_the_rest() {
    local pid
    for pid in "${running[@]}"; do
        kill -s INT -- "-$pid" 2>/dev/null || true
    done
    wait
}
trap interrupt_the_rest EXIT
