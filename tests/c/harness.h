/* A tiny harness for C and C++. TEST(name) defines a test; a failed CHECK, on any thread, fails the
 * running one. The program's arguments, if any, are the names of the tests to run. */
#ifndef HARNESS_H
#define HARNESS_H

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TESTS = 64, MAX_FAILURES_SHOWN = 5, HANG_SECONDS = 120 };

static struct {
    const char *name;
    void (*run)(void);
} tests[MAX_TESTS];
static int test_count, failed_checks;
static const char *running_test = "";

#define TEST(test)                                                                                                     \
    static void test(void);                                                                                            \
    __attribute__((constructor)) static void register_##test(void) {                                                   \
        if (test_count == MAX_TESTS) abort();                                                                          \
        tests[test_count].name = #test;                                                                                \
        tests[test_count++].run = test;                                                                                \
    }                                                                                                                  \
    static void test(void)

/* Not through stderr's FILE, whose lock a forked child may inherit held. */
#define FAIL(file, line, format, ...)                                                                                  \
    (__atomic_add_fetch(&failed_checks, 1, __ATOMIC_SEQ_CST) <= MAX_FAILURES_SHOWN                                     \
         ? (void)dprintf(STDOUT_FILENO, "%s:%d: " format "\n", file, line, __VA_ARGS__)                                \
         : (void)0)

#define CHECK(condition) ((condition) ? (void)0 : FAIL(__FILE__, __LINE__, "not true: %s", #condition))
#define CHECK_EQ(actual, expected) check_eq((long long)(actual), (long long)(expected), #actual, __FILE__, __LINE__)
#define CHECK_TEXT(actual, expected) check_text(actual, expected, __FILE__, __LINE__)

static inline void check_eq(long long actual, long long expected, const char *what, const char *file, int line) {
    if (actual != expected) FAIL(file, line, "%s is %lld, not %lld", what, actual, expected);
}

static inline void check_text(const char *actual, const char *expected, const char *file, int line) {
    if (strcmp(actual, expected) != 0) FAIL(file, line, "got \"%s\", not \"%s\"", actual, expected);
}

/* How often to repeat something: `full` times, or fewer under valgrind. */
static inline int rounds(int full) {
    const char *divisor = getenv("TEST_ROUNDS_DIVISOR");
    int reduced = divisor ? full / atoi(divisor) : full;
    return reduced < 2 ? 2 : reduced;
}

/* Not with dprintf, which allocates: the signal may have come in the middle of malloc. */
static void name_the_test_and_die(int number) {
    const char *words[] = {number == SIGALRM ? "HUNG: " : "CRASHED: ", running_test, "\n"};
    for (int i = 0; i < 3; i++) {
        if (write(STDOUT_FILENO, words[i], strlen(words[i])) < 0) break;
    }
    signal(number, SIG_DFL);
    raise(number);
}

int main(int argc, char **argv) {
    int passed = 0, failed = 0;
    signal(SIGALRM, name_the_test_and_die);
    signal(SIGSEGV, name_the_test_and_die);
    signal(SIGABRT, name_the_test_and_die);
    for (int i = 0; i < test_count; i++) {
        int chosen = argc == 1;
        for (int j = 1; j < argc; j++) chosen |= strcmp(argv[j], tests[i].name) == 0;
        if (!chosen) continue;
        running_test = tests[i].name;
        failed_checks = 0;
        /* Valgrind and the sanitizers cut the rounds, but a test of a fixed limit cannot be cut. */
        alarm(getenv("TEST_ROUNDS_DIVISOR") ? 5 * HANG_SECONDS : HANG_SECONDS);
        tests[i].run();
        if (failed_checks) dprintf(STDOUT_FILENO, "FAILED: %s\n", running_test);
        ++*(failed_checks ? &failed : &passed);
    }
    dprintf(STDOUT_FILENO, "%d passed, %d failed\n", passed, failed);
    return failed || !passed;
}

#endif
