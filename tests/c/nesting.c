/* Publishing from inside a callback. */
#include "support.h"

static void reply(UNUSED const pubsub_message *message, UNUSED void *user_data) {
    char text[] = "pong";
    note("replied:%d", (int)publish("reply", text));
    memset(text, '!', 4);
}

BROKER_TEST(everyone_sees_the_request_before_the_reply) {
    subscribe(recorder_on("request", "a"), "reply");
    keep(client_on("request", reply, NULL, NULL));
    subscribe(recorder_on("request", "b"), "reply");
    pubsub_client *mailbox = keep(mailbox_on("request", NULL));
    subscribe(mailbox, "reply");
    CHECK_EQ(publish("request", "ping"), 4);
    CHECK_NOTES("a:request=ping replied:3 b:request=ping a:reply=pong b:reply=pong");
    drain(mailbox);
    CHECK_NOTES("box:request=ping box:reply=pong");
}

static void reply_then_drain(const pubsub_message *message, void *mailbox) {
    reply(message, NULL);
    drain(mailbox);
}

BROKER_TEST(mailboxes_are_filled_before_callbacks_run_and_by_a_nested_publish_at_once) {
    pubsub_client *mailbox = keep(mailbox_on(NULL, NULL));
    keep(client_on("request", reply_then_drain, mailbox, NULL));
    psubscribe(mailbox, "re*");
    recorder_on("reply", "a");
    publish("request", "ping");
    CHECK_NOTES("replied:2 box:re*>request=ping box:re*>reply=pong a:reply=pong");
}

static void reply_then_swap(const pubsub_message *message, void *clients) {
    reply(message, NULL);
    unsubscribe(((pubsub_client **)clients)[0], "reply");
    subscribe(((pubsub_client **)clients)[1], "reply");
    CHECK_EQ(pubsub_client_free(((pubsub_client **)clients)[2]), 0);
}

BROKER_TEST(a_queued_message_reaches_neither_a_later_subscriber_nor_one_who_left) {
    pubsub_client *clients[] = {recorder_on("reply", "left"), recorder_on(NULL, "late"),
                                client_on("reply", record, "freed", note_destroyed)};
    recorder_on("reply", "stays");
    keep(client_on("request", reply_then_swap, clients, NULL));
    publish("request", "");
    CHECK_NOTES("replied:3 freed:destroyed stays:reply=pong");
}

static void branch(const pubsub_message *message, UNUSED void *user_data) {
    note("%.*s", (int)message->data_len, (const char *)message->data);
    for (char side = 'l'; message->data_len < 3 && side <= 'r'; side += 'r' - 'l') {
        char text[8];
        snprintf(text, sizeof text, "%.*s%c", (int)message->data_len, (const char *)message->data, side);
        publish("tree", text);
    }
}

BROKER_TEST(queued_messages_run_in_the_order_published) {
    keep(client_on("tree", branch, NULL, NULL));
    publish("tree", ".");
    CHECK_NOTES(". .l .r .ll .lr .rl .rr");
}

static void count_down(const pubsub_message *message, void *calls) {
    static int depth;
    CHECK_EQ(++depth, 1);
    count(message, calls);
    int left = number_of(message).number;
    if (left > 0) CHECK_EQ(publish_numbered("chain", 0, left - 1), 1);
    depth--;
}

BROKER_TEST(a_long_chain_of_replies_keeps_the_stack_flat) {
    atomic_int calls = 0;
    keep(client_on("chain", count_down, &calls, NULL));
    publish_numbered("chain", 0, rounds(200000));
    CHECK_EQ(calls, rounds(200000) + 1);
}

static void forward(UNUSED const pubsub_message *message, void *to) {
    pubsub_publish(to, BYTES("there"), BYTES("1"));
    note("forwarded");
}

BROKER_TEST(a_publish_to_another_broker_is_not_queued_but_one_coming_back_is) {
    pubsub_broker *other = pubsub_broker_new();
    pubsub_client *remote = NULL;
    CHECK_EQ(pubsub_client_new(other, reply, NULL, NULL, &remote), 0);
    subscribe(keep(remote), "there");
    keep(client_on("here", forward, other, NULL));
    recorder_on("reply", "a");
    publish("here", "");
    CHECK_NOTES("replied:1 forwarded a:reply=pong");
    pubsub_broker_free(other);
}

BROKER_TEST(a_publish_through_a_clone_is_queued_too) {
    pubsub_broker *clone = pubsub_broker_clone(broker);
    keep(client_on("here", forward, clone, NULL));
    recorder_on("there", "a");
    publish("here", "");
    CHECK_NOTES("forwarded a:there=1");
    pubsub_broker_free(clone);
}

static void echo(UNUSED const pubsub_message *message, void *accepted) {
    int64_t result = publish("echo", "");
    if (result == 1) ++*(int *)accepted;
    else CHECK_EQ(result, PUBSUB_ERR_FEEDBACK_LOOP);
}

BROKER_TEST(a_feedback_loop_ends_after_a_million_publishes) {
    int accepted = 0;
    keep(client_on("echo", echo, &accepted, NULL));
    CHECK_EQ(publish("echo", ""), 1);
    CHECK_EQ(accepted, 1000000);

    keep(client_on("request", reply, NULL, NULL));
    recorder_on("reply", "a");
    publish("request", "");
    CHECK_NOTES("replied:1 a:reply=pong");
}

static void flood(UNUSED const pubsub_message *message, void *mailbox) {
    size_t size = 100 << 20;
    void *large = calloc(size, 1);
    CHECK_EQ(pubsub_publish(broker, BYTES("large"), large, size), 1);
    CHECK_EQ(pubsub_publish(broker, BYTES("large"), large, size), 1);
    subscribe(mailbox, "large");
    CHECK_EQ(pubsub_publish(broker, BYTES("large"), large, size), PUBSUB_ERR_FEEDBACK_LOOP);
    CHECK_EQ(pubsub_client_queued_messages(mailbox), 0);
    free(large);
}

BROKER_TEST(a_publish_that_would_leave_over_256_mib_waiting_is_refused_whole) {
    atomic_int calls = 0;
    keep(client_on("flood", flood, keep(mailbox_on(NULL, NULL)), NULL));
    keep(client_on("large", count, &calls, NULL));
    CHECK_EQ(publish("flood", ""), 1);
    CHECK_EQ(calls, 2);
}
