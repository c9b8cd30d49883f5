// ZeroMQ's in-process publish/subscribe, set up to lose nothing.
#pragma once

#include <zmq.h>

#include <cerrno>

#include "workload.hpp"

namespace bench {

inline const std::string zeromq_name = "ZeroMQ inproc";

// One publishing socket, and one socket subscribed to `topics`. Each end may have its own thread.
class ZeroMqPipe {
public:
    explicit ZeroMqPipe(const Names &topics) {
        const int unlimited = 0;
        for (void *socket : {publisher_.get(), subscriber_.get()}) {
            check(zmq_setsockopt(socket, ZMQ_SNDHWM, &unlimited, sizeof unlimited));
            check(zmq_setsockopt(socket, ZMQ_RCVHWM, &unlimited, sizeof unlimited));
        }
        check(zmq_bind(publisher_.get(), "inproc://bench"));
        check(zmq_connect(subscriber_.get(), "inproc://bench"));
        for (const std::string &topic : topics) {
            check(zmq_setsockopt(subscriber_.get(), ZMQ_SUBSCRIBE, topic.data(), topic.size()));
            // XPUB sends as PUB does, and also tells when a subscription has taken effect.
            char notice;
            check(zmq_recv(publisher_.get(), &notice, 1, 0));
            // One frame is ZeroMQ's cheapest way to carry a topic and a payload.
            frames_.push_back(topic + payload);
        }
    }

    void publish_to_each() const {
        for (const std::string &frame : frames_) check(zmq_send(publisher_.get(), frame.data(), frame.size(), 0));
    }

    // Waits for a message, frees it, and returns the length of its payload.
    size_t receive() const {
        zmq_msg_t message;
        zmq_msg_init(&message);
        const int length = check(zmq_msg_recv(&message, subscriber_.get(), 0));
        zmq_msg_close(&message);
        return static_cast<size_t>(length) - (frames_[0].size() - payload.size());
    }

private:
    static int check(int result) {
        if (result < 0) throw std::runtime_error(std::string("ZeroMQ: ") + zmq_strerror(errno));
        return result;
    }

    using Handle = std::unique_ptr<void, int (*)(void *)>;
    Handle context_{zmq_ctx_new(), zmq_ctx_term};
    Handle publisher_{zmq_socket(context_.get(), ZMQ_XPUB), zmq_close};
    Handle subscriber_{zmq_socket(context_.get(), ZMQ_SUB), zmq_close};
    Names frames_;
};

} // namespace bench
