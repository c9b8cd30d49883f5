/* Where, when and in what order callbacks run. */
#include "support.h"

enum { SENDERS = 3 };

static const char payload[] = "not copied";

static void expect_the_publishers_thread_and_bytes(const pubsub_message *message, void *publisher) {
    CHECK(pthread_equal(pthread_self(), *(pthread_t *)publisher));
    CHECK(message->data == payload);
    note("called");
}

BROKER_TEST(a_callback_runs_inside_publish_on_the_publishers_own_bytes) {
    pthread_t self = pthread_self();
    keep(client_on("news", expect_the_publishers_thread_and_bytes, &self, NULL));
    pubsub_publish(broker, BYTES("news"), BYTES(payload));
    CHECK_NOTES("called");
}

BROKER_TEST(callbacks_run_in_subscription_order) {
    pubsub_client *a = recorder_on(NULL, "a"), *b = recorder_on(NULL, "b"), *c = recorder_on(NULL, "c");
    subscribe(c, "n");
    subscribe(a, "n");
    subscribe(b, "n");
    subscribe(c, "n");
    publish("n", "1");
    CHECK_NOTES("c:n=1 a:n=1 b:n=1");
    unsubscribe(c, "n");
    subscribe(c, "n");
    publish("n", "2");
    CHECK_NOTES("a:n=2 b:n=2 c:n=2");
}

static void meet(UNUSED const pubsub_message *message, void *inside) {
    ++*(atomic_int *)inside;
    wait_for(inside, 2);
}

BROKER_TEST(two_threads_may_be_inside_one_callback) {
    atomic_int inside = 0;
    keep(client_on("news", meet, &inside, NULL));
    pthread_t other = spawn(publish_once, "news");
    CHECK_EQ(publish("news", ""), 1);
    CHECK_EQ(join(other), 1);
    CHECK_EQ(inside, 2);
}

static void *use_the_broker(UNUSED void *argument) {
    pubsub_client *client = client_on("other", record, "other", NULL);
    subscribe(client, "news");
    psubscribe(client, "z*");
    publish("other", "1");
    CHECK_EQ(pubsub_client_free(client), 0);
    return NULL;
}

static void wait_for_another_thread(UNUSED const pubsub_message *message, UNUSED void *user_data) {
    join(spawn(use_the_broker, NULL));
}

BROKER_TEST(a_callback_holds_up_no_other_thread) {
    keep(client_on("news", wait_for_another_thread, NULL, NULL));
    publish("news", "");
    CHECK_NOTES("other:other=1");
}

static void rearrange(UNUSED const pubsub_message *message, void *clients) {
    pubsub_client **others = clients;
    unsubscribe(others[0], "news");
    pubsub_client_close(others[1]);
    punsubscribe(others[2], "n*");
    subscribe(others[3], "news");
    CHECK_EQ(pubsub_channels(broker, NULL, 0, note_name, NULL), 1);
}

BROKER_TEST(a_callback_subscribes_unsubscribes_and_lists_in_mid_fan_out) {
    pubsub_client *others[4];
    pubsub_client *first = keep(client_on("news", rearrange, others, NULL));
    others[0] = recorder_on("news", "unsubscribed");
    others[1] = recorder_on("news", "closed");
    psubscribe(others[2] = recorder_on(NULL, "punsubscribed"), "n*");
    others[3] = recorder_on(NULL, "late");
    recorder_on("news", "stays");
    publish("news", "1");
    CHECK_NOTES("news stays:news=1");
    pubsub_client_close(first);
    CHECK_EQ(publish("news", "2"), 2);
    CHECK_NOTES("stays:news=2 late:news=2");
}

static void *send_numbers(void *sender) {
    for (int i = 0, n = rounds(20000); i < n; i++)
        CHECK_EQ(publish_numbered(i % 2 ? "odd" : "even", (intptr_t)sender, i), 3);
    return NULL;
}

BROKER_TEST(every_client_sees_each_threads_messages_in_order) {
    int next[3][SENDERS] = {{0}};
    subscribe(keep(client_on("odd", expect_in_order, next[0], NULL)), "even");
    psubscribe(keep(client_on(NULL, expect_in_order, next[1], NULL)), "*");
    pubsub_client *mailbox = keep(mailbox_on("odd", NULL));
    psubscribe(mailbox, "ev*");

    pthread_t senders[SENDERS];
    for (intptr_t i = 0; i < SENDERS; i++) senders[i] = spawn(send_numbers, (void *)i);
    pubsub_message *message;
    for (int i = SENDERS * rounds(20000); i > 0 && pubsub_receive(mailbox, -1, &message) == 0; i--) {
        expect_in_order(message, next[2]);
        pubsub_message_free(message);
    }
    for (int i = 0; i < SENDERS; i++) {
        join(senders[i]);
        for (int client = 0; client < 3; client++) CHECK_EQ(next[client][i], rounds(20000));
    }
}

static pthread_barrier_t turn;

static void *publish_on_each_turn(UNUSED void *argument) {
    for (int i = 0, n = rounds(2000); i < n; i++) {
        pthread_barrier_wait(&turn);
        CHECK_EQ(publish("news", ""), i % 2 == 0);
        pthread_barrier_wait(&turn);
    }
    return NULL;
}

BROKER_TEST(another_threads_next_publish_sees_a_subscribe_or_unsubscribe) {
    atomic_int calls = 0;
    pubsub_client *client = keep(client_on(NULL, count, &calls, NULL));
    pthread_barrier_init(&turn, NULL, 2);
    pthread_t publisher = spawn(publish_on_each_turn, NULL);
    for (int i = 0, n = rounds(2000); i < n; i++) {
        switch (i % 4) {
        case 0: subscribe(client, "news"); break;
        case 1: unsubscribe(client, "news"); break;
        case 2: psubscribe(client, "ne*"); break;
        default: punsubscribe(client, "ne*");
        }
        pthread_barrier_wait(&turn);
        pthread_barrier_wait(&turn);
        CHECK_EQ(calls, i / 2 + 1);
    }
    join(publisher);
    pthread_barrier_destroy(&turn);
}

static void *come_and_go(void *stop) {
    static atomic_int calls;
    while (!*(atomic_int *)stop) {
        pubsub_client *clients[20];
        for (int i = 0; i < COUNT(clients); i++) {
            char pattern[32];
            snprintf(pattern, sizeof pattern, i % 2 ? "ne*%d" : "*%d*s", i);
            clients[i] = client_on("news", count, &calls, NULL);
            psubscribe(clients[i], i % 3 ? pattern : "ne*");
        }
        for (int i = 0; i < COUNT(clients); i++) CHECK_EQ(pubsub_client_free(clients[i * 7 % COUNT(clients)]), 0);
    }
    return NULL;
}

BROKER_TEST(a_steady_subscriber_misses_nothing_while_others_come_and_go) {
    int by_channel = 0, by_pattern = 0, sent = rounds(200000);
    atomic_int stop = 0;
    keep(client_on("news", expect_in_order, &by_channel, NULL));
    psubscribe(keep(client_on(NULL, expect_in_order, &by_pattern, NULL)), "ne*");
    pthread_t first = spawn(come_and_go, &stop), second = spawn(come_and_go, &stop);
    for (int i = 0; i < sent; i++) CHECK(publish_numbered("news", 0, i) >= 2);
    stop = 1;
    join(first);
    join(second);
    CHECK_EQ(by_channel, sent);
    CHECK_EQ(by_pattern, sent);
}
