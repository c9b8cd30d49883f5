"""usage: check.py [rust] [python] [javascript]

Fails on an import that goes upward or in a circle, in the tree at the working directory.
"""

import sys

from graph import circles
from packages import javascript_imports, python_imports
from rust_layers import rust_imports

LANGUAGES = {"rust": rust_imports, "python": python_imports, "javascript": javascript_imports}


def main() -> int:
    faults = []
    for language in sys.argv[1:] or LANGUAGES:
        imports = sorted(set(LANGUAGES[language]()), key=lambda each: each[:4])
        if not imports:
            faults.append(f"found no {language} import at all: has the source moved?")
        # One line for each pair of files, however often the one names the other.
        broken = {(each.source, each.target, each.fault): each for each in reversed(imports) if each.fault}
        faults += [f"{each.fault}: {each}" for each in reversed(broken.values())]
        for circle in circles(each for each in imports if not each.fault):
            faults.append("\n    ".join(["circle:", *map(str, circle)]))
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
