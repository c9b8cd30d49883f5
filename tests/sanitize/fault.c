/* Misuses the library so that the bad access is made by Rust code. A sanitizer must report it. */
#include <pthread.h>
#include <pubsub.h>

static pubsub_client *client;

static void *make_client(void *broker) {
    pubsub_mailbox_new(broker, NULL, &client);
    return NULL;
}

int main(void) {
    pubsub_broker *broker = pubsub_broker_new();
#ifdef __SANITIZE_THREAD__
    /* Both threads store to `client`. */
    pthread_t thread;
    pthread_create(&thread, NULL, make_client, broker);
    make_client(broker);
    pthread_join(thread, NULL);
#else
    make_client(broker);
    pubsub_client_free(client);
    pubsub_client_dropped(client);
#endif
    return 0;
}
