.PHONY: test-snippets test-links
TESTS += test-snippets test-links

test-snippets: lib-debug
	@CC="$(CC)" CXX="$(CXX)" python3 tests/snippets.py $(LINK_DEBUG)

test-links:
	@python3 tests/links.py
