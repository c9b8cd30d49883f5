/* With room for a large message but not for a copy, a publish fails or its loss is counted, and the broker goes on. */
#include <sys/mman.h>

#include "../c/redis.h"
#include "host.h"

enum { LIMIT = 700 << 20, LARGE = 400 << 20 };

static atomic_int calls;

static void limit_memory(void) { CHECK_EQ(setrlimit(RLIMIT_AS, &(struct rlimit){LIMIT, LIMIT}), 0); }

/* Publishes `len` bytes while the host holds `held`. */
static int64_t publish_zeros(size_t len, size_t held) {
    void *zeros = mmap(NULL, held, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(zeros != MAP_FAILED);
    int64_t result = pubsub_publish(broker, BYTES("news"), zeros, len);
    munmap(zeros, held);
    return result;
}

static int64_t publish_large(void) { return publish_zeros(LARGE, LARGE); }

static void check_refused_or_counted(int64_t result) {
    if (result < 0) CHECK_EQ(result, PUBSUB_ERR_OUT_OF_MEMORY);
    else CHECK_EQ(totals().dropped, 1);
}

HOST_TEST(to_a_mailbox) {
    limit_memory();
    begin();
    pubsub_client *mailbox = keep(mailbox_on("news", NULL));
    check_refused_or_counted(publish_large());
    CHECK_EQ(publish("news", "small"), 1);
    CHECK_EQ(drain(mailbox), PUBSUB_ERR_TIMEOUT);
    CHECK_NOTES("box:news=small");
    end();
}

/* What comes from the network waits for a callback in the backlog. */
HOST_TEST(to_a_backlog) {
    limit_memory();
    begin();
    keep(client_on("news", count, &calls, NULL));
    pubsub_server *server = listen_on_loopback();
    char reply = publish_from_outside(server, LARGE);
    if (reply == ':') CHECK_EQ(totals().dropped, 1);
    else CHECK_EQ(reply, '-');
    CHECK_EQ(publish_from_outside(server, 1), ':');
    wait_for(&calls, 1);
    pubsub_server_free(server);
    end();
    CHECK_EQ(calls, 1);
}

/* Callbacks may queue only 256 MiB, so it takes a smaller message to reach the copy. */
static void publish_large_then_small(UNUSED const pubsub_message *message, UNUSED void *unused) {
    CHECK_EQ(publish_large(), PUBSUB_ERR_FEEDBACK_LOOP);
    check_refused_or_counted(publish_zeros(250 << 20, 500 << 20));
    CHECK_EQ(publish("news", "small"), 1);
}

HOST_TEST(from_a_callback) {
    limit_memory();
    begin();
    keep(client_on("news", count, &calls, NULL));
    keep(client_on("start", publish_large_then_small, NULL, NULL));
    CHECK_EQ(publish("start", ""), 1);
    CHECK_EQ(calls, 1);
    end();
}

static void connect_and_publish(void) {
    limit_memory();
    CHECK_EQ(pubsub_broker_connect(redis.url, NULL, &broker, NULL, 0), 0);
    pubsub_client *mailbox = keep(mailbox_on("news", NULL));
    CHECK_EQ(publish_large(), PUBSUB_ERR_OUT_OF_MEMORY);
    CHECK(publish("news", "small") >= 0);
    CHECK_EQ(take(mailbox, -1), 0);
    CHECK_NOTES("box:news=small");
    end();
}

TEST(to_a_server) {
    start_redis();
    CHECK_EQ(in_child(connect_and_publish), 0);
    end_redis();
}
