/* An allocator's fork handlers take its locks. Ours must have finished waiting for threads that allocate by then. */
#include <dlfcn.h>

#include "host.h"

static atomic_int started, stop;

static void *allocate_under_our_locks(void *channel) {
    for (started++; !stop;) {
        pubsub_client *mailbox = mailbox_on(channel, NULL);
        CHECK_EQ(psubscribe(mailbox, "other.*"), 2);
        CHECK_EQ(publish(channel, "x"), 1);
        CHECK_EQ(pubsub_client_free(mailbox), 0);
    }
    return NULL;
}

static void use_the_broker(void) {
    pubsub_client *mailbox = mailbox_on("child", NULL);
    CHECK_EQ(publish("child", "x"), 1);
    CHECK_EQ(take(mailbox, 0), 0);
}

HOST_TEST(forking_under_load_does_not_deadlock) {
    CHECK(dlsym(RTLD_DEFAULT, "mallctl"));
    /* The harness's handler allocates, so it would hang too. */
    signal(SIGALRM, SIG_DFL);
    begin();
    pthread_t threads[] = {spawn(allocate_under_our_locks, "a"), spawn(allocate_under_our_locks, "b")};
    wait_for(&started, COUNT(threads));
    for (int i = 0; i < 200; i++) {
        alarm(HANG_SECONDS / 4);
        CHECK_EQ(in_child(use_the_broker), 0);
    }
    stop = 1;
    for (int i = 0; i < COUNT(threads); i++) join(threads[i]);
    end();
}
