/* A C thread that feeds Python the same messages through libpubsub or through ZeroMQ. */
#include <pthread.h>
#include <pubsub.h>
#include <stdlib.h>
#include <string.h>

static const char channel[] = "news";
static const char payload[64];
static pthread_t thread;
static long messages;

/* zmq_send, from the copy of libzmq that pyzmq loaded: inproc does not cross copies. */
typedef int (*send_function)(void *socket, const void *frame, size_t size, int flags);
static send_function send_frame;

static void *to_broker(void *broker) {
    for (long sent = 0; sent < messages; sent++)
        if (pubsub_publish(broker, channel, sizeof channel - 1, payload, sizeof payload) != 1) abort();
    return NULL;
}

/* The topic is a prefix of one frame, which is ZeroMQ's fastest form: two frames cost Python two calls. */
static void *to_socket(void *socket) {
    char frame[sizeof channel - 1 + sizeof payload];
    memcpy(frame, channel, sizeof channel - 1);
    memcpy(frame + sizeof channel - 1, payload, sizeof payload);
    for (long sent = 0; sent < messages; sent++)
        if (send_frame(socket, frame, sizeof frame, 0) < 0) abort();
    return NULL;
}

void feed_broker(pubsub_broker *broker, long count) {
    messages = count;
    if (pthread_create(&thread, NULL, to_broker, broker) != 0) abort();
}

void feed_socket(send_function zmq_send, void *socket, long count) {
    send_frame = zmq_send;
    messages = count;
    if (pthread_create(&thread, NULL, to_socket, socket) != 0) abort();
}

void feed_join(void) { pthread_join(thread, NULL); }
