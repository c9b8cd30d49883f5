# What the link's tests need beside a server.

.PHONY: openssl
test-rust test-rust-slow: openssl
test-c test-c-slow test-c-valgrind: | redis-server

openssl:
	@$(NEED) openssl openssl openssl
