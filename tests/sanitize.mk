# make sanitize             both of these
# make sanitize-address     the soak and the C and C++ tests, under AddressSanitizer
# make sanitize-thread      the same, under ThreadSanitizer

.PHONY: sanitize sanitize-address sanitize-thread

sanitize: sanitize-address sanitize-thread

sanitize-address sanitize-thread: sanitize-%: libuv
	@MAKE="$(MAKE)" CC="$(CC)" CXX="$(CXX)" tests/sanitize/run $* "$(TOOLS)" $(SONAME)
