# make bench-width                       the public calls in C, Rust, Python and Node, and the worst gaps among them
# make bench-width ONLY="node stream"    only these languages, URLs (memory, ipc, redis) and rows
#
# It is not part of `make bench`. The report takes each cell from its latest run, kept in build/bench/width.json.

WIDTH_PYTHON := $(PYTHON_DIR)/width
WIDTH_RLIB := target/c/release/libpubsub.rlib

.PHONY: bench-width lint-width wheel-width $(BENCH_DIR)/width-rust
LINTS += lint-width

bench-width: $(BENCH_DIR)/width-c $(BENCH_DIR)/width-rust node wheel-width redis-server
	"$(WIDTH_PYTHON)/bin/python" benches/width/main.py $(BENCH_DIR) $(ONLY)

$(BENCH_DIR)/width-c: benches/width/rows.cpp include/pubsub.h | lib
	@mkdir -p $(@D)
	$(CXX) -std=c++17 -Wall -Wextra $(CXXFLAGS) $< -o $@ $(LINK_PUBSUB)

# It is built beside the C library, whose compiled dependencies it shares.
$(BENCH_DIR)/width-rust: benches/width/rows.rs
	@mkdir -p $(@D)
	cargo rustc --locked --release --lib --crate-type rlib --features "$(FEATURES) serde" --target-dir target/c
	rustc --edition 2024 -O -C lto=thin -L target/c/release/deps --extern pubsub=$(WIDTH_RLIB) $< -o $@

wheel-width: $(VENV)/ready
	$(PYTHON) -m venv "$(WIDTH_PYTHON)"
	$(call install-wheel,$(WIDTH_PYTHON),release)

lint-width:
	rustfmt --edition 2024 --check benches/width/rows.rs
