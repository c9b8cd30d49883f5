/* A sandbox may take membarrier away after the library has begun to rely on it. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "host.h"

static atomic_int heard, published, stop, destroyed;

/* For every thread of the process, and for its children. */
static void refuse_membarrier(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_membarrier, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {COUNT(steps), steps};
    CHECK_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    CHECK_EQ(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter), 0);
    CHECK(syscall(SYS_membarrier, 0, 0, 0) == -1 && errno == ENOSYS);
}

static void *publish_and_idle(UNUSED void *unused) {
    CHECK(publish("news", "x") >= 1);
    published++;
    while (!stop) usleep(1000);
    return NULL;
}

static void *keep_publishing(UNUSED void *unused) {
    for (published += publish("news", "x") >= 1; !stop; sched_yield()) CHECK(publish("news", "x") >= 1);
    return NULL;
}

static void count_destroyed(UNUSED void *counter) { destroyed++; }

static void come_and_go(void) {
    for (int round = 1; round <= 300; round++) {
        atomic_int calls = 0;
        pubsub_client *client = client_on("news", count, &calls, count_destroyed);
        CHECK_EQ(psubscribe(client, "n*"), 2);
        CHECK_EQ(publish("news", "x"), 3);
        CHECK(calls >= 2);
        CHECK_EQ(unsubscribe(client, "news"), 1);
        CHECK_EQ(pubsub_client_free(client), 0);
        CHECK_EQ(destroyed, round);
    }
}

static void beside_two_threads(void *(*publisher)(void *), void (*body)(void)) {
    begin();
    keep(client_on("news", count, &heard, NULL));
    pthread_t threads[] = {spawn(publisher, NULL), spawn(publisher, NULL)};
    wait_for(&published, 2);
    body();
    stop = 1;
    for (int i = 0; i < COUNT(threads); i++) join(threads[i]);
    end();
}

static void in_a_sandbox(void) {
    refuse_membarrier();
    come_and_go();
}

static void in_a_sandboxed_child(void) { CHECK_EQ(in_child(in_a_sandbox), 0); }

HOST_TEST(clients_come_and_go_while_former_publishers_idle) { beside_two_threads(publish_and_idle, in_a_sandbox); }
HOST_TEST(clients_come_and_go_while_others_publish) { beside_two_threads(keep_publishing, in_a_sandbox); }
HOST_TEST(clients_come_and_go_in_a_forked_child) { beside_two_threads(keep_publishing, in_a_sandboxed_child); }
