// Draws families of patterns, and compares a publish among 100,000 members with one among 100.
//
// A member spells its number, digit by digit. Costs are divided by the deliveries, since no index
// can save the work of patterns that do match.

#include <algorithm>
#include <cstdio>

#include "search.hpp"

namespace bench {
namespace {

constexpr size_t many = 100'000, few = 100;

// Some text of a pattern, and some of a channel that it matches.
struct Part {
    std::string pattern;
    std::string channel;

    void operator+=(const Part &other) {
        pattern += other.pattern;
        channel += other.channel;
    }
};

using Spelling = Part (*)(size_t digit, size_t base);

std::string letter(size_t offset, char first = 'a') { return std::string(1, static_cast<char>(first + offset)); }

const std::vector<Spelling> spellings = {
    [](size_t digit, size_t) { return Part{letter(digit), letter(digit)}; },
    [](size_t digit, size_t) { return Part{'[' + letter(digit, 'A') + letter(digit) + ']', letter(digit)}; },
    [](size_t digit, size_t) {
        return Part{'[' + letter(2 * digit) + '-' + letter(2 * digit + 1) + ']', letter(2 * digit)};
    },
    [](size_t digit, size_t) { return Part{'[' + letter(digit) + '-' + letter(digit + 1) + ']', letter(digit)}; },
    [](size_t digit, size_t) { return Part{"[0-9_" + letter(digit) + ']', letter(digit)}; },
    [](size_t digit, size_t base) {
        return Part{"[^" + std::string("abcdefghijklm", base).erase(digit, 1) + ']', letter(digit)};
    },
    [](size_t digit, size_t) { return Part{std::string(digit, '?') + 'x', std::string(digit, '-') + 'x'}; },
    [](size_t digit, size_t base) {
        return Part{std::string(base, '?').replace(digit, 1, "x"), std::string(base, '-').replace(digit, 1, "x")};
    },
    [](size_t digit, size_t) { return Part{digit == 0 ? "?" : letter(digit), letter(digit)}; },
};

const std::vector<Part> joints = {{"", ""}, {"", ""}, {"", ""}, {"/", "/"}, {"?", "-"}, {"[^/]", "-"}, {"/*/", "/12/"}};
const std::vector<Part> ends = {
    {"", ""},          {"user/", "user/"},      {"*", "12"},           {"/*/", "/12/"},
    {"/**/", "/1/2/"}, {"[^/][^/]*:", "1234:"}, {"*/", "the quick brown fox jumps over the lazy dog/"},
};

class Family {
public:
    explicit Family(Dice &dice)
        : is_path(dice.below(2)), base_(dice.pick<size_t>({2, 3, 4, 10, 13})), before_(dice.pick(ends)),
          after_(dice.pick(ends)), joint_(dice.pick(joints)) {
        const std::vector<Spelling> used{dice.pick(spellings), dice.pick(spellings)};
        const size_t kinds = 1 + dice.below(2);
        for (size_t members = 1; members < many; members *= base_) digits_.push_back(used[dice.below(kinds)]);
    }

    Part member(size_t number) const {
        Part whole = before_;
        for (const Spelling spell : digits_) {
            whole += spell(number % base_, base_);
            whole += joint_;
            number /= base_;
        }
        whole += after_;
        return whole;
    }

    const bool is_path;

private:
    size_t base_;
    Part before_, after_, joint_;
    std::vector<Spelling> digits_;
};

// The few are among the many, and both get the channels of the few.
size_t one_of_few(size_t index) { return index * 997; }

double seconds_per_delivery(const Family &family, size_t count) {
    const Broker broker;
    size_t deliveries = 0;
    const Client client(broker, &deliveries);
    for (size_t i = 0; i < count; ++i) {
        client.apply(family.is_path ? pubsub_path_subscribe : pubsub_psubscribe,
                     family.member(count == few ? one_of_few(i) : i).pattern);
    }
    Names channels;
    for (size_t i = 0; i < few; i += 5) channels.push_back(family.member(one_of_few(i)).channel);
    const double start = cpu_seconds();
    do {
        if (broker.publish_to_each(channels) < channels.size()) throw std::runtime_error("a delivery is missing");
    } while (cpu_seconds() - start < 0.02);
    return (cpu_seconds() - start) / deliveries;
}

} // namespace

void search_families(Dice &dice, double seconds) {
    std::vector<std::pair<double, std::string>> ratios;
    for (const double end = cpu_seconds() + seconds; cpu_seconds() < end;) {
        const Family family(dice);
        const Part example = family.member(one_of_few(55));
        const char *kind = family.is_path ? "path `" : "Redis `";
        ratios.emplace_back(seconds_per_delivery(family, many) / seconds_per_delivery(family, few),
                            kind + example.pattern + "` on `" + example.channel + '`');
    }
    std::sort(ratios.rbegin(), ratios.rend());
    const size_t over = std::count_if(ratios.begin(), ratios.end(), [](const auto &each) { return each.first > 30; });
    std::printf("In %zu of %zu families, 100,000 patterns cost over 30 times what 100 do. The worst:\n", over,
                ratios.size());
    ratios.resize(std::min<size_t>(ratios.size(), 10));
    for (const auto &[ratio, example] : ratios) std::printf("  %.1fx %s\n", ratio, example.c_str());
}

} // namespace bench
