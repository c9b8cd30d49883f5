// One thread publishing to callbacks, round robin over 1,000 channels. Every subscriber is on every channel.

#include <boost/signals2/signal.hpp>
#include <utility>

#include "zeromq.hpp"

namespace bench {
namespace {

// Times `publish_to_each`, and checks that each subscriber counted one delivery for each publish.
double ns_per_publish(std::vector<size_t> &deliveries, const std::function<void()> &publish_to_each) {
    size_t published = 0;
    const double cost = ns_per_operation(channels.size(), publish_to_each, [&] { published += channels.size(); });
    for (size_t &count : deliveries) require_count(std::exchange(count, 0), published, "deliveries");
    return cost;
}

Pair compare_with(std::vector<size_t> &deliveries, const std::function<void()> &peer_publish_to_each) {
    const Broker broker;
    std::vector<Client> clients;
    for (size_t &count : deliveries) clients.emplace_back(broker, &count).apply_to_each(pubsub_subscribe, channels);
    return compare([&] { return ns_per_publish(deliveries, [&] { broker.publish_to_each(channels); }); },
                   [&] { return ns_per_publish(deliveries, peer_publish_to_each); });
}

// Boost has no names to look up: a channel is a signal, picked by index.
Pair compare_with_boost(size_t subscribers) {
    std::vector<size_t> deliveries(subscribers);
    std::vector<boost::signals2::signal<void(std::string_view)>> signals(channels.size());
    for (auto &signal : signals) {
        for (size_t &count : deliveries) signal.connect([&count](std::string_view) { ++count; });
    }
    return compare_with(deliveries, [&] {
        for (auto &signal : signals) signal(payload);
    });
}

// Sending a thousand and then receiving them on the same thread spares ZeroMQ nearly all its wake-ups.
Pair compare_with_zeromq() {
    std::vector<size_t> deliveries(1);
    const ZeroMqPipe pipe(channels);
    return compare_with(deliveries, [&] {
        pipe.publish_to_each();
        for (size_t i = 0; i < channels.size(); ++i) deliveries[0] += pipe.receive() == payload.size();
    });
}

Benchmark figure(const char *id, const char *what, const std::string &peer, Target target, Pair (*measure)()) {
    return {id, [=] { report(id, what, peer, measure(), target); }};
}

} // namespace

Benchmarks callback_benchmarks() {
    return {
        figure("callback.one.boost", "publish to one subscriber", "Boost.Signals2", speedup(">=2.5"),
               [] { return compare_with_boost(1); }),
        figure("callback.one.zeromq", "publish to one subscriber", zeromq_name, speedup(">=6"), compare_with_zeromq),
        figure("callback.hundred.boost", "publish to 100 subscribers", "Boost.Signals2", speedup(">=6"),
               [] { return compare_with_boost(100); }),
    };
}

} // namespace bench
