# make test-model     model-check the concurrent protocols; LOOM_MAX_PREEMPTIONS=3 searches further

.PHONY: test-model lint-model
TESTS += test-model
LINTS += lint-model

MODEL_CARGO := RUSTFLAGS="--cfg pubsub_model" cargo
MODEL_TEST := $(MODEL_CARGO) test --locked --lib --profile model --target-dir "$(abspath target)"

# One thread, because the models take turns anyway.
test-model:
	$(MODEL_TEST) model:: -- --test-threads 1

# This profile makes Clippy check the library as a test, and only so.
lint-model:
	$(MODEL_CARGO) clippy --locked --lib --profile test --target-dir target/model-lint -- -D warnings
