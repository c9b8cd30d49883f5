#include <pubsub.h>
#include <stdio.h>

static void print(const pubsub_message *message, void *user_data) {
    (void)user_data;
    printf("libpubsub %s delivered %.*s\n", pubsub_version(), (int)message->data_len, (const char *)message->data);
}

int main(void) {
    pubsub_broker *broker = pubsub_broker_new();
    pubsub_client *client;
    if (pubsub_client_new(broker, print, NULL, NULL, &client) < 0) return 1;
    pubsub_psubscribe(client, "n*", 2);
    pubsub_publish(broker, "news", 4, "hello", 5);
    pubsub_client_free(client);
    pubsub_broker_free(broker);
    return 0;
}
