/* Calls made while a thread or the process is ending, after the library's own thread-locals may be gone. */
#include "child.h"
#include "support.h"

static void reply(UNUSED const pubsub_message *message, UNUSED void *label) {
    publish("reply", "2");
    note("replied");
}

static void use_everything(void) {
    pubsub_client *replier = client_on("request", reply, "replier", note_destroyed);
    pubsub_client *listener = client_on(NULL, record, "a", NULL), *mailbox = mailbox_on("reply", NULL);
    psubscribe(listener, "re*");
    CHECK_EQ(publish("request", "1"), 2);
    CHECK_EQ(take(mailbox, 0), 0);
    CHECK_EQ(take(mailbox, 1), PUBSUB_ERR_TIMEOUT);
    CHECK_EQ(pubsub_client_free(replier) | pubsub_client_free(listener) | pubsub_client_free(mailbox), 0);
    pubsub_broker_free(pubsub_broker_new());
    CHECK_NOTES("replied a:re*>request=1 a:re*>reply=2 box:reply=2 replier:destroyed");
}

static void use_everything_and_end(void) {
    use_everything();
    end();
    end_child();
}

static void exit_after_use(void) {
    atexit(use_everything_and_end);
    use_everything();
    exit(2); /* the handler replaces this status */
}

BROKER_TEST(an_atexit_handler_may_use_the_broker) { CHECK_EQ(in_child(exit_after_use), 0); }

static void exit_now(UNUSED const pubsub_message *message, UNUSED void *user_data) { exit(2); }

static void free_the_exiting_client(void) {
    CHECK_EQ(pubsub_client_free(kept[0]), PUBSUB_DEFERRED);
    end_child();
}

static void exit_from_a_callback(void) {
    atexit(free_the_exiting_client);
    publish("exit", "");
    _exit(3);
}

BROKER_TEST(a_callback_may_exit_and_an_atexit_handler_may_free_its_client) {
    keep(client_on("exit", exit_now, NULL, NULL));
    CHECK_EQ(in_child(exit_from_a_callback), 0);
}

static pthread_t worker;
static atomic_int worker_step;

static void *publish_and_wait(void *channel) {
    publish_once(channel);
    worker_step++;
    wait_for(&worker_step, 2);
    return NULL;
}

static void join_and_free_the_exiting_client(void) {
    worker_step++;
    join(worker);
    free_the_exiting_client();
}

static void exit_from_a_callback_with_a_worker(void) {
    worker = spawn(publish_and_wait, "other");
    wait_for(&worker_step, 1);
    atexit(join_and_free_the_exiting_client);
    publish("exit", "");
    _exit(3);
}

BROKER_TEST(that_handler_may_first_join_another_thread) {
    keep(client_on("exit", exit_now, NULL, NULL));
    CHECK_EQ(in_child(exit_from_a_callback_with_a_worker), 0);
}

static pthread_key_t key;
static atomic_int destructor_calls;

/* Setting the value again brings the destructor back in each of the system's rounds. */
static void use_everything_again(void *rounds_left) {
    use_everything();
    destructor_calls++;
    pthread_setspecific(key, (void *)((intptr_t)rounds_left - 1));
}

static void *end_with_a_destructor(void *used_before) {
    if (used_before) use_everything();
    pthread_setspecific(key, (void *)4);
    return NULL;
}

BROKER_TEST(a_pthread_key_destructor_may_use_the_broker) {
    use_everything();
    pthread_key_create(&key, use_everything_again);
    for (intptr_t i = 0; i < rounds(20); i++) join(spawn(end_with_a_destructor, (void *)(i % 2)));
    CHECK_EQ(destructor_calls, 4 * rounds(20));
    pthread_key_delete(key);
    use_everything();
}

BROKER_TEST(threads_that_come_and_go_lose_nothing) {
    atomic_int calls = 0;
    keep(client_on("news", count, &calls, NULL));
    for (int round = 0; round < rounds(100); round++) {
        pthread_t threads[10];
        for (int i = 0; i < 10; i++) threads[i] = spawn(publish_once, "news");
        for (int i = 0; i < 10; i++) CHECK_EQ(join(threads[i]), 1);
    }
    CHECK_EQ(calls, 10 * rounds(100));
    CHECK_EQ(totals().published, 10 * rounds(100));
}
