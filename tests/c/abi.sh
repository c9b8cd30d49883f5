#!/bin/sh
# usage: abi.sh LIBRARY SONAME
# What a linker and a loader see of the library.
. tests/c/harness.sh
library=$1 soname=$2

exported() { nm -D --defined-only "$library" | awk '{ print $3 }' | sort; }

exports_only_its_own_names() {
    exported | grep -qx pubsub_publish
    [ -z "$(exported | grep -v '^pubsub_')" ]
}

exports_what_the_header_declares() {
    $CC -E -P include/pubsub.h | grep -o 'pubsub_[a-z0-9_]*(' | tr -d '(' | sort -u >"$scratch/declared"
    exported | diff "$scratch/declared" -
}

dynamic_section_has() { readelf -d "$library" | grep -F "$1"; }

check "only pubsub_* symbols are exported" exports_only_its_own_names
check "the exported functions are those of the header" exports_what_the_header_declares
check "the SONAME is versioned" dynamic_section_has "[$soname]"
check "dlclose leaves the library mapped" dynamic_section_has NODELETE
finish
