/* Passing a broker between a Node.js addon and the libpubsub package.
 *
 * JavaScript sees a broker handle as an external: `broker.handle` makes one, and `Broker.attach`
 * takes one. Its pointer is a `pubsub_broker *` that the external owns, and it has the type tag below.
 * This needs Node-API 8. Link the addon with -lpubsub. */

#ifndef PUBSUB_NODE_H
#define PUBSUB_NODE_H

#include <node_api.h>
#include <pubsub.h>

/* An initialiser for a napi_type_tag. */
#define PUBSUB_NODE_TYPE_TAG {0x6c69627075627362ULL, 0x9d3f51c8e47a20b6ULL}

/* The broker in `value`, or NULL if that is not a broker's external. The handle is borrowed, and is
 * valid while `value` is: to keep it, call pubsub_broker_clone. */
static inline pubsub_broker *pubsub_node_unwrap(napi_env env, napi_value value) {
    const napi_type_tag tag = PUBSUB_NODE_TYPE_TAG;
    napi_valuetype type;
    bool is_tagged = false;
    void *broker = NULL;
    if (napi_typeof(env, value, &type) != napi_ok || type != napi_external) return NULL;
    if (napi_check_object_type_tag(env, value, &tag, &is_tagged) != napi_ok || !is_tagged) return NULL;
    return napi_get_value_external(env, value, &broker) == napi_ok ? (pubsub_broker *)broker : NULL;
}

/* Under NAPI_EXPERIMENTAL a finalizer has another type. */
#ifdef NODE_API_EXPERIMENTAL_HAS_POST_FINALIZER
static inline void pubsub_node_finalize_(node_api_nogc_env env, void *broker, void *hint) {
#else
static inline void pubsub_node_finalize_(napi_env env, void *broker, void *hint) {
#endif
    (void)env;
    (void)hint;
    pubsub_broker_free((pubsub_broker *)broker);
}

/* Makes an external for `Broker.attach`. It has a handle of its own until it is collected, and the
 * caller keeps `broker`. */
static inline napi_status pubsub_node_wrap(napi_env env, pubsub_broker *broker, napi_value *result) {
    const napi_type_tag tag = PUBSUB_NODE_TYPE_TAG;
    pubsub_broker *own = pubsub_broker_clone(broker);
    napi_status status = own ? napi_create_external(env, own, pubsub_node_finalize_, NULL, result) : napi_invalid_arg;
    if (status == napi_ok) return napi_type_tag_object(env, *result, &tag);
    pubsub_broker_free(own);
    return status;
}

#endif
