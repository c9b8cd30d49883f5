/* A redis-server from PATH, on a Unix socket in a directory of its own. For C and C++. */
#ifndef REDIS_H
#define REDIS_H

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "harness.h"

static struct {
    char directory[32], socket[48], url[80];
    pid_t pid;
    FILE *log;
} redis;

/* Returns once the server accepts connections. Its password is "sesame". It dies with the calling thread, so a test
 * that crashes leaves no server behind. */
static inline void start_redis(void) {
    if (!redis.directory[0]) {
        CHECK(mkdtemp(strcpy(redis.directory, "/tmp/pubsub-XXXXXX")));
        snprintf(redis.socket, sizeof redis.socket, "%s/socket", redis.directory);
        snprintf(redis.url, sizeof redis.url, "unix://%s?pass=sesame", redis.socket);
    }
    const char *words[] = {"redis-server", "--port", "0", "--unixsocket", redis.socket, "--requirepass", "sesame",
                           "--dir", redis.directory, NULL};
    int log[2];
    CHECK_EQ(pipe2(log, O_CLOEXEC), 0);
    pid_t test = getpid();
    redis.pid = fork();
    if (redis.pid < 0) abort();
    if (redis.pid == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != test) _exit(1);
        dup2(log[1], STDOUT_FILENO);
        execvp(words[0], (char **)words);
        dprintf(STDERR_FILENO, "this test needs redis-server on PATH\n");
        _exit(1);
    }
    close(log[1]);
    redis.log = fdopen(log[0], "r");
    char line[512] = "";
    while (!strcasestr(line, "ready to accept connections")) {
        if (!fgets(line, sizeof line, redis.log)) abort();
    }
}

/* As a crash would. `start_redis` then starts another at the same URL. */
static inline void kill_redis(void) {
    kill(redis.pid, SIGKILL);
    CHECK_EQ(waitpid(redis.pid, NULL, 0), redis.pid);
    fclose(redis.log);
    unlink(redis.socket);
}

static inline void end_redis(void) {
    kill_redis();
    CHECK_EQ(rmdir(redis.directory), 0);
    redis.directory[0] = '\0';
}

#endif
