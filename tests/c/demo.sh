#!/bin/sh
# usage: demo.sh C_MEMBER PYTHON NODE
# On the bus of `make demo`, each process hears each of the others.
. tests/c/harness.sh

all_hear_each_other() {
    examples/bus/run "$1" "$2" "$3" >"$scratch/output"
    shift 3
    for reader; do
        for writer; do [ "$reader" = "$writer" ] || echo "  $reader got hello from $writer"; done
    done | sort >"$scratch/expected"
    tail -n +2 "$scratch/output" | sort | diff "$scratch/expected" -
}

check "C alone" all_hear_each_other "$1" "" "" C "another C"
check "C, Python and Node" all_hear_each_other "$1" "$2" "$3" C Python Node
finish
