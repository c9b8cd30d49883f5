#!/bin/sh
# usage: headers.sh C_COMPILER CXX_COMPILER
# The headers give no warning, in each language and mode, and take no name that is not ours.
. tests/c/harness.sh
cc=$1 cxx=$2
strict="-Wall -Wextra -Wpedantic -Werror -Iinclude -fsyntax-only"

# Included twice, with the macros used: a macro is only checked where it expands.
header_compiles() {
    {
        printf '#include <pubsub.h>\n#include <pubsub.h>\n'
        sed -n 's/^#define \(PUBSUB_.*_INIT\) {sizeof(\([a-z_]*\)).*/\2 made_by_\1 = \1;/p' include/pubsub.h | grep .
        echo 'size_t limits[] = {PUBSUB_MAX_CHANNEL_LEN, PUBSUB_MAX_PATTERN_LEN, PUBSUB_MAX_PAYLOAD_LEN};'
    } >"$scratch/source"
    "$@" $strict "$scratch/source"
}

# The plugin uses every part, and a template is only checked where it is used.
cpp_header_compiles() { $cxx "$@" $strict -Wconversion -Wshadow tests/cpp/plugin/plugin.cpp; }

check "pubsub.h is valid C99, and its structs have no padding" header_compiles $cc -x c -std=c99 -Wstrict-prototypes -Wpadded
check "pubsub.h is valid C++11" header_compiles $cxx -x c++ -std=c++11
check "pubsub.hpp is valid C++17" cpp_header_compiles -std=c++17
check "pubsub.hpp is valid C++20" cpp_header_compiles -std=c++2a
check "pubsub.hpp needs no exceptions and no RTTI" cpp_header_compiles -std=c++17 -fno-exceptions -fno-rtti
check "pubsub.hpp gives errors as values on request" cpp_header_compiles -std=c++17 -DPUBSUB_NO_EXCEPTIONS
check "every name in the headers has our prefix" env CXX="$cxx" python3 tests/abi/names.py
finish
