// Searches for patterns that make a publish slow.
//
//     slow-patterns SEED SECONDS
//
// Fails if one case took more than a second. The seed fixes the cases that are drawn, and timings
// decide which of them are pursued.

#include <cstdio>
#include <cstdlib>

#include "search.hpp"

int main(int argc, char **argv) try {
    using namespace bench;
    if (argc != 3) throw std::runtime_error("usage: slow-patterns SEED SECONDS");
    Dice for_pairs(std::stoull(argv[1])), for_families = for_pairs;
    const double seconds = std::stod(argv[2]);
    const double slowest = search_pairs(for_pairs, seconds / 2);
    search_families(for_families, seconds / 2);
    if (slowest > 1) throw std::runtime_error("a case took more than a second");
    return EXIT_SUCCESS;
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
}
