# make lint-imports                 no import goes upward or in a circle
# make lint-imports ONLY=python     in one of rust, python and javascript

.PHONY: lint-imports lint-planted-imports parsers
LINTS += lint-imports lint-planted-imports

PARSERS := $(TOOLS)/parsers

parsers:
	@cmp -s scripts/imports/requirements.txt "$(PARSERS)/ready" || { $(PYTHON) -m venv "$(PARSERS)" && \
		"$(PARSERS)/bin/python" $(PIP_INSTALL) -r scripts/imports/requirements.txt && \
		cp scripts/imports/requirements.txt "$(PARSERS)/ready"; }

lint-imports: parsers
	"$(PARSERS)/bin/python" scripts/imports/check.py $(ONLY)

lint-planted-imports: parsers
	"$(PARSERS)/bin/python" scripts/imports/test_check.py
