/* usage: member URL MEMBERS NAME
 * Joins a bus, greets the other members once they are all there, and prints their greetings. */
#define _POSIX_C_SOURCE 200809L
#include <pubsub.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static char error[256];

static int64_t check(int64_t result) {
    if (result < 0) {
        fprintf(stderr, "pubsub: %s\n", error[0] ? error : pubsub_strerror(result));
        exit(1);
    }
    return result;
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    const char *name = argv[3];
    int members = atoi(argv[2]);
    pubsub_broker *broker;
    pubsub_client *mailbox;
    check(pubsub_broker_connect(argv[1], NULL, &broker, error, sizeof error));
    check(pubsub_mailbox_new(broker, NULL, &mailbox));
    check(pubsub_subscribe(mailbox, "hello", 5));

    /* A message reaches only those who have subscribed by then. Empty ones count them. */
    while (check(pubsub_publish_confirmed(broker, "hello", 5, "", 0, -1, error, sizeof error)) < members) {
        nanosleep(&(struct timespec){0, 10000000}, NULL);
    }
    check(pubsub_publish(broker, "hello", 5, name, strlen(name)));

    for (int heard = 1; heard < members;) {
        pubsub_message *m;
        check(pubsub_receive(mailbox, -1, &m));
        int is_own = m->data_len == strlen(name) && memcmp(m->data, name, m->data_len) == 0;
        if (m->data_len > 0 && !is_own) {
            printf("  %s got hello from %.*s\n", name, (int)m->data_len, (const char *)m->data);
            heard++;
        }
        pubsub_message_free(m);
    }
    pubsub_client_free(mailbox);
    pubsub_broker_free(broker);
    return 0;
}
