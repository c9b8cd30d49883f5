// The machine bus between processes, against ZeroMQ's ipc transport, Zenoh and iceoryx2.

#include <sys/resource.h>
#include <unistd.h>
#include <zmq.h>

#include <algorithm>
#include <fstream>
#include <list>
#include <thread>

#include "places.hpp"
#include "workload.hpp"
#include "zenoh.hpp"

namespace bench {
namespace {

// One process's end of the bus. Nothing is lost, because a full mailbox makes the publisher wait.
class Member {
public:
    Member(const Place &place, const Names &in, const Names &out) : broker_(place.url()), out_(out) {
        mailbox_.apply_to_each(pubsub_subscribe, in);
        checked(pubsub_flush(broker_.get(), -1, nullptr, 0));
    }

    void await_readers(size_t readers) const {
        require_count(checked(pubsub_broker_members(broker_.get())), readers + 1, "members");
    }

    void prepare(const std::string &data) { data_ = data; }

    void publish_to_each() const {
        for (const std::string &channel : out_) broker_.publish(channel, data_);
    }

    size_t receive() const { return mailbox_.receive(); }

private:
    Broker broker_;
    Client mailbox_{broker_, mailbox_options(PUBSUB_OVERFLOW_BLOCK)};
    Names out_;
    std::string data_;
};

// The same with ZeroMQ, whose queues have no bound. Each direction has a socket file, named by its first channel.
class ZeroMqEnd {
public:
    ZeroMqEnd(const Place &place, const Names &in, const Names &out) : out_(out) {
        for (void *socket : {publisher_.get(), subscriber_.get()}) {
            for (const int option : {ZMQ_SNDHWM, ZMQ_RCVHWM}) set(socket, option, 0);
        }
        set(subscriber_.get(), ZMQ_RECONNECT_IVL, 2);
        set(publisher_.get(), ZMQ_XPUB_VERBOSE, 1);
        if (!out.empty()) check(zmq_bind(publisher_.get(), place.url(out[0]).c_str()));
        if (!in.empty()) check(zmq_connect(subscriber_.get(), place.url(in[0]).c_str()));
        for (const std::string &topic : in) {
            check(zmq_setsockopt(subscriber_.get(), ZMQ_SUBSCRIBE, topic.data(), topic.size()));
            topic_size_ = topic.size();
        }
    }

    void await_readers(size_t readers) const {
        char notice;
        for (size_t n = 0; n < readers * out_.size(); ++n) check(zmq_recv(publisher_.get(), &notice, 1, 0));
    }

    // One frame is ZeroMQ's cheapest way to carry a topic and a payload.
    void prepare(const std::string &data) {
        for (const std::string &topic : out_) frames_.push_back(topic + data);
    }

    void publish_to_each() const {
        for (const std::string &frame : frames_) check(zmq_send(publisher_.get(), frame.data(), frame.size(), 0));
    }

    size_t receive() const {
        zmq_msg_t message;
        zmq_msg_init(&message);
        const int length = check(zmq_msg_recv(&message, subscriber_.get(), 0));
        zmq_msg_close(&message);
        return static_cast<size_t>(length) - topic_size_;
    }

private:
    static int check(int result) {
        if (result < 0) throw std::runtime_error(std::string("ZeroMQ: ") + zmq_strerror(errno));
        return result;
    }

    static void set(void *socket, int option, int value) { check(zmq_setsockopt(socket, option, &value, sizeof value)); }

    using Handle = std::unique_ptr<void, int (*)(void *)>;
    Handle context_{zmq_ctx_new(), zmq_ctx_term};
    Handle publisher_{zmq_socket(context_.get(), ZMQ_XPUB), zmq_close};
    Handle subscriber_{zmq_socket(context_.get(), ZMQ_SUB), zmq_close};
    Names out_, frames_;
    size_t topic_size_ = 0;
};

const std::string zeromq_ipc = "ZeroMQ ipc";

double cpu_ns() {
    timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

// Runs `write` here and `read` in each of `readers` new processes, and returns what those returned.
template <typename End, typename Write, typename Read>
std::vector<double> fan_out(size_t readers, const Names &topics, const std::string &data, Write write, Read read) {
    const Place place;
    const Gate subscribed, finished;
    std::list<Process> processes;
    for (size_t n = 0; n < readers; ++n) {
        processes.emplace_back([&] {
            const End end(place, topics, {});
            subscribed.open();
            const double result = read(end);
            finished.pass();
            return std::vector<double>{result};
        });
    }
    subscribed.pass(readers);
    End end(place, {}, topics);
    end.prepare(data);
    end.await_readers(readers);
    write(end);
    finished.open(readers);
    std::vector<double> results;
    for (Process &process : processes) results.push_back(process.join().at(0));
    return results;
}

constexpr size_t rounds = 500;

// From the first publish until the last reader has the last message.
template <typename End> double ns_per_message(size_t readers) {
    const size_t messages = rounds * channels.size();
    double start = 0;
    const auto write = [&](const End &end) {
        start = now_ns();
        for (size_t round = 0; round < rounds; ++round) end.publish_to_each();
    };
    const auto ends = fan_out<End>(readers, channels, payload, write, [&](const End &end) {
        size_t bytes = 0;
        for (size_t n = 0; n < messages; ++n) bytes += end.receive();
        require_count(bytes, messages * payload.size(), "bytes received");
        return now_ns();
    });
    return (*std::max_element(ends.begin(), ends.end()) - start) / messages;
}

void streams() {
    for (const size_t readers : {1, 4}) {
        const std::string id = "bus.stream." + std::to_string(readers);
        if (!wanted(id)) continue;
        report(id, readers == 1 ? "a message to another process" : "a message to 4 other processes", zeromq_ipc,
               compare([&] { return ns_per_message<Member>(readers); },
                       [&] { return ns_per_message<ZeroMqEnd>(readers); }, 5),
               speedup(">=3"));
    }
    if (wanted("bus.stream.zenoh")) {
        report("bus.stream.zenoh", "a message to another process", "Zenoh",
               compare([] { return ns_per_message<Member>(1); }, [] { return zenoh_ns_per_message(rounds); }, 5),
               speedup(">=2"));
    }
}

// Each frame is sent once every reader has the one before, as from a camera that they keep up with.
template <typename End> double cpu_per_frame() {
    constexpr size_t readers = 4, warm_up = 4, frames = 30;
    const std::string frame(6 << 20, 'x');
    const Gate received;
    const auto cpu_of = [&](const std::function<void()> &step) {
        for (size_t n = 0; n < warm_up; ++n) step();
        const double start = cpu_ns();
        for (size_t n = 0; n < frames; ++n) step();
        return cpu_ns() - start;
    };
    double total = 0;
    const auto write = [&](const End &end) {
        total = cpu_of([&] {
            end.publish_to_each();
            received.pass(readers);
        });
    };
    const auto read = [&](const End &end) {
        return cpu_of([&] {
            require_count(end.receive(), frame.size(), "bytes received");
            received.open();
        });
    };
    for (const double reader : fan_out<End>(readers, {"frames"}, frame, write, read)) total += reader;
    return total / frames;
}

void frames() {
    report("bus.frames", "CPU of all processes for a 6 MiB frame to 4 readers", zeromq_ipc,
           compare(cpu_per_frame<Member>, cpu_per_frame<ZeroMqEnd>, 3), relative_cost("<=0.2"));
}

// Both processes wait in a blocking receive.
template <typename End> double median_round_trip() {
    const Place place;
    const Gate here, there;
    const auto meet = [](End &end, const Gate &own, const Gate &other) {
        end.prepare(payload);
        own.open();
        other.pass();
        end.await_readers(1);
    };
    Process echo([&] {
        End end(place, {"ping"}, {"pong"});
        meet(end, there, here);
        for (size_t trip = 0; trip < round_trips; ++trip) {
            require_count(end.receive(), payload.size(), "bytes received");
            end.publish_to_each();
        }
        return std::vector<double>{};
    });
    End end(place, {"pong"}, {"ping"});
    meet(end, here, there);
    const double median = median_time_of([&] {
        end.publish_to_each();
        require_count(end.receive(), payload.size(), "bytes received");
    });
    echo.join();
    return median;
}

double iceoryx2_round_trip() {
    const char *program = std::getenv("ICEORYX2_PEER");
    require(program != nullptr, "ICEORYX2_PEER does not name the program of benches/iceoryx2");
    const std::unique_ptr<FILE, int (*)(FILE *)> output(popen(program, "r"), pclose);
    double median = 0;
    require(output != nullptr && std::fscanf(output.get(), "%lf", &median) == 1, "the iceoryx2 peer failed");
    return median;
}

void latency() {
    const char *what = "round trip between two processes, median";
    if (wanted("bus.round-trip.zeromq")) {
        report("bus.round-trip.zeromq", what, zeromq_ipc,
               compare(median_round_trip<Member>, median_round_trip<ZeroMqEnd>, 5), speedup(">=10"));
    }
    if (wanted("bus.round-trip.zenoh")) {
        report("bus.round-trip.zenoh", what, "Zenoh", compare(median_round_trip<Member>, zenoh_median_round_trip, 5),
               speedup(">=2"));
    }
    if (wanted("bus.round-trip.iceoryx2")) {
        report("bus.round-trip.iceoryx2", what, "iceoryx2, busy-waiting",
               compare(median_round_trip<Member>, iceoryx2_round_trip, 7), relative_cost("<=3"));
    }
}

// Each of the others holds 1,000 channels of its own.
void unwanted() {
    constexpr size_t others = 15;
    const Place place;
    const Gate subscribed, finished;
    std::list<Process> processes;
    for (size_t n = 0; n < others; ++n) {
        processes.emplace_back([&] {
            const Member member(place, numbered("member." + std::to_string(n) + ".", 1000), {});
            subscribed.open();
            finished.pass();
            return std::vector<double>{};
        });
    }
    subscribed.pass(others);
    const Broker member(place.url()), embedded;
    require_count(checked(pubsub_broker_members(member.get())), others + 1, "members");
    const auto cost = [](const Broker &broker) {
        size_t deliveries = 0, reached = 0;
        const Client client(broker, &deliveries);
        client.apply_to_each(pubsub_subscribe, channels);
        checked(pubsub_flush(broker.get(), -1, nullptr, 0));
        const double ns = ns_per_operation(channels.size(), [&] { reached += broker.publish_to_each(channels); });
        require(reached > 0 && deliveries == reached, "a callback was missed");
        return ns;
    };
    report("bus.unwanted", "a publish to one callback that none of 15 other members wants", "an embedded broker",
           compare([&] { return cost(member); }, [&] { return cost(embedded); }), relative_cost("<=1.5"));
    finished.open(others);
    for (Process &process : processes) process.join();
}

double resident_bytes() {
    double size = 0, resident = 0;
    std::ifstream("/proc/self/statm") >> size >> resident;
    return resident * sysconf(_SC_PAGESIZE);
}

// How often a thread of this process is woken in two seconds, but for this one at their end.
double wake_ups() {
    const auto sleeps = [] {
        rusage usage;
        getrusage(RUSAGE_SELF, &usage);
        return usage.ru_nvcsw;
    };
    const long before = sleeps();
    std::this_thread::sleep_for(std::chrono::seconds(2));
    return sleeps() - before - 1;
}

void idle() {
    constexpr size_t members = 64;
    const Place place;
    const Gate joined, settled, measured, finished;
    const auto measure = [&](const std::string &url) {
        const Broker broker(url);
        const Client mailbox(broker, mailbox_options(PUBSUB_OVERFLOW_BLOCK));
        mailbox.apply(pubsub_subscribe, "news");
        joined.open();
        settled.pass();
        const std::vector<double> results{wake_ups(), resident_bytes(), double(pubsub_broker_members(broker.get()))};
        measured.open();
        finished.pass();
        return results;
    };
    Process embedded([&] { return measure("memory://"); });
    joined.pass();
    std::list<Process> processes;
    for (size_t n = 0; n < members; ++n) {
        processes.emplace_back([&] { return measure(place.url()); });
        joined.pass();
    }
    std::this_thread::sleep_for(std::chrono::seconds(1));
    settled.open(members + 1);
    measured.pass(members + 1);
    finished.open(members + 1);
    double woken = 0, largest = 0;
    for (Process &process : processes) {
        const std::vector<double> results = process.join();
        require_count(results.at(2), members, "members");
        woken += results[0];
        largest = std::max(largest, results[1]);
    }
    require_count(woken, 0, "wake-ups of idle members");
    report("bus.idle", "memory of each of 64 idle members beyond an embedded broker's, with no wake-up in 2 s",
           "the allowance", {largest - embedded.join().at(1), 4 << 20}, relative_cost("<=1"), Unit::bytes);
}

} // namespace

Benchmarks bus_benchmarks() {
    return {{"bus.stream", streams}, {"bus.round-trip", latency}, {"bus.frames", frames},
            {"bus.unwanted", unwanted}, {"bus.idle", idle}};
}

} // namespace bench
