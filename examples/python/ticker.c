/* A C library that publishes from a thread of its own. ticker.py loads it. */
#include <pthread.h>
#include <pubsub.h>
#include <stdio.h>

static pthread_t thread;

static void *tick(void *broker) {
    for (int number = 1; number <= 3; number++) {
        char text[16];
        pubsub_publish(broker, "tick", 4, text, (size_t)snprintf(text, sizeof text, "%d", number));
    }
    pubsub_broker_free(broker);
    return NULL;
}

/* The thread gets a handle of its own, so either side may let go first. */
int ticker_start(pubsub_broker *broker) {
    pubsub_broker *own = pubsub_broker_clone(broker);
    int error = pthread_create(&thread, NULL, tick, own);
    if (error) pubsub_broker_free(own);
    return error;
}

void ticker_join(void) { pthread_join(thread, NULL); }
