/* Running part of a test in a forked child. */
#ifndef CHILD_H
#define CHILD_H

#include <sys/resource.h>
#include <sys/wait.h>

#include "harness.h"

/* A child that hangs is ended by its own alarm, before the parent's. */
static inline pid_t fork_child(void) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        failed_checks = 0;
        alarm(HANG_SECONDS / 4);
    }
    return child;
}

static inline void end_child(void) { _exit(failed_checks != 0); }

static inline int status_of(pid_t child) {
    int status = -1;
    CHECK_EQ(waitpid(child, &status, 0), child);
    return status;
}

/* The wait status of a child that runs `body`: 0 when its checks held. */
static inline int in_child(void (*body)(void)) {
    pid_t child = fork_child();
    if (child == 0) {
        body();
        end_child();
    }
    return status_of(child);
}

/* The same, keeping what the child writes to stderr. The child may abort. */
static inline int in_child_with_stderr(void (*body)(void), char *text, size_t capacity) {
    FILE *captured = tmpfile();
    pid_t child = fork_child();
    if (child == 0) {
        struct rlimit no_core = {0, 0};
        setrlimit(RLIMIT_CORE, &no_core);
        signal(SIGABRT, SIG_DFL);
        dup2(fileno(captured), STDERR_FILENO);
        body();
        end_child();
    }
    int status = status_of(child);
    rewind(captured);
    text[fread(text, 1, capacity - 1, captured)] = '\0';
    fclose(captured);
    return status;
}

#endif
