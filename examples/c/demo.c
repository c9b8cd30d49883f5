/* Channels, patterns and unsubscribing, with callbacks. Run it with `make demo`. */
#include <pubsub.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int64_t check(int64_t result) {
    if (result < 0) {
        fprintf(stderr, "pubsub: %s\n", pubsub_strerror(result));
        exit(1);
    }
    return result;
}

/* Names and payloads come with a length, and without a terminating NUL. */
static void print(const pubsub_message *message, void *name) {
    printf("  %s got \"%.*s\" on %.*s", (const char *)name, (int)message->data_len, (const char *)message->data,
           (int)message->channel_len, message->channel);
    if (message->pattern) printf(" through %.*s", (int)message->pattern_len, message->pattern);
    printf("\n");
}

static void publish(pubsub_broker *broker, const char *channel, const char *text) {
    printf("publish %s \"%s\"\n", channel, text);
    int64_t receivers = check(pubsub_publish(broker, channel, strlen(channel), text, strlen(text)));
    printf("  receivers: %d\n", (int)receivers);
}

int main(void) {
    char *names[] = {"first", "second", "third"};
    pubsub_client *clients[3];
    pubsub_broker *broker = pubsub_broker_new();

    puts("Three clients subscribe to news.");
    for (int i = 0; i < 3; i++) {
        check(pubsub_client_new(broker, print, names[i], NULL, &clients[i]));
        check(pubsub_subscribe(clients[i], "news", 4));
    }
    publish(broker, "news", "good morning");

    puts("\nThe first also subscribes to the pattern hello_*.");
    check(pubsub_psubscribe(clients[0], "hello_*", 7));
    publish(broker, "hello_1", "one");
    publish(broker, "hello_2", "two");

    puts("\nEveryone unsubscribes from everything.");
    for (int i = 0; i < 3; i++) {
        check(pubsub_unsubscribe_all(clients[i]));
        check(pubsub_punsubscribe_all(clients[i]));
    }
    publish(broker, "news", "anyone?");
    publish(broker, "hello_1", "anyone?");

    for (int i = 0; i < 3; i++) pubsub_client_free(clients[i]);
    pubsub_broker_free(broker);
    return 0;
}
