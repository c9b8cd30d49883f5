.PHONY: test-snippets
TESTS += test-snippets

test-snippets: lib-debug
	@CC="$(CC)" CXX="$(CXX)" python3 tests/snippets.py $(LINK_DEBUG)
