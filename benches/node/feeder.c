/* A C thread that feeds Node: through a broker, or through a ZeroMQ socket. */

#include <pthread.h>
#include <pubsub_node.h>
#include <string.h>
#include <zmq.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : napi_fatal_error(__func__, NAPI_AUTO_LENGTH, #condition, NAPI_AUTO_LENGTH))

enum { CHANNEL_LEN = 8, PAYLOAD_LEN = 64 };

/* The channel and then the payload. One frame is ZeroMQ's cheapest way to carry both. */
static char frame[CHANNEL_LEN + PAYLOAD_LEN] = "readings";
static pubsub_broker *broker;
static void *publisher;
static uint32_t count;
static bool to_zeromq, is_running;
static pthread_t thread;

/* open(broker.handle, address) */
static napi_value open_both(napi_env env, napi_callback_info info) {
    size_t argc = 2;
    napi_value argv[2];
    char address[256];
    const int unlimited = 0;
    CHECK(napi_get_cb_info(env, info, &argc, argv, NULL, NULL) == napi_ok);
    CHECK(napi_get_value_string_utf8(env, argv[1], address, sizeof address, NULL) == napi_ok);
    CHECK(broker = pubsub_broker_clone(pubsub_node_unwrap(env, argv[0])));
    memset(frame + CHANNEL_LEN, 'x', PAYLOAD_LEN);
    /* XPUB sends as PUB does, and also tells when a subscription has taken effect. */
    CHECK(publisher = zmq_socket(zmq_ctx_new(), ZMQ_XPUB));
    CHECK(zmq_setsockopt(publisher, ZMQ_SNDHWM, &unlimited, sizeof unlimited) == 0);
    CHECK(zmq_bind(publisher, address) == 0);
    return NULL;
}

static napi_value await_subscriber(napi_env env, napi_callback_info info) {
    (void)env;
    (void)info;
    char notice;
    CHECK(zmq_recv(publisher, &notice, 1, 0) > 0);
    return NULL;
}

static void *send_all(void *unused) {
    for (uint32_t sent = 0; sent < count; sent++) {
        if (to_zeromq) CHECK(zmq_send(publisher, frame, sizeof frame, 0) > 0);
        else CHECK(pubsub_publish(broker, frame, CHANNEL_LEN, frame + CHANNEL_LEN, PAYLOAD_LEN) == 1);
    }
    return unused;
}

/* feed(count, toZeromq) */
static napi_value feed(napi_env env, napi_callback_info info) {
    size_t argc = 2;
    napi_value argv[2];
    if (is_running) pthread_join(thread, NULL);
    CHECK(napi_get_cb_info(env, info, &argc, argv, NULL, NULL) == napi_ok);
    CHECK(napi_get_value_uint32(env, argv[0], &count) == napi_ok);
    CHECK(napi_get_value_bool(env, argv[1], &to_zeromq) == napi_ok);
    CHECK(is_running = pthread_create(&thread, NULL, send_all, NULL) == 0);
    return NULL;
}

NAPI_MODULE_INIT() {
    const napi_property_descriptor functions[] = {
        {.utf8name = "open", .method = open_both},
        {.utf8name = "awaitSubscriber", .method = await_subscriber},
        {.utf8name = "feed", .method = feed},
    };
    CHECK(napi_define_properties(env, exports, sizeof functions / sizeof *functions, functions) == napi_ok);
    return exports;
}
