# The harness of the tests that are shell scripts: `check NAME COMMAND...` for each test, then `finish`.

passed=0 failed=0
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

check() {
    name=$1
    shift
    # Not the condition of an `if`, where the shell would ignore -e.
    (set -ex; "$@") >"$scratch/log" 2>&1
    status=$?
    if [ $status -eq 0 ]; then
        passed=$((passed + 1))
    else
        failed=$((failed + 1))
        echo "FAILED: $name"
        cat "$scratch/log"
    fi
}

finish() {
    echo "$passed passed, $failed failed"
    [ $failed -eq 0 ]
}
