// Messages from one thread to another: throughput and round trips.

#include <algorithm>
#include <future>

#include "stream.hpp"
#include "zeromq.hpp"

// benches/channels
extern "C" {
void *broadcast_new(size_t capacity);
void broadcast_free(void *sender);
void *broadcast_subscribe(void *sender);
void broadcast_send(void *sender, size_t messages);
size_t broadcast_receive(void *receiver, size_t messages);
}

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
            speedup(">=4"));
    measure("mailbox.throughput.batch", "a message to a reader on another thread, received in batches",
            &MailboxPipe::receive_batch, speedup());
}

// A whole run fits in a mailbox, and in the peer's channel.
constexpr size_t fan_out_rounds = 200;

// From the first publish until each of `readers` threads, given its number, has all the bytes.
double ns_per_publish(size_t readers, const std::function<size_t(size_t)> &read, const std::function<void()> &write) {
    const size_t messages = fan_out_rounds * channels.size();
    const auto start = Clock::now();
    std::vector<std::future<size_t>> received;
    for (size_t n = 0; n < readers; ++n) received.push_back(std::async(std::launch::async, read, n));
    write();
    for (auto &bytes : received) require_count(bytes.get(), messages * payload.size(), "bytes received");
    return ns_since(start) / messages;
}

Pair compare_with_tokio(size_t readers) {
    const size_t messages = fan_out_rounds * channels.size();
    const Broker broker;
    std::vector<Client> mailboxes;
    for (size_t n = 0; n < readers; ++n) {
        mailboxes.emplace_back(broker, mailbox_options(PUBSUB_OVERFLOW_BLOCK)).apply_to_each(pubsub_subscribe, channels);
    }
    const auto ours = [&] {
        const auto read = [&](size_t reader) {
            size_t bytes = 0;
            for (size_t n = 0; n < messages; ++n) bytes += mailboxes[reader].receive();
            return bytes;
        };
        return ns_per_publish(readers, read, [&] {
            for (size_t round = 0; round < fan_out_rounds; ++round) broker.publish_to_each(channels);
        });
    };
    const std::unique_ptr<void, void (*)(void *)> sender(broadcast_new(messages), broadcast_free);
    const auto theirs = [&] {
        std::vector<void *> receivers(readers);
        for (void *&receiver : receivers) receiver = broadcast_subscribe(sender.get());
        return ns_per_publish(readers, [&](size_t reader) { return broadcast_receive(receivers[reader], messages); },
                              [&] { broadcast_send(sender.get(), messages); });
    };
    return compare(ours, theirs, 7);
}

void fan_out() {
    for (const size_t readers : {1, 8}) {
        const std::string id = "mailbox.tokio." + std::to_string(readers);
        if (!wanted(id)) continue;
        report(id, readers == 1 ? "a message to a reader on another thread" : "a message to readers on 8 other threads",
               "Tokio's broadcast channel", compare_with_tokio(readers), speedup(">=1"));
    }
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

Benchmarks mailbox_benchmarks() {
    return {{"mailbox.throughput", throughput}, {"mailbox.tokio", fan_out}, {"mailbox.round-trip", latency}};
}

} // namespace bench
