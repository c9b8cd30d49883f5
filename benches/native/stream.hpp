// A mailbox as a pipe to another thread, and the time of a stream through any pipe.
#pragma once

#include <future>

#include "workload.hpp"

namespace bench {

// The counterpart of ZeroMqPipe. By default nothing is lost, because a full mailbox makes the publisher wait.
class MailboxPipe {
public:
    explicit MailboxPipe(const Names &topics,
                         const pubsub_mailbox_options &options = mailbox_options(PUBSUB_OVERFLOW_BLOCK))
        : topics_(topics), mailbox_(broker_, options) {
        mailbox_.apply_to_each(pubsub_subscribe, topics);
    }

    void publish_to_each() const { broker_.publish_to_each(topics_); }

    size_t receive() const { return mailbox_.receive(); }

    // Waits for one message or more, frees them, and returns the length of their payloads.
    size_t receive_batch() const {
        pubsub_message *messages[256];
        const size_t count = checked(pubsub_receive_batch(mailbox_.get(), -1, messages, std::size(messages)));
        size_t length = 0;
        for (size_t i = 0; i < count; ++i) {
            length += messages[i]->data_len;
            pubsub_message_free(messages[i]);
        }
        return length;
    }

private:
    Names topics_;
    Broker broker_;
    Client mailbox_;
};

template <typename Pipe>
double ns_per_message(const Pipe &pipe, size_t (Pipe::*receive)() const, size_t rounds = 500) {
    const size_t messages = rounds * channels.size(), bytes = messages * payload.size();
    const auto start = Clock::now();
    auto reader = std::async(std::launch::async, [&] {
        size_t received = 0;
        while (received < bytes) received += (pipe.*receive)();
        return received;
    });
    for (size_t round = 0; round < rounds; ++round) pipe.publish_to_each();
    require_count(reader.get(), bytes, "bytes received");
    return ns_since(start) / messages;
}

} // namespace bench
