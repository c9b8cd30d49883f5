// Messages from one thread to another: throughput and round trips.

#include <algorithm>
#include <future>

#include "stream.hpp"
#include "zeromq.hpp"

namespace bench {
namespace {

void throughput() {
    const MailboxPipe ours(channels);
    const ZeroMqPipe theirs(channels);
    const auto measure = [&](const char *id, const char *what, size_t (MailboxPipe::*receive)() const, Target target) {
        if (!wanted(id)) return;
        report(id, what, zeromq_name,
               compare([&] { return ns_per_message(ours, receive); },
                       [&] { return ns_per_message(theirs, &ZeroMqPipe::receive); }, 7),
               target);
    };
    measure("mailbox.throughput.single", "a message to a reader on another thread", &MailboxPipe::receive,
            speedup(">=2"));
    measure("mailbox.throughput.batch", "a message to a reader on another thread, received in batches",
            &MailboxPipe::receive_batch, speedup());
}

// The times of many round trips, sorted. Both threads wait in a blocking receive.
template <typename Pipe> std::vector<double> round_trips() {
    constexpr size_t warm_up = 200, trips = warm_up + 3000;
    const Pipe there({"ping"}), back({"pong"});
    auto echo = std::async(std::launch::async, [&] {
        size_t received = 0;
        for (size_t trip = 0; trip < trips; ++trip) {
            received += there.receive();
            back.publish_to_each();
        }
        return received;
    });
    std::vector<double> times(trips);
    size_t received = 0;
    for (double &time : times) {
        const auto start = Clock::now();
        there.publish_to_each();
        received += back.receive();
        time = ns_since(start);
    }
    require_count(received + echo.get(), 2 * trips * payload.size(), "bytes received");
    times.erase(times.begin(), times.begin() + warm_up);
    std::sort(times.begin(), times.end());
    return times;
}

void latency() {
    std::vector<Pair> medians, tails;
    for (int pair = 0; pair < 7; ++pair) {
        const auto ours = round_trips<MailboxPipe>(), theirs = round_trips<ZeroMqPipe>();
        const size_t middle = ours.size() / 2, tail = ours.size() * 99 / 100;
        medians.push_back({ours[middle], theirs[middle]});
        tails.push_back({ours[tail], theirs[tail]});
    }
    report("mailbox.round-trip.median", "round trip between two threads, median", zeromq_name, median(medians),
           speedup(">=1"));
    report("mailbox.round-trip.p99", "round trip between two threads, 99th percentile", zeromq_name, median(tails),
           speedup(">=1"));
}

} // namespace

Benchmarks mailbox_benchmarks() { return {{"mailbox.throughput", throughput}, {"mailbox.round-trip", latency}}; }

} // namespace bench
