/* Streams, on each URL. */
#include "child.h"
#include "redis.h"
#include "support.h"

static char error[256], latest[PUBSUB_POSITION_SIZE];
static atomic_int heard;

static void note_entry(const char *position, const void *data, size_t len, UNUSED void *user_data) {
    strcpy(latest, position);
    note("%.*s", (int)len, (const char *)data);
    heard++;
}

static void note_gap(int64_t missed, UNUSED void *user_data) { note("gap:%d", (int)missed); }

static pubsub_stream *stream_of(const char *name, size_t keep) {
    pubsub_stream_options options = PUBSUB_STREAM_OPTIONS_INIT;
    pubsub_stream *stream = NULL;
    options.keep = keep;
    CHECK_EQ(pubsub_stream_new(broker, name, strlen(name), &options, &stream), 0);
    return stream;
}

static void append(pubsub_stream *stream, const char *text, char *position) {
    CHECK_EQ(pubsub_stream_publish(stream, text, strlen(text), position, error, sizeof error), 0);
}

static int read_after(pubsub_stream *stream, const char *after, pubsub_gap_hook on_gap) {
    return pubsub_stream_read(stream, after, note_entry, on_gap, NULL, SIZE_MAX, error, sizeof error);
}

static int next(pubsub_stream_mailbox *mailbox, int timeout_ms, size_t max) {
    return pubsub_stream_poll(mailbox, timeout_ms, note_entry, NULL, NULL, max, error, sizeof error);
}

static void on_every_url(void (*test)(pubsub_stream *), size_t keep) {
    char bus[64];
    snprintf(bus, sizeof bus, "ipc://c-streams-%d", (int)getpid());
    start_redis();
    const char *urls[] = {"memory://", bus, redis.url};
    for (int i = 0; i < COUNT(urls); i++) {
        notes[0] = '\0';
        heard = 0;
        CHECK_EQ(pubsub_broker_connect(urls[i], NULL, &broker, NULL, 0), 0);
        pubsub_stream *stream = stream_of("s", keep);
        test(stream);
        CHECK_EQ(pubsub_stream_delete(stream, NULL, 0), 1);
        end();
        CHECK_EQ(pubsub_stream_publish(stream, BYTES("late"), NULL, NULL, 0), PUBSUB_ERR_CLOSED);
        pubsub_stream_free(stream);
    }
    end_redis();
}

static void reads(pubsub_stream *stream) {
    char first[PUBSUB_POSITION_SIZE], last[PUBSUB_POSITION_SIZE];
    CHECK_EQ(pubsub_stream_last(stream, note_entry, NULL, NULL, 0), 0);
    append(stream, "a", first);
    append(stream, "b", NULL);
    append(stream, "c", NULL);
    append(stream, "d", last);
    CHECK_EQ(read_after(stream, NULL, NULL), 2);
    CHECK_NOTES("c d");
    CHECK_TEXT(latest, last);
    CHECK_EQ(read_after(stream, first, note_gap), 2);
    CHECK_NOTES("gap:1 c d");
    CHECK_EQ(read_after(stream, first, NULL), PUBSUB_ERR_GAP);
    CHECK_NOTES("c d");
    CHECK_EQ(read_after(stream, "now", NULL), 0);
    CHECK_EQ(pubsub_stream_last(stream, note_entry, NULL, NULL, 0), 1);
    CHECK_EQ(pubsub_streams(broker, NULL, 0, note_name, NULL, NULL, 0), 1);
    CHECK_NOTES("d s");
}

TEST(what_is_kept_is_read_and_what_is_not_is_a_gap) { on_every_url(reads, 2); }

static void polls(pubsub_stream *stream) {
    char first[PUBSUB_POSITION_SIZE];
    pubsub_stream_mailbox *mailbox;
    append(stream, "a", first);
    for (const char *text = "bcd"; *text; text++) append(stream, (char[]){*text, '\0'}, NULL);
    CHECK_EQ(pubsub_stream_mailbox_new(stream, first, &mailbox, NULL, 0), 0);
    CHECK_EQ(next(mailbox, -1, 10), PUBSUB_ERR_GAP);
    CHECK_NOTES("");
    CHECK_EQ(next(mailbox, -1, 10), 2);
    CHECK_NOTES("c d");

    struct pollfd flag = {.fd = pubsub_stream_mailbox_fd(mailbox), .events = POLLIN};
    while (is_readable(flag.fd)) CHECK_EQ(next(mailbox, 0, 10), PUBSUB_ERR_TIMEOUT);
    append(stream, "e", NULL);
    do {
        CHECK_EQ(poll(&flag, 1, 60000), 1);
    } while (next(mailbox, 0, 10) == PUBSUB_ERR_TIMEOUT);
    CHECK_NOTES("e");
    pubsub_stream_mailbox_close(mailbox);
    CHECK_EQ(next(mailbox, -1, 10), PUBSUB_ERR_CLOSED);
    pubsub_stream_mailbox_free(mailbox);
}

TEST(a_mailbox_resumes_and_its_descriptor_wakes_a_loop) { on_every_url(polls, 2); }

static void calls_back(pubsub_stream *stream) {
    pubsub_stream_subscription *subscription;
    append(stream, "a", NULL);
    CHECK_EQ(pubsub_stream_subscribe(stream, NULL, note_entry, NULL, "s", note_destroyed, &subscription, NULL, 0), 0);
    append(stream, "b", NULL);
    wait_for(&heard, 2);
    CHECK_EQ(pubsub_stream_subscription_free(subscription), 0);
    append(stream, "c", NULL);
    CHECK_NOTES("a b s:destroyed");
}

TEST(a_subscription_calls_back_until_it_is_freed) { on_every_url(calls_back, 10); }

static pubsub_stream_subscription *own;

static void free_own(UNUSED const char *position, UNUSED const void *data, UNUSED size_t len, UNUSED void *user_data) {
    CHECK_EQ(pubsub_stream_subscription_free(own), PUBSUB_DEFERRED);
    note("freed");
}

static void count_destroyed(UNUSED void *user_data) { heard++; }

static void frees_itself(pubsub_stream *stream) {
    CHECK_EQ(pubsub_stream_subscribe(stream, "now", free_own, NULL, NULL, count_destroyed, &own, NULL, 0), 0);
    append(stream, "a", NULL);
    append(stream, "b", NULL);
    wait_for(&heard, 1);
    CHECK_NOTES("freed");
}

TEST(a_callback_may_free_its_own_subscription) { on_every_url(frees_itself, 10); }

/* ThreadSanitizer cannot follow a child of a threaded process into new threads. */
#ifndef __SANITIZE_THREAD__
static void forks(pubsub_stream *stream) {
    const bool is_shared = pubsub_broker_status(broker) != PUBSUB_STATUS_EMBEDDED;
    pubsub_stream_mailbox *inherited, *fresh;
    append(stream, "a", NULL);
    CHECK_EQ(pubsub_stream_mailbox_new(stream, NULL, &inherited, NULL, 0), 0);
    pid_t child = fork_child();
    if (child == 0) {
        CHECK_EQ(next(inherited, 0, 1), is_shared ? PUBSUB_ERR_FORKED : 1);
        CHECK_EQ(pubsub_stream_mailbox_new(stream, "now", &fresh, NULL, 0), 0);
        append(stream, "b", NULL);
        CHECK_EQ(next(fresh, -1, 1), 1);
        pubsub_stream_mailbox_free(inherited);
        pubsub_stream_mailbox_free(fresh);
        end();
        end_child();
    }
    CHECK_EQ(status_of(child), 0);
    append(stream, "c", NULL);
    while (heard < 2 + is_shared) CHECK_EQ(next(inherited, -1, 1), 1);
    CHECK_NOTES(is_shared ? "a b c" : "a c");
    pubsub_stream_mailbox_free(inherited);
}

TEST(a_forked_child_goes_on_with_a_stream) { on_every_url(forks, 10); }
#endif

TEST(bad_input_is_refused) {
    pubsub_connect_options small = PUBSUB_CONNECT_OPTIONS_INIT;
    pubsub_stream_options none_kept = {sizeof none_kept, 0, 0}, negative = {sizeof negative, 1, -1};
    pubsub_stream_subscription *subscription;
    pubsub_stream *stream;
    static char large[2000];
    small.max_kept_bytes = 1000;
    CHECK_EQ(pubsub_broker_connect("memory://", &small, &broker, NULL, 0), 0);
    CHECK_EQ(pubsub_stream_new(broker, BYTES("s"), &none_kept, &stream), PUBSUB_ERR_INVALID);
    CHECK_EQ(pubsub_stream_new(broker, BYTES("s"), &negative, &stream), PUBSUB_ERR_INVALID);
    CHECK_EQ(pubsub_stream_new(broker, BYTES("s"), NULL, NULL), PUBSUB_ERR_INVALID);
    CHECK_EQ(pubsub_stream_publish(NULL, BYTES("x"), NULL, NULL, 0), PUBSUB_ERR_INVALID);
    stream = stream_of("s", 10);
    CHECK_EQ(pubsub_stream_publish(stream, large, sizeof large, NULL, NULL, 0), PUBSUB_ERR_LIMIT);
    CHECK_EQ(pubsub_stream_last(stream, NULL, NULL, NULL, 0), PUBSUB_ERR_INVALID);
    CHECK_EQ(read_after(stream, "17", NULL), PUBSUB_ERR_INVALID);
    CHECK_TEXT(error, "\"17\" is no position in a stream");
    notes[0] = '\0';
    CHECK_EQ(pubsub_stream_subscribe(stream, "", note_entry, NULL, "s", note_destroyed, &subscription, NULL, 0),
             PUBSUB_ERR_INVALID);
    CHECK_NOTES("s:destroyed");
    pubsub_stream_free(stream);
    end();
}
