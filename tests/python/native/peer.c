/* What the tests need from C that ctypes cannot do: a thread that Python knows nothing of. */
#include <pthread.h>
#include <pubsub.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    pthread_t thread;
    pubsub_broker *broker;
    const char *name;
    long count;
} publisher;

static void *publish(void *argument) {
    publisher *self = argument;
    for (long number = 0; number != self->count; number++) {
        char text[64];
        int size = snprintf(text, sizeof text, "%s %ld", self->name, number);
        if (pubsub_publish(self->broker, "c", 1, text, (size_t)size) < 0) abort();
    }
    pubsub_broker_free(self->broker);
    return NULL;
}

/* Publishes "NAME 0", "NAME 1" and so on to the channel "c". A count of -1 never ends. */
publisher *peer_start(pubsub_broker *broker, const char *name, long count) {
    publisher *self = malloc(sizeof *self);
    if (!self) abort();
    *self = (publisher){.broker = pubsub_broker_clone(broker), .name = name, .count = count};
    if (pthread_create(&self->thread, NULL, publish, self) != 0) abort();
    return self;
}

void peer_join(publisher *self) {
    pthread_join(self->thread, NULL);
    free(self);
}
