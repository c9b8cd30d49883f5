# make slow-patterns   search for slow patterns, from SEED and for SEARCH_SECONDS

SEED ?= 1
SEARCH_SECONDS ?= 120

.PHONY: slow-patterns

slow-patterns: $(BUILD)/slow-patterns
	$< $(SEED) $(SEARCH_SECONDS)

$(BUILD)/slow-patterns: $(wildcard benches/slow_patterns/*) $(wildcard benches/native/*.hpp) include/pubsub.h | lib
	$(CXX) -std=c++17 -Wall -Wextra -Ibenches/native $(CXXFLAGS) $(filter %.cpp,$^) -o $@ $(LINK_PUBSUB)
