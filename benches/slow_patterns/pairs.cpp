// Climbs towards the slowest publish of one channel to one pattern, or to two that are nearly alike.
// Only with two does the index have anything to build or to search, so adding the second is timed too.

#include <algorithm>
#include <cstdio>

#include "search.hpp"

namespace bench {
namespace {

const Names pattern_units = {"a",    "b",     "é",      "/",       "*",      "?",     "[ab]",    "[^b]",
                             "[a-é]", "[^bé]", "[0a]",   "a/",      "*/",     "?/",    "**/",     "/**",
                             "*a",   "{a,?}", "{*,?}/", "{a,[ab]}", "{,*a}", "{**,*}/", "[bcdfhjlnprtva]"};
const Names channel_units = {"a", "a", "b", "é", "🦀", "/", "a/", "é/", "aaaaaaa/", "0"};

// A text, as some units that each repeat.
class Recipe {
public:
    Recipe(const Names &units, size_t limit) : units_(&units), limit_(limit) {}

    void mutate(Dice &dice) {
        const auto at = runs_.begin() + dice.below(runs_.size() + 1);
        const size_t count = std::vector<size_t>{1, 1, 8, 1 + dice.below(100), limit_}[dice.below(5)];
        const size_t change = at == runs_.end() ? 0 : dice.below(5);
        if (change == 0) runs_.insert(at, {dice.pick(*units_), count});
        if (change == 1) runs_.erase(at);
        if (change == 2) at->count = count;
        if (change == 3) at->unit = dice.pick(*units_);
        if (change == 4) at->unit += dice.pick(*units_);
    }

    std::string text() const {
        std::string text;
        for (const Run &run : fitted()) {
            for (size_t i = 0; i < run.count; ++i) text += run.unit;
        }
        return text;
    }

    std::string description() const {
        std::string text;
        for (const Run &run : fitted()) text += " `" + run.unit + "`x" + std::to_string(run.count);
        return text;
    }

private:
    struct Run {
        std::string unit;
        size_t count;
    };

    // The longest runs give way, until the text is within the limit.
    std::vector<Run> fitted() const {
        const auto bytes = [](const Run &run) { return run.unit.size() * run.count; };
        const auto is_shorter = [&](const Run &a, const Run &b) { return bytes(a) < bytes(b); };
        std::vector<Run> runs = runs_;
        for (;;) {
            size_t total = 0;
            for (const Run &run : runs) total += bytes(run);
            if (total <= limit_) return runs;
            Run &longest = *std::max_element(runs.begin(), runs.end(), is_shorter);
            longest.count -= std::min((longest.count + 1) / 2, (total - limit_ - 1) / longest.unit.size() + 1);
        }
    }

    const Names *units_;
    size_t limit_;
    std::vector<Run> runs_;
};

struct Case {
    bool is_path;
    bool has_twin;
    Recipe pattern{pattern_units, PUBSUB_MAX_PATTERN_LEN - 2};
    Recipe channel{channel_units, PUBSUB_MAX_CHANNEL_LEN};
    double seconds = 0;

    // A pattern that is refused takes no time.
    void measure() {
        const Broker broker;
        size_t deliveries = 0;
        const Client client(broker, &deliveries);
        const Change subscribe = is_path ? pubsub_path_subscribe : pubsub_psubscribe;
        const std::string text = pattern.text(), name = channel.text();
        seconds = 0;
        if (subscribe(client.get(), text.data(), text.size()) < 0) return;
        const double start = cpu_seconds();
        if (has_twin) client.apply(subscribe, text + "*");
        broker.publish(name);
        seconds = cpu_seconds() - start;
    }
};

// Starts afresh whenever many changes in a row have brought nothing.
Case climb(Dice &dice, const Case &empty, double seconds) {
    Case slowest = empty, current = empty;
    size_t failures = 0;
    for (const double end = cpu_seconds() + seconds; cpu_seconds() < end;) {
        Case next = current;
        for (size_t changes = 1 + dice.below(4); changes > 0; --changes) {
            (dice.below(3) == 0 ? next.channel : next.pattern).mutate(dice);
        }
        next.measure();
        failures = next.seconds > 1.1 * current.seconds ? 0 : failures + 1;
        if (next.seconds > current.seconds) current = next;
        if (next.seconds > slowest.seconds) slowest = next;
        if (failures > 300) current = empty;
    }
    return slowest;
}

} // namespace

double search_pairs(Dice &dice, double seconds) {
    double longest = 0;
    for (const bool is_path : {false, true}) {
        for (const bool has_twin : {false, true}) {
            const Case slowest = climb(dice, {is_path, has_twin}, seconds / 4);
            std::printf("%.1f ms for a %s pattern%s\n  pattern%s\n  channel%s\n", slowest.seconds * 1e3,
                        is_path ? "path" : "Redis", has_twin ? ", and the same with a last `*`" : "",
                        slowest.pattern.description().c_str(), slowest.channel.description().c_str());
            std::fflush(stdout);
            longest = std::max(longest, slowest.seconds);
        }
    }
    return longest;
}

} // namespace bench
