"""Checks that every name which the headers put in a program's global scope has our prefix."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

CXX = [*shlex.split(os.environ.get("CXX", "c++")), "-x", "c++", "-std=c++17", "-Iinclude"]
PREFIXED = re.compile(r"pubsub$|pubsub_|PUBSUB_")


def refused(prelude, names):
    """The names that a program cannot declare after `prelude`, or that are macros there."""
    lines = (f'#line 1 "name:{name}"\n#ifdef {name}\n#error\n#else\nnamespace {name} {{}};\n#endif\n' for name in names)
    source = prelude + "".join(lines)
    limit = "-ferror-limit=0" if "clang" in CXX[0] else "-fmax-errors=0"
    result = subprocess.run(
        [*CXX, limit, "-fsyntax-only", "-"], input=source, capture_output=True, text=True, check=False
    )
    return set(re.findall(r"^name:(\w+):[\d:]+ error", result.stderr, re.MULTILINE))


def leaks(include, text):
    """What `include` takes of the words in `text`, beyond what the system's headers take."""
    code = re.sub(r"//.*|/\*(?s:.*?)\*/", "", text)
    system = "".join(f"#include <{name}>\n" for name in re.findall(r"#include <(?!pubsub)(.*)>", code))
    words = {word for word in re.findall(r"\b[A-Za-z]\w*", code) if not PREFIXED.match(word)}
    # A keyword can confuse the compiler about the names after it, so those that it refused go first.
    while taken := refused(system, sorted(words)):
        words -= taken
    return refused(system + include, sorted(words))


def main():
    planted = "typedef struct Origin Origin;\n#define LIMIT 1\nint helper(int size);\nenum { first };\n"
    assert leaks(planted, planted) == {"Origin", "LIMIT", "helper", "first"}, "planted names went unnoticed"
    include = Path("include")
    headers = [include / "pubsub.h", include / "pubsub.hpp", *include.glob("pubsub/*.hpp")]
    found = leaks("#include <pubsub.hpp>\n", "".join(header.read_text("utf-8") for header in headers))
    # The addon's header needs Node's, and declares only macros and functions.
    addon = re.findall(
        r"^(?:#define|static inline [^(]*?) \*?(\w+)[( \n]",
        (include / "pubsub_node.h").read_text("utf-8"),
        re.MULTILINE,
    )
    assert "pubsub_node_wrap" in addon
    found.update(name for name in addon if not PREFIXED.match(name))
    if found:
        sys.exit(f"These names of the headers have no prefix: {', '.join(sorted(found))}")


if __name__ == "__main__":
    main()
