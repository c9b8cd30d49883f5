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

static void *to_socket_in_two_frames(void *socket) {
    enum { SEND_MORE = 2 };
    for (long sent = 0; sent < messages; sent++)
        if (send_frame(socket, channel, sizeof channel - 1, SEND_MORE) < 0 ||
            send_frame(socket, payload, sizeof payload, 0) < 0)
            abort();
    return NULL;
}

/* The channel, a NUL and the payload. */
static void *to_socket_in_one_frame(void *socket) {
    char frame[sizeof channel + sizeof payload];
    memcpy(frame, channel, sizeof channel);
    memcpy(frame + sizeof channel, payload, sizeof payload);
    for (long sent = 0; sent < messages; sent++)
        if (send_frame(socket, frame, sizeof frame, 0) < 0) abort();
    return NULL;
}

void feed_broker(pubsub_broker *broker, long count) {
    messages = count;
    if (pthread_create(&thread, NULL, to_broker, broker) != 0) abort();
}

void feed_socket(send_function zmq_send, void *socket, long count, int frames) {
    send_frame = zmq_send;
    messages = count;
    void *(*feed)(void *) = frames == 1 ? to_socket_in_one_frame : to_socket_in_two_frames;
    if (pthread_create(&thread, NULL, feed, socket) != 0) abort();
}

void feed_join(void) { pthread_join(thread, NULL); }
