// The standard work, and owning handles for the C API that it goes through.
#pragma once

#include <pubsub.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "harness.hpp"

namespace bench {

using Names = std::vector<std::string>;

// `before`, a number and `after`, for `count` numbers from `first`.
inline Names numbered(const std::string &before, size_t count, const std::string &after = "", size_t first = 0) {
    Names names;
    names.reserve(count);
    for (size_t n = first; n < first + count; ++n) names.push_back(before + std::to_string(n) + after);
    return names;
}

// All of one length, so that ZeroMQ's prefix matching is exact matching.
inline const Names channels = numbered("channel.", 1000, "", 1000);
inline const std::string payload(64, 'x');

inline size_t checked(int64_t result) {
    if (result < 0) throw std::runtime_error(pubsub_strerror(result));
    return static_cast<size_t>(result);
}

// pubsub_subscribe, or any of the functions with its shape.
using Change = int64_t (*)(pubsub_client *, const char *, size_t);

class Broker {
public:
    Broker() = default;

    explicit Broker(const std::string &url) {
        pubsub_broker *broker = nullptr;
        char error[256] = "";
        require(pubsub_broker_connect(url.c_str(), nullptr, &broker, error, sizeof error) == 0, error);
        handle_.reset(broker);
    }

    pubsub_broker *get() const { return handle_.get(); }

    size_t publish(std::string_view channel, std::string_view data = payload) const {
        return checked(pubsub_publish(get(), channel.data(), channel.size(), data.data(), data.size()));
    }

    // Publishes once to each of `names`, and returns the number of subscriptions reached.
    size_t publish_to_each(const Names &names) const {
        size_t reached = 0;
        for (const std::string &name : names) reached += publish(name);
        return reached;
    }

private:
    std::unique_ptr<pubsub_broker, decltype(&pubsub_broker_free)> handle_{pubsub_broker_new(), pubsub_broker_free};
};

class Client {
public:
    Client(const Broker &broker, pubsub_callback callback, void *user_data) {
        pubsub_client *client = nullptr;
        checked(pubsub_client_new(broker.get(), callback, user_data, nullptr, &client));
        handle_.reset(client);
    }

    // A client whose callback adds one to `*deliveries`.
    Client(const Broker &broker, size_t *deliveries)
        : Client(broker, [](const pubsub_message *, void *count) { ++*static_cast<size_t *>(count); }, deliveries) {}

    // A mailbox.
    Client(const Broker &broker, const pubsub_mailbox_options &options) {
        pubsub_client *client = nullptr;
        checked(pubsub_mailbox_new(broker.get(), &options, &client));
        handle_.reset(client);
    }

    pubsub_client *get() const { return handle_.get(); }

    void apply(Change change, std::string_view name) const { checked(change(get(), name.data(), name.size())); }

    void apply_to_each(Change change, const Names &names) const {
        for (const std::string &name : names) apply(change, name);
    }

    // Waits for a message, frees it, and returns the length of its payload.
    size_t receive(int timeout_ms = -1) const {
        pubsub_message *message = nullptr;
        checked(pubsub_receive(get(), timeout_ms, &message));
        const size_t length = message->data_len;
        pubsub_message_free(message);
        return length;
    }

private:
    struct Free {
        void operator()(pubsub_client *client) const { pubsub_client_free(client); }
    };
    std::unique_ptr<pubsub_client, Free> handle_;
};

inline pubsub_mailbox_options mailbox_options(int overflow) {
    pubsub_mailbox_options options = PUBSUB_MAILBOX_OPTIONS_INIT;
    options.overflow = overflow;
    return options;
}

} // namespace bench
