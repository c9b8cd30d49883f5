/* Receiving from a mailbox. */
#include <time.h>

#include "support.h"

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static void *take_one(void *mailbox) { return (void *)(intptr_t)take(mailbox, -1); }

BROKER_TEST(a_timeout_an_empty_payload_and_a_closed_mailbox_are_three_results) {
    pubsub_client *mailbox = keep(mailbox_on("news", NULL));
    CHECK_EQ(take(mailbox, 0), PUBSUB_ERR_TIMEOUT);
    CHECK_EQ(take(mailbox, 5), PUBSUB_ERR_TIMEOUT);
    publish("news", "");
    CHECK_EQ(take(mailbox, 0), 0);
    CHECK_NOTES("box:news=");
    pubsub_client_close(mailbox);
    CHECK_EQ(take(mailbox, -1), PUBSUB_ERR_CLOSED);
}

BROKER_TEST(what_is_in_a_mailbox_stays_readable_after_unsubscribe_and_close) {
    pubsub_client *mailbox = keep(mailbox_on("a", NULL));
    psubscribe(mailbox, "b*");
    publish("a", "1");
    publish("bb", "2");
    punsubscribe(mailbox, "b*");
    pubsub_client_close(mailbox);
    CHECK_EQ(publish("a", "3"), 0);
    CHECK_EQ(drain(mailbox), PUBSUB_ERR_CLOSED);
    CHECK_NOTES("box:a=1 box:b*>bb=2");
}

BROKER_TEST(a_message_outlives_the_publishers_bytes_the_mailbox_and_the_broker) {
    pubsub_client *mailbox = mailbox_on(NULL, NULL);
    char pattern[] = "n*", channel[] = "news", text[] = "kept";
    psubscribe(mailbox, pattern);
    publish(channel, text);
    publish(channel, "never read");
    pattern[0] = channel[0] = text[0] = '!';
    pubsub_message *message = NULL;
    CHECK_EQ(pubsub_receive(mailbox, 0, &message), 0);
    CHECK_EQ(pubsub_client_free(mailbox), 0);
    end();
    record(message, "box");
    CHECK_NOTES("box:n*>news=kept");
    pubsub_message_free(message);
}

BROKER_TEST(payloads_of_every_size_arrive_intact) {
    static unsigned char bytes[70000];
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = i % 251;
    pubsub_client *mailbox = keep(mailbox_on("news", NULL));
    pubsub_message *messages[1024];
    int sent = 0;
    for (size_t size = 0; size < sizeof bytes; size += 1 + size / 64)
        pubsub_publish(broker, BYTES("news"), bytes, size), sent++;
    CHECK_EQ(pubsub_receive_batch(mailbox, 0, messages, COUNT(messages)), sent);
    for (size_t size = 0, i = 0; size < sizeof bytes; size += 1 + size / 64, i++) {
        CHECK(messages[i]->data_len == size && !memcmp(messages[i]->data, bytes, size));
        pubsub_message_free(messages[i]);
    }
}

BROKER_TEST(a_large_payload_is_stored_once_for_all_mailboxes) {
    static char large[1 << 20];
    pubsub_client *a = keep(mailbox_on("news", NULL)), *b = keep(mailbox_on(NULL, NULL));
    psubscribe(b, "n*");
    pubsub_publish(broker, BYTES("news"), large, sizeof large);
    pubsub_message *first = NULL, *second = NULL;
    CHECK_EQ(pubsub_receive(a, 0, &first), 0);
    CHECK_EQ(pubsub_receive(b, 0, &second), 0);
    CHECK(first->data == second->data);
    pubsub_message_free(first);
    CHECK(!memcmp(second->data, large, sizeof large));
    pubsub_message_free(second);
}

BROKER_TEST(a_batch_takes_what_is_waiting_up_to_its_capacity) {
    pubsub_client *mailbox = keep(mailbox_on("news", NULL));
    pubsub_message *batch[3];
    int next = 0;
    CHECK_EQ(pubsub_receive_batch(mailbox, 1, batch, 3), PUBSUB_ERR_TIMEOUT);
    for (int i = 0; i < 5; i++) publish_numbered("news", 0, i);
    for (int expected = 3; expected >= 2; expected--) {
        int64_t got = pubsub_receive_batch(mailbox, -1, batch, 3);
        CHECK_EQ(got, expected);
        for (int i = 0; i < got; i++) {
            expect_in_order(batch[i], &next);
            pubsub_message_free(batch[i]);
        }
    }
    pubsub_client_close(mailbox);
    CHECK_EQ(pubsub_receive_batch(mailbox, -1, batch, 3), PUBSUB_ERR_CLOSED);
}

BROKER_TEST(a_publish_wakes_a_waiting_reader) {
    pthread_t reader = spawn(take_one, keep(mailbox_on("news", NULL)));
    linger();
    publish("news", "1");
    CHECK_EQ(join(reader), 0);
    CHECK_NOTES("box:news=1");
}

BROKER_TEST(closing_the_mailbox_or_its_broker_wakes_every_reader) {
    pubsub_client *closed = keep(mailbox_on("news", NULL)), *orphaned = keep(mailbox_on(NULL, NULL));
    pthread_t readers[6];
    for (int i = 0; i < 6; i++) readers[i] = spawn(take_one, i < 3 ? closed : orphaned);
    linger();
    pubsub_client_close(closed);
    for (int i = 0; i < 3; i++) CHECK_EQ(join(readers[i]), PUBSUB_ERR_CLOSED);
    pubsub_broker_free(broker);
    broker = NULL;
    for (int i = 3; i < 6; i++) CHECK_EQ(join(readers[i]), PUBSUB_ERR_CLOSED);
}

static atomic_int times_seen[60000];

static void *tally_until_closed(void *mailbox) {
    pubsub_message *message;
    int previous = -1, status;
    while ((status = pubsub_receive(mailbox, -1, &message)) == 0) {
        int number = number_of(message).number;
        CHECK(number > previous);
        times_seen[previous = number]++;
        pubsub_message_free(message);
    }
    return (void *)(intptr_t)status;
}

BROKER_TEST(readers_that_share_a_mailbox_get_each_message_once) {
    pubsub_client *mailbox = keep(mailbox_on("jobs", NULL));
    pthread_t readers[3];
    int sent = rounds(COUNT(times_seen));
    for (int i = 0; i < 3; i++) readers[i] = spawn(tally_until_closed, mailbox);
    for (int i = 0; i < sent; i++) publish_numbered("jobs", 0, i);
    pubsub_client_close(mailbox);
    for (int i = 0; i < 3; i++) CHECK_EQ(join(readers[i]), PUBSUB_ERR_CLOSED);
    for (int i = 0; i < sent; i++) CHECK_EQ(times_seen[i], 1);
}

static void *answer(void *requests) {
    pubsub_message *message;
    while (pubsub_receive(requests, -1, &message) == 0) {
        pubsub_publish(broker, BYTES("reply"), message->data, message->data_len);
        pubsub_message_free(message);
    }
    return NULL;
}

BROKER_TEST(no_wake_up_is_lost_between_two_threads_taking_turns) {
    pubsub_client *requests = keep(mailbox_on("request", NULL)), *replies = keep(mailbox_on("reply", NULL));
    pthread_t server = spawn(answer, requests);
    for (int i = 0, n = rounds(5000); i < n; i++) {
        pubsub_message *message = NULL;
        publish_numbered("request", 0, i);
        CHECK_EQ(pubsub_receive(replies, -1, &message), 0);
        CHECK_EQ(number_of(message).number, i);
        pubsub_message_free(message);
    }
    pubsub_client_close(requests);
    join(server);
}

static atomic_int signals, finished;

static void count_signal(UNUSED int number) { signals++; }

static void *wait_under_fire(void *mailbox) {
    wait_for(&signals, 1);
    double start = now_ms();
    CHECK_EQ(take(mailbox, 150), PUBSUB_ERR_TIMEOUT);
    CHECK(now_ms() - start >= 150);
    finished = 1;
    return (void *)(intptr_t)take(mailbox, -1);
}

/* The signals go on until the wait ends, so a wait that began anew after each would never end. */
BROKER_TEST(a_signal_neither_ends_nor_restarts_a_timed_receive) {
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count_signal}, NULL);
    pthread_t reader = spawn(wait_under_fire, keep(mailbox_on("news", NULL)));
    for (int afterwards = 0; afterwards < 10; afterwards += finished) {
        pthread_kill(reader, SIGUSR1);
        usleep(2000);
    }
    publish("news", "1");
    CHECK_EQ(join(reader), 0);
    CHECK_NOTES("box:news=1");
}
