// What the two searches share.
#pragma once

#include <time.h>

#include <random>

#include "workload.hpp"

namespace bench {

// This thread's own time, which other work on the machine hardly changes.
inline double cpu_seconds() {
    timespec now{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

class Dice {
public:
    explicit Dice(uint64_t seed) : engine_(seed) {}

    size_t below(size_t bound) { return engine_() % bound; }

    template <typename T> const T &pick(const std::vector<T> &choices) { return choices[below(choices.size())]; }

private:
    std::mt19937_64 engine_;
};

// Prints the slowest patterns and channels that it finds, and returns the longest time in seconds.
double search_pairs(Dice &dice, double seconds);

// Prints the families of patterns that the index tells apart worst.
void search_families(Dice &dice, double seconds);

} // namespace bench
