// What a publish costs among 100,000 patterns, against the same among 100 and against a server.
// No channel is ever published twice, so remembering results does not help.

#include <optional>
#include <random>

#include "redis.hpp"

namespace bench {
namespace {

// N stands for a pattern's number, and @ for a word that no earlier channel had.
struct Shape {
    std::string id;
    Change subscribe;
    std::string pattern;
    std::string channel;
};

const Shape shapes[] = {
    {"pattern.start", pubsub_psubscribe, "sensor.N.*", "sensor.N.@"},
    {"pattern.end", pubsub_psubscribe, "*.N.temp", "@.N.temp"},
    {"pattern.middle", pubsub_psubscribe, "*.N.*", "@.N.@"},
    {"pattern.shared", pubsub_psubscribe, "building.*.N.*.temperature", "building.@.N.@.temperature"},
    {"path.start", pubsub_path_subscribe, "sensor/N/*", "sensor/N/@"},
    {"path.end", pubsub_path_subscribe, "**/N/temp", "@/N/temp"},
    {"path.middle", pubsub_path_subscribe, "*/N/*", "@/N/@"},
    {"path.shared", pubsub_path_subscribe, "building/*/N/**/temperature", "building/@/N/@/temperature"},
};

constexpr size_t few = 100;

void fill_in(std::string &name, const std::string &form, size_t number, size_t serial = 0) {
    name.clear();
    for (const char letter : form) {
        if (letter == 'N') {
            name += std::to_string(number);
        } else if (letter == '@') {
            name += 'r';
            name += std::to_string(serial);
        } else {
            name += letter;
        }
    }
}

// Patterns have even numbers, so a channel with an odd number is a near miss. Any `count` of them
// are spread evenly over the whole range: the few are among the many, and get the same channels.
size_t pattern_number(size_t index, size_t count) { return 2 * index * (scaled(100'000) / count); }

Names patterns_of(const Shape &shape, size_t count) {
    Names patterns(count);
    for (size_t i = 0; i < count; ++i) fill_in(patterns[i], shape.pattern, pattern_number(i, count));
    return patterns;
}

// Makes new channels, each aimed at one of `targets` patterns at random, which it matches or just misses.
class Traffic {
public:
    Traffic(const Shape &shape, size_t targets, bool matching)
        : matches(matching), form_(shape.channel), targets_(targets), spacing_(pattern_number(1, targets)) {}

    // Returns the number of the pattern aimed at.
    size_t next(std::string &channel) {
        static size_t serial = 100'000'000; // Keeps its nine digits, and channels their length.
        const size_t number = random_() % targets_ * spacing_;
        fill_in(channel, form_, number + !matches, ++serial);
        return number;
    }

    const size_t matches; // for each publish

private:
    std::string form_;
    size_t targets_;
    size_t spacing_;
    std::minstd_rand random_;
};

class PatternBroker {
public:
    PatternBroker(const Shape &shape, const Names &patterns) {
        for (size_t i = 0; i < patterns.size(); ++i) {
            if (i % names_per_client == 0) clients_.emplace_back(broker_, &deliveries_);
            clients_.back().apply(shape.subscribe, patterns[i]);
        }
    }

    double ns_per_publish(Traffic &traffic) {
        Names batch(500);
        size_t expected = deliveries_;
        const double cost = ns_per_operation(
            batch.size(), [&] { broker_.publish_to_each(batch); },
            [&] {
                for (std::string &channel : batch) traffic.next(channel);
                expected += traffic.matches * batch.size();
            });
        require_count(deliveries_, expected, "deliveries");
        return cost;
    }

private:
    size_t deliveries_ = 0;
    Broker broker_;
    std::vector<Client> clients_;
};

// A short pipeline is enough: one publish takes the server far longer than a round trip does.
double ns_per_publish(RedisServer &server, Traffic &traffic) {
    std::vector<size_t> numbers(4);
    std::string channel;
    for (size_t &number : numbers) {
        number = traffic.next(channel);
        server.control().send({"PUBLISH", channel, payload});
    }
    const auto start = Clock::now();
    for (size_t i = 0; i < numbers.size(); ++i) {
        require_count(std::stoul(server.control().read().at(0)), traffic.matches, "the server's receivers");
    }
    const double cost = ns_since(start) / numbers.size();
    if (traffic.matches == 0) return cost;
    for (const size_t number : numbers) {
        require(server.subscriber(number / 2 / names_per_client).read().at(3) == payload, "the server's delivery");
    }
    return cost;
}

void measure(const Shape &shape) {
    const Names patterns = patterns_of(shape, scaled(100'000));
    PatternBroker large(shape, patterns), small(shape, patterns_of(shape, few));
    std::optional<RedisServer> server;
    const std::string what = grouped(patterns.size()) + (shape.subscribe == pubsub_psubscribe ? "" : " path") +
                             " patterns `" + shape.pattern + "`, matching ";

    const auto against_few = [&](const std::string &id, const char *matching, Traffic among_many, Traffic among_few,
                                 Target target) {
        if (!wanted(id)) return;
        report(id, what + matching, "100 patterns",
               compare([&] { return large.ns_per_publish(among_many); },
                       [&] { return small.ns_per_publish(among_few); }, 5),
               target);
    };
    const auto against_server = [&](const std::string &id, const char *matching, Traffic traffic) {
        if (!wanted(id) || shape.subscribe != pubsub_psubscribe) return;
        if (!server) {
            server.emplace().add_subscribers(patterns.size() / names_per_client);
            server->subscribe("PSUBSCRIBE", patterns);
        }
        report(id, what + matching, server->name() + ", pipelined",
               compare([&] { return large.ns_per_publish(traffic); },
                       [&] { return ns_per_publish(*server, traffic); }, 5),
               speedup(">=10000"));
    };

    const Traffic none(shape, few, false), one(shape, few, true), spread(shape, patterns.size(), true);
    against_few(shape.id + ".none", "none", none, none, relative_cost("<=4"));
    against_few(shape.id + ".one", "one of 100", one, one, relative_cost("<=4"));
    against_few(shape.id + ".spread", "any one", spread, one, relative_cost());
    against_server(shape.id + ".server.none", "none", none);
    against_server(shape.id + ".server.one", "one of 100", one);
}

} // namespace

Benchmarks pattern_benchmarks() {
    Benchmarks benchmarks;
    for (const Shape &shape : shapes) benchmarks.push_back({shape.id, [&shape] { measure(shape); }});
    return benchmarks;
}

} // namespace bench
