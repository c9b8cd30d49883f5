#!/bin/sh
# usage: examples.sh PROGRAM...
# Each example prints what tests/c/expected says.
. tests/c/harness.sh

prints_what_is_expected() {
    timeout 60 "$1" >"$scratch/output"
    diff -u "tests/c/expected/${1##*/}.txt" "$scratch/output"
}

for program; do check "$program" prints_what_is_expected "$program"; done
finish
