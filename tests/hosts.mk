# make test-hosts            the library does no harm to a host with a sandbox, a memory limit or signals of its own
# make test-hosts-jemalloc   nor to one that forks, and whose allocator has fork handlers

TESTS += test-hosts
SLOW_TESTS += test-hosts-jemalloc
.PHONY: test-hosts test-hosts-jemalloc

HOST_TESTS := $(addprefix $(BUILD)/,$(basename $(wildcard tests/hosts/*.c)))

$(HOST_TESTS): $(BUILD)/%: %.c $(C_TEST_HEADERS) $(wildcard tests/hosts/*.h) | lib-debug
	@mkdir -p $(@D)
	$(CC) -std=c11 -D_GNU_SOURCE $(C_WARNINGS) -gdwarf-4 -o $@ $< $(LINK_DEBUG) -ldl

test-hosts: $(filter-out %/jemalloc,$(HOST_TESTS)) | redis-server
	@tests/c/run $^

# With no thread cache, every allocation takes one of the allocator's locks. jemalloc registers its fork
# handlers when libstdc++ first allocates: before our library starts in the first run, and after it in the second.
test-hosts-jemalloc: $(BUILD)/tests/hosts/jemalloc
	@$(NEED) libjemalloc2 libjemalloc libjemalloc.so.2
	LD_LIBRARY_PATH="$(TOOLS)/lib" LD_PRELOAD=libjemalloc.so.2 MALLOC_CONF=tcache:false $<
	LD_LIBRARY_PATH="$(TOOLS)/lib" LD_PRELOAD="libjemalloc.so.2 libstdc++.so.6" MALLOC_CONF=tcache:false $<
