# make test-model     model-check the concurrent protocols; LOOM_MAX_PREEMPTIONS=3 searches further
# make model-breaks   break each protocol on purpose, and require that a model fails

.PHONY: test-model lint-model lint-breaks model-breaks
SLOW_TESTS += test-model
LINTS += lint-model lint-breaks

MODEL_CARGO := RUSTFLAGS="--cfg pubsub_model" cargo
MODEL_TEST := $(MODEL_CARGO) test --locked --lib --profile model

# One thread, because the models take turns anyway.
test-model:
	$(MODEL_TEST) model:: -- --test-threads 1

# This profile makes Clippy check the library as a test, and only so.
lint-model:
	$(MODEL_CARGO) clippy --locked --lib --profile test --target-dir target/model-lint -- -D warnings

# CI does not run the breaks, so it checks that each still fits the source exactly.
lint-breaks:
	for each in tests/model/breaks/*.patch; do patch --dry-run --quiet --force --fuzz 0 --strip 1 < $$each || { echo "$$each is out of date"; exit 1; }; done

model-breaks:
	tests/model/run-breaks "$(BUILD)/model-breaks" '$(MODEL_TEST)' $(or $(BREAKS),tests/model/breaks/*.patch)
