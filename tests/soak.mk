# make soak             the soak test, optimised, for SOAK_SECONDS. `make test` runs it for three.

.PHONY: soak

soak:
	SOAK_SECONDS=$(or $(SOAK_SECONDS),60) cargo test --locked --release --features ipc,redis,server --test soak -- --nocapture
	SOAK_SECONDS=$(or $(SOAK_SECONDS),60) cargo test --locked --release --features ipc,redis,server --test bus memory_stays_flat -- --ignored
