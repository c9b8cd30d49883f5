# What the link's tests need beside a server.

.PHONY: openssl
test-rust: openssl
test-c test-c-valgrind: | redis-server

openssl:
	@$(NEED) openssl openssl openssl
