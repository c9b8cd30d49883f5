#!/bin/sh
# usage: abi.sh LIBRARY SONAME
# What a compiler and a loader see of the library.
. tests/c/harness.sh
library=$1 soname=$2
strict="-Wall -Wextra -pedantic -Werror -Iinclude -fsyntax-only"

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

# Included twice, with the macros used: a macro is only checked where it expands.
header_compiles() {
    "$@" $strict - <<'END'
#include <pubsub.h>
#include <pubsub.h>
pubsub_mailbox_options options = PUBSUB_MAILBOX_OPTIONS_INIT;
pubsub_mailbox_options callback_options = PUBSUB_CALLBACK_OPTIONS_INIT;
pubsub_connect_options connect_options = PUBSUB_CONNECT_OPTIONS_INIT;
pubsub_listen_options listen_options = PUBSUB_LISTEN_OPTIONS_INIT;
pubsub_server_totals server_totals = PUBSUB_SERVER_TOTALS_INIT;
pubsub_totals totals = PUBSUB_TOTALS_INIT;
size_t limits[] = {PUBSUB_MAX_CHANNEL_LEN, PUBSUB_MAX_PATTERN_LEN, PUBSUB_MAX_PAYLOAD_LEN};
END
}

cpp_header_compiles() {
    echo '#include <pubsub.hpp>' | $CXX -x c++ "$1" $strict -Wconversion -Wshadow -
}

check "only pubsub_* symbols are exported" exports_only_its_own_names
check "the exported functions are those of the header" exports_what_the_header_declares
check "the SONAME is versioned" dynamic_section_has "[$soname]"
check "dlclose leaves the library mapped" dynamic_section_has NODELETE
check "pubsub.h is valid C99, and its structs have no padding" header_compiles $CC -x c -std=c99 -Wstrict-prototypes -Wpadded
check "pubsub.h is valid C++11" header_compiles $CXX -x c++ -std=c++11
check "pubsub.hpp is valid C++17" cpp_header_compiles -std=c++17
check "pubsub.hpp is valid C++20" cpp_header_compiles -std=c++2a
finish
