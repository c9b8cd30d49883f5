// Whether ten times the subscriptions take about ten times as long to make and to free.

#include "workload.hpp"

namespace bench {
namespace {

// Each of `clients` clients subscribes to all of `names`; then they are freed, oldest first.
// Returns the time of each step.
std::vector<double> subscribe_and_free(size_t clients, const Names &names) {
    const Broker broker;
    size_t deliveries = 0;
    std::vector<Client> subscribers;
    subscribers.reserve(clients);

    auto start = Clock::now();
    while (subscribers.size() < clients) {
        subscribers.emplace_back(broker, &deliveries).apply_to_each(pubsub_subscribe, names);
    }
    const double subscribing = ns_since(start);

    broker.publish_to_each(names);
    require_count(deliveries, clients * names.size(), "deliveries");

    start = Clock::now();
    for (Client &subscriber : subscribers) Client freed = std::move(subscriber);
    const double freeing = ns_since(start);

    require_count(broker.publish_to_each(names), 0, "subscriptions left");
    return {subscribing, freeing};
}

// Every run has its own process, or the small one would reuse pages that the large one had to fault in.
void measure(const std::string &id, const std::string &what, const std::function<std::vector<double>(size_t)> &run,
             size_t size) {
    std::vector<Pair> subscribing, freeing;
    for (int pair = 0; pair < 5; ++pair) {
        const auto large = Process([&] { return run(size); }).join();
        const auto small = Process([&] { return run(size / 10); }).join();
        subscribing.push_back({large.at(0), small.at(0)});
        freeing.push_back({large.at(1), small.at(1)});
    }
    const std::string many = grouped(size) + " " + what, tenth = "a tenth as many";
    report(id + ".subscribe", "subscribe " + many, tenth, median(subscribing), relative_cost("<=12"));
    report(id + ".free", "free " + many, tenth, median(freeing), relative_cost("<=15"));
}

void many_clients() {
    measure("growth.clients", "clients on one channel",
            [](size_t count) { return subscribe_and_free(count, {"news"}); }, scaled(200'000));
}

void many_channels() {
    measure("growth.channels", "channels of one client",
            [](size_t count) { return subscribe_and_free(1, numbered("channel.", count)); }, scaled(1'000'000));
}

} // namespace

Benchmarks growth_benchmarks() { return {{"growth.clients", many_clients}, {"growth.channels", many_channels}}; }

} // namespace bench
