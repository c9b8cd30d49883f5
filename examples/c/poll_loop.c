/* A mailbox in an event loop: its descriptor is readable while receiving would not wait. */
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <pubsub.h>
#include <stdio.h>

static void *measure(void *broker) {
    pubsub_publish(broker, "sensors/attic/temp", 18, "27", 2);
    pubsub_publish(broker, "sensors/attic/humidity", 22, "40", 2);
    pubsub_publish(broker, "sensors/cellar/temp", 19, "12", 2);
    pubsub_broker_free(broker); /* the last handle, so the mailbox closes */
    return NULL;
}

int main(void) {
    pubsub_broker *broker = pubsub_broker_new();
    pubsub_client *mailbox;
    if (pubsub_mailbox_new(broker, NULL, &mailbox) < 0) return 1;
    if (pubsub_path_subscribe(mailbox, "sensors/*/temp", 14) < 0) return 1;

    /* The mailbox owns the descriptor: watch it, but do not read or close it. */
    struct pollfd watched = {.fd = pubsub_client_fd(mailbox), .events = POLLIN};
    pthread_t sensors;
    if (watched.fd < 0 || pthread_create(&sensors, NULL, measure, broker) != 0) return 1;

    int status = PUBSUB_ERR_TIMEOUT;
    while (status == PUBSUB_ERR_TIMEOUT) {
        if (poll(&watched, 1, -1) < 0 && errno != EINTR) return 1;
        pubsub_message *message;
        while ((status = pubsub_receive(mailbox, 0, &message)) == 0) {
            printf("%.*s is %.*s\n", (int)message->channel_len, message->channel, (int)message->data_len,
                   (const char *)message->data);
            pubsub_message_free(message);
        }
    }

    pthread_join(sensors, NULL);
    pubsub_client_free(mailbox);
    return status == PUBSUB_ERR_CLOSED ? 0 : 1;
}
