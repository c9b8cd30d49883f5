/* A Node.js addon whose own thread publishes to a broker that JavaScript gives it. See sensor.js.
 *
 *     cc -shared -fPIC -I "$NODE_HEADERS" sensor.c -o sensor.node $(pkg-config --cflags --libs pubsub) */

#include <pthread.h>
#include <pubsub_node.h>
#include <stdio.h>

static void *measure(void *broker) {
    for (int reading = 1; reading <= 3; reading++) {
        char text[16];
        int len = snprintf(text, sizeof text, "%d", 20 + reading);
        pubsub_publish(broker, "sensors/kitchen/temp", 20, text, (size_t)len);
    }
    pubsub_publish(broker, "done", 4, NULL, 0);
    pubsub_broker_free(broker);
    return NULL;
}

/* start(broker.handle) */
static napi_value start(napi_env env, napi_callback_info info) {
    size_t count = 1;
    napi_value handle;
    napi_get_cb_info(env, info, &count, &handle, NULL, NULL);
    pubsub_broker *borrowed = pubsub_node_unwrap(env, handle);
    if (!borrowed) {
        napi_throw_type_error(env, NULL, "expected broker.handle");
        return NULL;
    }

    pubsub_broker *broker = pubsub_broker_clone(borrowed);
    pthread_t thread;
    if (pthread_create(&thread, NULL, measure, broker) == 0) {
        pthread_detach(thread);
    } else {
        pubsub_broker_free(broker);
        napi_throw_error(env, NULL, "cannot start a thread");
    }
    return NULL;
}

NAPI_MODULE_INIT() {
    napi_value function;
    napi_create_function(env, "start", NAPI_AUTO_LENGTH, start, NULL, &function);
    napi_set_named_property(env, exports, "start", function);
    return exports;
}
