// What a publish costs among 100,000 patterns, against the same among 100 and against a server.
// Where the patterns are numbered no channel is published twice, so remembering results does not help.

#include <algorithm>
#include <optional>
#include <random>

#include "redis.hpp"

namespace bench {
namespace {

// How one digit of a pattern's number is written, in the pattern and in a channel.
struct Spelling {
    std::string (*in_pattern)(int digit);
    std::string (*in_channel)(int digit);
};

std::string letter(char first, int offset) { return std::string(1, static_cast<char>(first + offset)); }
std::string numeral(int digit) { return letter('0', digit); }
std::string marked(int digit, char gap) { return std::string(5, gap).replace(digit % 5, 1, letter('x', digit / 5)); }

const Spelling decimal{numeral, numeral};
const Spelling either_case{[](int digit) { return '[' + letter('A', digit) + letter('a', digit) + ']'; },
                           [](int digit) { return letter(digit % 3 ? 'a' : 'A', digit); }};
// A digit is one of four ranges and then one of three.
const Spelling ranges{[](int digit) {
                          return Names{"[0-1]", "[2-4]", "[5-6]", "[7-9]"}[digit / 3] +
                                 Names{"[0-2]", "[3-6]", "[7-9]"}[digit % 3];
                      },
                      [](int digit) { return std::string{"1358"[digit / 3], "248"[digit % 3]}; }};
const Spelling negated{[](int digit) { return "[^" + std::string("0123456789").erase(digit, 1) + ']'; }, numeral};
const Spelling gaps{[](int digit) { return marked(digit, '?'); }, [](int digit) { return marked(digit, '-'); }};

// N stands for a pattern's number, and @ for a word that no earlier channel had.
struct Shape {
    std::string id;
    Change subscribe;
    std::string pattern;
    std::string channel;
    const Spelling *spelling = &decimal;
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

// Patterns whose literal text is all alike.
const Shape class_shapes[] = {
    {"pattern.case.start", pubsub_psubscribe, "user:N:*", "user:N:@", &either_case},
    {"pattern.case.end", pubsub_psubscribe, "*:N", "@:N", &either_case},
    {"pattern.case.middle", pubsub_psubscribe, "*:N:*", "@:N:@", &either_case},
    {"pattern.ranges", pubsub_psubscribe, "*:N:*", "@:N:@", &ranges},
    {"pattern.negated", pubsub_psubscribe, "id:N:*", "id:N:@", &negated},
    {"pattern.gaps.start", pubsub_psubscribe, "id:N:*", "id:N:@", &gaps},
    {"pattern.gaps.middle", pubsub_psubscribe, "*:N:*", "@:N:@", &gaps},
    {"path.case", pubsub_path_subscribe, "**/N/**", "@/N/@", &either_case},
    {"path.ranges", pubsub_path_subscribe, "id/N/*", "id/N/@", &ranges},
    {"path.gaps", pubsub_path_subscribe, "**/:N", "@/:N", &gaps},
};

constexpr size_t few = 100;

void fill_in(std::string &name, const std::string &form, std::string (*spell)(int), size_t number, size_t serial = 0) {
    name.clear();
    for (const char letter : form) {
        if (letter == 'N') {
            for (const char digit : std::to_string(number)) name += spell(digit - '0');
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
    for (size_t i = 0; i < count; ++i) {
        fill_in(patterns[i], shape.pattern, shape.spelling->in_pattern, pattern_number(i, count));
    }
    return patterns;
}

// Makes new channels, each aimed at one of `targets` patterns at random, which it matches or just misses.
class Traffic {
public:
    Traffic(const Shape &shape, size_t targets, bool matching)
        : matches(matching), shape_(shape), targets_(targets), spacing_(pattern_number(1, targets)) {}

    // Returns the number of the pattern aimed at.
    size_t next(std::string &channel) {
        static size_t serial = 100'000'000; // Keeps its nine digits, and channels their length.
        const size_t number = random_() % targets_ * spacing_;
        fill_in(channel, shape_.channel, shape_.spelling->in_channel, number + !matches, ++serial);
        return number;
    }

    const size_t matches; // for each publish

private:
    const Shape &shape_;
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

    // For channels that each match at least one pattern.
    double ns_per_publish(const Names &channels) {
        return ns_per_operation(channels.size(), [&] {
            for (const std::string &channel : channels) require(broker_.publish(channel) > 0, "a delivery is missing");
        });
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

std::string described(const Shape &shape, size_t count) {
    std::string text = shape.pattern;
    if (shape.spelling != &decimal) fill_in(text, shape.pattern, shape.spelling->in_pattern, 42);
    return grouped(count) + (shape.subscribe == pubsub_psubscribe ? "" : " path") + " patterns " +
           (shape.spelling == &decimal ? "`" : "like `") + text + "`, matching ";
}

void measure(const Shape &shape) {
    const Names patterns = patterns_of(shape, scaled(100'000));
    PatternBroker large(shape, patterns), small(shape, patterns_of(shape, few));
    std::optional<RedisServer> server;
    const std::string what = described(shape, patterns.size());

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
    if (shape.spelling != &decimal) {
        against_few(shape.id + ".none", "none", none, none, relative_cost("<=30"));
        against_few(shape.id + ".spread", "any one", spread, one, relative_cost("<=30"));
        return;
    }
    against_few(shape.id + ".none", "none", none, none, relative_cost("<=4"));
    against_few(shape.id + ".one", "one of 100", one, one, relative_cost("<=4"));
    against_few(shape.id + ".spread", "any one", spread, one, relative_cost());
    against_server(shape.id + ".server.none", "none", none);
    against_server(shape.id + ".server.one", "one of 100", one);
}

// The index's hardest kind: each place of each pattern accepts much of what a channel has there, so
// only many places together rule a pattern out. Each channel is made to match one pattern.
struct Overlap {
    std::string id;
    std::string what;
    size_t places;
    // One place of a pattern, and a character that it accepts.
    std::pair<std::string, char> (*draw)(std::minstd_rand &);
};

const Overlap overlaps[] = {
    {"pattern.overlap.ranges", "20 random ranges of digits", 20,
     [](std::minstd_rand &random) {
         const int low = random() % 10, high = low + random() % (10 - low);
         const char accepted = numeral(low + random() % (high - low + 1))[0];
         return std::pair('[' + numeral(low) + '-' + numeral(high) + ']', accepted);
     }},
    {"pattern.overlap.masks", "48 random places of `0`, `1` or `?`", 48,
     [](std::minstd_rand &random) {
         const char bit = numeral(random() % 2)[0];
         return std::pair(std::string(1, random() % 3 ? bit : '?'), bit);
     }},
};

void measure(const Overlap &overlap) {
    std::minstd_rand random;
    Names patterns(scaled(100'000)), channels(patterns.size());
    for (size_t i = 0; i < patterns.size(); ++i) {
        for (size_t place = 0; place < overlap.places; ++place) {
            const auto [text, accepted] = overlap.draw(random);
            patterns[i] += text;
            channels[i] += accepted;
        }
    }
    const Shape shape{overlap.id, pubsub_psubscribe, "", ""};
    PatternBroker large(shape, patterns), small(shape, Names(patterns.begin(), patterns.begin() + few));
    channels.resize(few);
    report(overlap.id, grouped(patterns.size()) + " patterns of " + overlap.what + ", matching one of 100",
           "100 patterns",
           compare([&] { return large.ns_per_publish(channels); }, [&] { return small.ns_per_publish(channels); }, 5),
           relative_cost("<=30"));
}

std::string repeated(const std::string &unit, size_t count) {
    std::string text;
    while (count-- > 0) text += unit;
    return text;
}

// The slowest known kinds; `make slow-patterns` looks for more. No pattern matches its channel.
struct Slowest {
    std::string id;
    Change subscribe;
    Names patterns;
    std::string channel;
};

void measure(const Slowest &slowest) {
    const Broker broker;
    size_t deliveries = 0;
    const Client client(broker, &deliveries);
    double worst = 0;
    for (const std::string &pattern : slowest.patterns) {
        client.apply(slowest.subscribe, pattern);
        worst = std::max(worst, ns_per_operation(1, [&] { broker.publish(slowest.channel); }));
        checked(pubsub_punsubscribe_all(client.get()));
    }
    require_count(deliveries, 0, "deliveries");
    report(slowest.id, "the slowest known pattern of 4 KiB, on a channel of 64 KiB", "the promise", {worst, 1e9},
           relative_cost("<=1"));
}

Slowest slowest_redis_patterns() {
    return {"pattern.slowest", pubsub_psubscribe,
            {'*' + repeated("[^b]", 1020) + "b*", '*' + repeated("?", 4090) + "b*"}, repeated("a", 65'536)};
}

Slowest slowest_path_patterns() {
    const std::string choices = "**/" + repeated("{*,?}/", 8);
    return {"path.slowest", pubsub_path_subscribe,
            {choices + repeated("*/", 2000) + "b/**", choices + repeated("a/", 2000) + "b/**"}, repeated("a/", 32'768)};
}

} // namespace

Benchmarks pattern_benchmarks() {
    Benchmarks benchmarks;
    for (const Shape &shape : shapes) benchmarks.push_back({shape.id, [&shape] { measure(shape); }});
    for (const Shape &shape : class_shapes) benchmarks.push_back({shape.id, [&shape] { measure(shape); }});
    for (const Overlap &overlap : overlaps) benchmarks.push_back({overlap.id, [&overlap] { measure(overlap); }});
    benchmarks.push_back({"pattern.slowest", [] { measure(slowest_redis_patterns()); }});
    benchmarks.push_back({"path.slowest", [] { measure(slowest_path_patterns()); }});
    return benchmarks;
}

} // namespace bench
