# make            the C library in build/lib, and the pubsub command in build/bin
# make demo       run the C example, and then C, Python and Node on one bus
# make test       the quick tests of every language
# make test-all   all the other tests
# make lint       formatters, linters, and a check that the header is current
# make bench      every benchmark; make bench-width times each public call in each language
# make soak, chaos, fuzz, sanitize, model-breaks   the longer checks of docs/contributors/testing.md
# make dist       packages that install with no Rust, in dist/; make test-dist installs and runs them
# make header     regenerate include/pubsub.h
# make install    honours PREFIX, LIBDIR and DESTDIR

ifneq ($(filter 3.%,$(MAKE_VERSION)),)
$(error This takes GNU make 4. On macOS, run `brew install make` and then `gmake`)
endif

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
FEATURES ?= ipc redis server
CFLAGS ?= -O2 -g
CXXFLAGS ?= -O2 -g

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml | head -n 1)

# The shared library's names: for the linker, for the loader, and of its file. And what the static one needs.
SYSTEM ?= $(shell uname -s)
ifeq ($(SYSTEM),Darwin)
shared-name = libpubsub$(1).dylib
STATIC_LIBS := -liconv -Wl,-framework,Security -Wl,-framework,CoreFoundation
STATIC_OPTIONS :=
else
shared-name = libpubsub.so$(1)
STATIC_LIBS := -lpthread -ldl -lm -lrt -lutil
STATIC_OPTIONS := LINKER:-z,nodelete
endif
SHARED := $(call shared-name,)
SONAME := $(call shared-name,.$(firstword $(subst ., ,$(VERSION))))
SHARED_FILE := $(call shared-name,.$(VERSION))

BUILD := build
LIB_DIR := $(BUILD)/lib
DEBUG_DIR := $(BUILD)/debug
link-with = -Iinclude -L$(1) -lpubsub -Wl,-rpath,"$(abspath $(1))" -pthread
LINK_PUBSUB := $(call link-with,$(LIB_DIR))
LINK_DEBUG := $(call link-with,$(DEBUG_DIR))

# Tools that the machine lacks are unpacked here; see tools/need.
TOOLS := $(abspath $(BUILD)/tools)
NEED := tools/need "$(TOOLS)"
# The old kind of run path also finds what an unpacked library itself needs.
LINK_TOOLS := -L"$(TOOLS)/lib" -Wl,--disable-new-dtags,-rpath,"$(TOOLS)/lib"
export PATH := $(TOOLS)/bin:$(PATH)

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.PHONY: lib lib-debug test test-all lint bench clean test-rust test-rust-slow lint-rust redis-server

# Each part of the project appends its own targets to these.
TESTS := test-rust
SLOW_TESTS := test-rust-slow
LINTS := lint-rust
BENCHES :=
include $(wildcard bindings/*/*.mk benches/*.mk tools/packaging/*.mk tests/*.mk)

test: $(TESTS)
test-all: $(SLOW_TESTS)
lint: $(LINTS)
bench: $(BENCHES)

# Tests wait much of the time, so they run side by side, and beside the builds. `make -j1` runs them in turn.
RUNNING := $(MAKECMDGOALS) $(if $(filter test,$(MAKECMDGOALS)),$(TESTS)) $(if $(filter test-all,$(MAKECMDGOALS)),$(SLOW_TESTS))
ifneq ($(filter test test-all,$(MAKECMDGOALS)),)
MAKEFLAGS += -j3 --output-sync=target --no-print-directory
endif
# Cargo would look for make's job server, which only a recursive make is given, and warn.
export CARGO_MAKEFLAGS :=

# An install replaces the addon that other tests load, or the files that Cargo made for another interpreter.
test-node-install: | $(filter test-node test-node-slow test-release,$(RUNNING))
test-python-free-threaded: | $(filter test-python-install,$(RUNNING))

# The crate types are named because Cargo skips link-time optimisation when it also builds the rlib.
lib:
	cargo rustc --locked --release --lib --crate-type cdylib,staticlib --features "$(FEATURES)" --target-dir target/c
	@mkdir -p $(LIB_DIR)
	@install -C target/c/release/$(SHARED) $(LIB_DIR)
	@install -C -m 644 target/c/release/libpubsub.a $(LIB_DIR)
	@ln -sf $(SHARED) $(LIB_DIR)/$(SONAME)

# The library that tests link. `cargo test` makes the very same build, so one of the two is free.
lib-debug:
	cargo build --locked --lib --features "$(FEATURES)" --target-dir target
	@mkdir -p $(DEBUG_DIR)
	@install -C target/debug/$(SHARED) $(DEBUG_DIR)
	@ln -sf $(SHARED) $(DEBUG_DIR)/$(SONAME)

# Every build of the crate is called libpubsub.so, so each set of features needs a target directory of its own.
# A new one starts as a copy, taken under Cargo's lock, and compiles only the dependencies whose features differ.
target/%/debug: | lib-debug
	@mkdir -p $@
	@cd target/debug && $(if $(shell command -v flock),flock .cargo-lock) \
		tar -c --format=posix --exclude='*pubsub*' .fingerprint build deps | tar -x -C "$(abspath $@)"

test-rust: redis-server | lib-debug
	cargo test --locked --features "$(FEATURES)"

test-rust-slow: redis-server | lib-debug
	cargo test --locked --features "$(FEATURES)" --tests -- --ignored

lint-rust:
	cargo fmt --check
	cargo clippy --locked --all-targets --features "$(FEATURES)" -- -D warnings

redis-server:
	@$(NEED) "redis-server redis-tools" redis-server redis-server redis-cli redis-benchmark

clean:
	rm -rf $(BUILD) target
