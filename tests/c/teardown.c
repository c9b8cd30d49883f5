/* Unsubscribing, closing and freeing, while callbacks run. */
#include "support.h"

/* A client whose callback stays inside until it is released. */
typedef struct {
    pubsub_client *client;
    pthread_t publisher;
    atomic_int entered, released;
} held;

static void stay(UNUSED const pubsub_message *message, void *user_data) {
    held *self = user_data;
    self->entered++;
    wait_for(&self->released, 1);
    /* The handle is valid for as long as its callback runs. */
    CHECK_EQ(subscribe(self->client, "more"), PUBSUB_ERR_CLOSED);
    note("left");
}

static void held_destroyed(UNUSED void *user_data) { note("destroyed"); }

static void hold(held *self) {
    self->client = client_on("held", stay, self, held_destroyed);
    self->publisher = spawn(publish_once, "held");
    wait_for(&self->entered, 1);
}

static void release(held *self) {
    self->released = 1;
    join(self->publisher);
}

static void wait_until_closed(void) {
    while (numsub("held") != 0) usleep(50);
    linger();
}

static void *free_and_note(void *client) {
    note("freed:%d", pubsub_client_free(client));
    return NULL;
}

BROKER_TEST(unsubscribe_and_close_do_not_wait_for_a_running_callback) {
    held a = {0};
    hold(&a);
    CHECK_EQ(unsubscribe(a.client, "held"), 0);
    CHECK_EQ(publish("held", ""), 0);
    pubsub_client_close(a.client);
    pubsub_client_close(a.client);
    release(&a);
    CHECK_NOTES("left");
    CHECK_EQ(pubsub_client_free(a.client), 0);
    CHECK_NOTES("destroyed");
}

BROKER_TEST(free_waits_for_the_running_callback_and_then_destroys) {
    held a = {0};
    hold(&a);
    pthread_t freer = spawn(free_and_note, a.client);
    wait_until_closed();
    CHECK_NOTES("");
    release(&a);
    join(freer);
    CHECK_NOTES("left destroyed freed:0");
}

BROKER_TEST(free_does_not_wait_for_another_clients_callback) {
    held a = {0};
    pubsub_client *earlier = client_on("held", record, "earlier", note_destroyed);
    pubsub_client *later = client_on(NULL, record, "later", note_destroyed);
    psubscribe(later, "h*");
    hold(&a);
    CHECK_EQ(pubsub_client_free(earlier), 0);
    CHECK_EQ(pubsub_client_free(later), 0);
    pubsub_client_close(keep(a.client));
    release(&a);
    CHECK_NOTES("earlier:held=x earlier:destroyed later:destroyed left");
}

BROKER_TEST(free_nowait_returns_at_once_and_destroy_follows_the_callback) {
    held a = {0};
    hold(&a);
    pubsub_client_free_nowait(a.client);
    CHECK_EQ(publish("held", ""), 0);
    CHECK_NOTES("");
    release(&a);
    CHECK_NOTES("left destroyed");

    pubsub_client_free_nowait(client_on("idle", record, "idle", note_destroyed));
    CHECK_NOTES("idle:destroyed");
}

static void free_another(UNUSED const pubsub_message *message, void *client) { free_and_note(client); }

BROKER_TEST(a_callback_that_frees_another_client_waits_for_its_callback) {
    held a = {0};
    hold(&a);
    keep(client_on("delete", free_another, a.client, NULL));
    pthread_t deleter = spawn(publish_once, "delete");
    wait_until_closed();
    CHECK_NOTES("");
    release(&a);
    join(deleter);
    CHECK_NOTES("left destroyed freed:0");
}

static void free_self(UNUSED const pubsub_message *message, void *self) { free_and_note(*(pubsub_client **)self); }

BROKER_TEST(a_client_that_frees_itself_is_destroyed_after_its_callback) {
    pubsub_client *self = client_on("news", free_self, &self, held_destroyed);
    psubscribe(self, "n*");
    recorder_on("news", "next");
    publish("news", "1");
    CHECK(!strcmp(notes, "freed:1 destroyed next:news=1") || !strcmp(notes, "freed:1 next:news=1 destroyed"));
    CHECK_EQ(publish("news", "2"), 1);
}

static void stay_or_free_self(const pubsub_message *message, void *user_data) {
    held *self = user_data;
    if (message->pattern) free_and_note(self->client);
    else stay(message, self);
}

BROKER_TEST(a_client_that_frees_itself_still_waits_for_other_threads) {
    held a = {0};
    a.client = client_on("held", stay_or_free_self, &a, held_destroyed);
    psubscribe(a.client, "delete");
    a.publisher = spawn(publish_once, "held");
    wait_for(&a.entered, 1);
    pthread_t deleter = spawn(publish_once, "delete");
    wait_until_closed();
    CHECK_NOTES("");
    release(&a);
    join(deleter);
    CHECK_NOTES("left freed:1 destroyed");
}

static void publish_elsewhere(UNUSED const pubsub_message *message, void *other) {
    pubsub_publish(other, BYTES("delete"), BYTES(""));
    note("left");
}

BROKER_TEST(free_is_deferred_when_the_callback_is_further_up_the_stack) {
    pubsub_broker *other = pubsub_broker_new();
    pubsub_client *outer = client_on("news", publish_elsewhere, other, held_destroyed), *inner = NULL;
    CHECK_EQ(pubsub_client_new(other, free_another, outer, NULL, &inner), 0);
    subscribe(keep(inner), "delete");
    publish("news", "");
    CHECK_NOTES("freed:1 left destroyed");
    pubsub_broker_free(other);
}

/* Each client of the ring frees the next, once all are inside their callbacks. */
static struct {
    int size;
    pubsub_client *clients[3];
    atomic_int inside, deferred, running[3], destroyed[3];
} ring;

static void free_the_next(UNUSED const pubsub_message *message, void *position) {
    int self = (intptr_t)position, next = (self + 1) % ring.size;
    ring.running[self] = 1;
    ring.inside++;
    wait_for(&ring.inside, ring.size);
    int result = pubsub_client_free(ring.clients[next]);
    if (result == PUBSUB_DEFERRED) ring.deferred++;
    else CHECK(result == 0 && ring.destroyed[next] == 1);
    ring.running[self] = 0;
}

static void leave_the_ring(void *position) {
    CHECK_EQ(ring.running[(intptr_t)position], 0);
    ring.destroyed[(intptr_t)position]++;
}

BROKER_TEST(callbacks_that_free_each_other_do_not_deadlock) {
    char *channels[] = {"0", "1", "2"};
    for (int round = 0; round < rounds(200); round++) {
        pthread_t threads[3];
        memset(&ring, 0, sizeof ring);
        ring.size = 2 + round % 2;
        for (intptr_t i = 0; i < ring.size; i++)
            ring.clients[i] = client_on(channels[i], free_the_next, (void *)i, leave_the_ring);
        for (int i = 0; i < ring.size; i++) threads[i] = spawn(publish_once, channels[i]);
        for (int i = 0; i < ring.size; i++) join(threads[i]);
        CHECK(ring.deferred >= 1);
        for (int i = 0; i < ring.size; i++) CHECK_EQ(ring.destroyed[i], 1);
    }
}

typedef struct {
    atomic_int running, calls, destroyed;
} object;

static void touch(UNUSED const pubsub_message *message, void *user_data) {
    object *self = user_data;
    self->running++;
    self->calls++;
    CHECK_EQ(self->destroyed, 0);
    self->running--;
}

static void destroy_object(void *user_data) {
    object *self = user_data;
    CHECK_EQ(self->running, 0);
    self->destroyed++;
}

static void *publish_until(void *stop) {
    for (int i = 1; !*(atomic_int *)stop; i++) {
        publish("news", "");
        if (i % 256 == 0) sched_yield();
    }
    return NULL;
}

BROKER_TEST(no_callback_touches_an_object_after_its_client_is_freed) {
    int total = rounds(2000);
    object *objects = calloc(total, sizeof *objects);
    atomic_int stop = 0;
    pthread_t first = spawn(publish_until, &stop), second = spawn(publish_until, &stop);
    for (int i = 0; i < total; i++) {
        pubsub_client *client = client_on("news", touch, &objects[i], destroy_object);
        wait_for(&objects[i].calls, 1);
        if (i % 2) {
            pubsub_client_free_nowait(client);
        } else {
            CHECK_EQ(pubsub_client_free(client), 0);
            CHECK_EQ(objects[i].destroyed, 1);
        }
    }
    stop = 1;
    join(first);
    join(second);
    for (int i = 0; i < total; i++) CHECK_EQ(objects[i].destroyed, 1);
    free(objects);
}

static void *subscribe_and_publish(UNUSED void *argument) {
    pubsub_client *client = client_on("news", record, "thread", NULL);
    publish("news", "1");
    return (void *)(intptr_t)pubsub_client_free(client);
}

static void destroy_busily(void *other_client) {
    CHECK_EQ(join(spawn(subscribe_and_publish, NULL)), 0);
    CHECK_EQ(pubsub_client_free(other_client), 0);
}

BROKER_TEST(destroy_may_call_anything) {
    pubsub_client *other = client_on("other", record, "other", note_destroyed);
    CHECK_EQ(pubsub_client_free(client_on("news", count, other, destroy_busily)), 0);
    CHECK_NOTES("thread:news=1 other:destroyed");
}

BROKER_TEST(clients_outlive_their_broker_and_report_closed) {
    pubsub_client *client = client_on("news", record, "a", note_destroyed), *mailbox = keep(mailbox_on("news", NULL));
    publish("news", "1");
    pubsub_broker_free(broker);
    broker = NULL;
    CHECK_EQ(subscribe(client, "more"), PUBSUB_ERR_CLOSED);
    CHECK_EQ(psubscribe(mailbox, "more"), PUBSUB_ERR_CLOSED);
    CHECK_EQ(pubsub_unsubscribe_all(client), PUBSUB_ERR_CLOSED);
    CHECK_EQ(drain(mailbox), PUBSUB_ERR_CLOSED);
    CHECK_NOTES("a:news=1 box:news=1");
    CHECK_EQ(pubsub_client_free(client), 0);
    CHECK_NOTES("a:destroyed");
}

static void free_everything(UNUSED const pubsub_message *message, void *self) {
    publish("news", "queued");
    pubsub_broker_free(broker);
    broker = NULL;
    free_and_note(*(pubsub_client **)self);
}

BROKER_TEST(a_callback_may_free_its_broker_and_its_client) {
    pubsub_client *self = client_on("news", free_everything, &self, held_destroyed);
    CHECK_EQ(publish("news", ""), 1);
    CHECK_NOTES("freed:1 destroyed");
}

BROKER_TEST(freeing_the_broker_in_mid_fan_out_closes_the_clients_still_to_come) {
    pubsub_client *self = client_on("news", free_everything, &self, held_destroyed);
    pubsub_client *later = recorder_on("news", "later");
    publish("news", "");
    CHECK_NOTES("freed:1 destroyed");
    CHECK_EQ(subscribe(later, "more"), PUBSUB_ERR_CLOSED);
}
