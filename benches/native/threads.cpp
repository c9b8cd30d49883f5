// What a publisher pays for sharing its broker with another thread.

#include <atomic>
#include <future>

#include "workload.hpp"

namespace bench {
namespace {

using namespace std::chrono_literals;

// Per thread, so that the benchmark adds no shared write of its own.
thread_local size_t deliveries = 0;

struct SubscribedBroker {
    Broker broker;
    Client client{broker, [](const pubsub_message *, void *) { ++deliveries; }, nullptr};

    SubscribedBroker() { client.apply_to_each(pubsub_subscribe, channels); }

    void publish_to_each() const {
        deliveries = 0;
        broker.publish_to_each(channels);
        require_count(deliveries, channels.size(), "deliveries");
    }

    // Warms up until `start`, which both publishers share, and then measures.
    double publishes_per_ns(Clock::time_point start) const {
        while (Clock::now() < start) publish_to_each();
        return 1 / ns_per_publish();
    }

    double ns_per_publish() const {
        return ns_per_operation(channels.size(), [&] { publish_to_each(); });
    }
};

void two_publishers() {
    const SubscribedBroker shared;
    const auto threads = [&] {
        const auto start = Clock::now() + 30ms;
        const auto publisher = [&] { return shared.publishes_per_ns(start); };
        auto first = std::async(std::launch::async, publisher), second = std::async(std::launch::async, publisher);
        return 1 / (first.get() + second.get());
    };
    const auto processes = [] {
        const auto start = Clock::now() + 30ms;
        const auto publisher = [&] { return std::vector{SubscribedBroker().publishes_per_ns(start)}; };
        Process first(publisher), second(publisher);
        return 1 / (first.join().at(0) + second.join().at(0));
    };
    report("threads.two-publishers", "two threads publishing to the same channels", "two processes",
           compare(threads, processes, 15), speedup(">=0.9"));
}

// Another thread joins and leaves each of `names` in turn, for as long as the publisher is timed.
double ns_per_publish_under_churn(const SubscribedBroker &shared, Change join, Change leave, const Names &names) {
    std::atomic<bool> stop{false};
    std::promise<void> started;
    auto churner = std::async(std::launch::async, [&] {
        started.set_value();
        const Client client(shared.broker, [](const pubsub_message *, void *) {}, nullptr);
        size_t changes = 0;
        for (; !stop.load(std::memory_order_relaxed); ++changes) {
            client.apply(join, names[changes % names.size()]);
            client.apply(leave, names[changes % names.size()]);
        }
        return changes;
    });
    started.get_future().wait();
    double cost = 0;
    try {
        cost = shared.ns_per_publish();
    } catch (...) {
        stop = true; // Or the future's destructor would wait for ever.
        throw;
    }
    stop = true;
    require(churner.get() > 0, "the other thread never subscribed");
    return cost;
}

void report_churn(const std::string &id, const std::string &to_what, const SubscribedBroker &shared, Change join,
                  Change leave, const Names &names) {
    if (!wanted(id)) return;
    report(id, "publish while another thread joins and leaves " + to_what, "no churn",
           compare([&] { return ns_per_publish_under_churn(shared, join, leave, names); },
                   [&] { return shared.ns_per_publish(); }),
           relative_cost("<=3"));
}

void churn() {
    const SubscribedBroker shared;
    report_churn("threads.churn.same", "the same channels", shared, pubsub_subscribe, pubsub_unsubscribe, channels);
    report_churn("threads.churn.other", "other channels", shared, pubsub_subscribe, pubsub_unsubscribe,
                 numbered("other.", 1000));
    // With one pattern always there, both sides pay for looking at patterns at all.
    shared.client.apply(pubsub_psubscribe, "sensor.none.*");
    report_churn("threads.churn.patterns", "patterns", shared, pubsub_psubscribe, pubsub_punsubscribe,
                 numbered("sensor.", 1000, ".*"));
}

} // namespace

Benchmarks thread_benchmarks() { return {{"threads.two-publishers", two_publishers}, {"threads.churn", churn}}; }

} // namespace bench
