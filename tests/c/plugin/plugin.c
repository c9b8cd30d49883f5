/* A plugin that subscribes while it is loaded, and frees its client as it is unloaded. */
#include <pubsub.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

static pubsub_client *client;

/* Yielding makes it likely that the plugin is unloaded while a thread is in here. */
static void count(const pubsub_message *message, void *calls) {
    (void)message;
    ++*(atomic_int *)calls;
    sched_yield();
}

int64_t plugin_start(pubsub_broker *broker, atomic_int *calls) {
    if (client) abort(); /* the previous load was never unloaded */
    int status = pubsub_client_new(broker, count, calls, NULL, &client);
    return status < 0 ? status : pubsub_subscribe(client, "news", 4);
}

__attribute__((destructor)) static void plugin_stop(void) {
    if (pubsub_client_free(client) != 0) abort();
}
