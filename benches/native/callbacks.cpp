// One thread publishing to callbacks, round robin over 1,000 channels. Every subscriber is on every channel.

#include <sigc++/sigc++.h>

#include <boost/signals2/signal.hpp>
#include <entt/signal/sigh.hpp>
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

// EnTT's signal, with the calls of the other two. Its listeners are functions, and not closures.
class EnttSignal {
public:
    void connect(size_t &count) { entt::sink{signal_}.connect<&add_one>(count); }
    void operator()(std::string_view data) const { signal_.publish(data); }

private:
    static void add_one(size_t &count, std::string_view) { ++count; }

    entt::sigh<void(std::string_view)> signal_;
};

void connect(EnttSignal &signal, size_t &count) { signal.connect(count); }

template <typename Signal> void connect(Signal &signal, size_t &count) {
    signal.connect([&count](std::string_view) { ++count; });
}

using BoostSignal = boost::signals2::signal<void(std::string_view)>;
using SigcSignal = sigc::signal<void(std::string_view)>;

// Signals have no names to look up: a channel is a signal, picked by index.
template <typename Signal, size_t subscribers> Pair compare_with_signals() {
    std::vector<size_t> deliveries(subscribers);
    std::vector<Signal> signals(channels.size());
    for (auto &signal : signals) {
        for (size_t &count : deliveries) connect(signal, count);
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
    const std::string sigc_name = "libsigc++, not thread-safe", entt_name = "EnTT, not thread-safe";
    return {
        figure("callback.one.boost", "publish to one subscriber", "Boost.Signals2", speedup(">=3"),
               compare_with_signals<BoostSignal, 1>),
        figure("callback.one.sigc", "publish to one subscriber", sigc_name, speedup(),
               compare_with_signals<SigcSignal, 1>),
        figure("callback.one.entt", "publish to one subscriber", entt_name, speedup(),
               compare_with_signals<EnttSignal, 1>),
        figure("callback.one.zeromq", "publish to one subscriber", zeromq_name, speedup(">=6"), compare_with_zeromq),
        figure("callback.hundred.boost", "publish to 100 subscribers", "Boost.Signals2", speedup(">=12"),
               compare_with_signals<BoostSignal, 100>),
        figure("callback.hundred.sigc", "publish to 100 subscribers", sigc_name, relative_cost("<=1.5"),
               compare_with_signals<SigcSignal, 100>),
        figure("callback.hundred.entt", "publish to 100 subscribers", entt_name, relative_cost("<=1.5"),
               compare_with_signals<EnttSignal, 100>),
    };
}

} // namespace bench
