# make test-releases             each release in tests/release/releases.txt against today's code
# make test-release-c-COMMIT     its C and C++ binaries, on today's optimised library
# make test-release-python-COMMIT, test-release-node-COMMIT
#                                its tests on today's package, which shares brokers with that release's library

RELEASE_LIST := tests/release/releases.txt
RELEASES := $(shell awk '/^[0-9a-f]/ { print $$1 }' $(RELEASE_LIST))
RELEASE_DIR := $(BUILD)/releases
for-releases = $(addprefix test-release-$(1)-,$(RELEASES))
RELEASE_TESTS := $(foreach language,c python node,$(call for-releases,$(language)))

SLOW_TESTS += test-releases
.PHONY: test-releases $(RELEASE_TESTS)

test-releases: $(RELEASE_TESTS)

# A release's source, with a debug build of its library where its own Makefile looks for one. Where one of its tests
# expects what has since been added or corrected, a patch gives it the right expectation.
$(RELEASES:%=$(RELEASE_DIR)/%/ready): $(RELEASE_DIR)/%/ready: $(wildcard tests/release/*.patch) | target/%/debug
	@git cat-file -e $* || { echo "Release $* is not in the history: run git fetch --unshallow"; exit 1; }
	@mkdir -p $(@D)/build/lib
	git archive $* | tar -x -C $(@D)
	$(if $(wildcard tests/release/$*.patch),patch -s -p1 -d $(@D) <tests/release/$*.patch)
	cargo rustc --locked --lib --crate-type cdylib --features redis,server --manifest-path $(@D)/Cargo.toml --target-dir target/$*
	@install target/$*/debug/libpubsub.so $(@D)/build/lib
	@ln -sf libpubsub.so $(@D)/build/lib/$(SONAME)
	@touch $@

$(call for-releases,c): test-release-c-%: $(RELEASE_DIR)/%/ready lib libuv redis-server
	tests/release/c $(<D) "$(abspath $(LIB_DIR))" "$(TOOLS)"

$(call for-releases,python): test-release-python-%: $(RELEASE_DIR)/%/ready python-debug redis-server
	cd $(<D) && PUBSUB_LIB_DIR="$$PWD/build/lib" CC="$(CC)" "$(VENV)/bin/python" -m pytest -q -p no:asyncio \
		$(addprefix --deselect tests/python/,$(shell sed -n 's/^$*//p' $(RELEASE_LIST)))

$(call for-releases,node): test-release-node-%: $(RELEASE_DIR)/%/ready node-debug $(NODE_TOOLS) redis-server openssl
	tests/release/node $(<D) $(NODE_TEST)
