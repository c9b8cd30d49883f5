// A connected broker, against redis-benchmark on the same server.

#include <atomic>
#include <thread>

#include "redis.hpp"

namespace bench {
namespace {

constexpr size_t messages = 400'000;
// About 20 MiB, well inside the link's buffer.
constexpr size_t messages_per_flush = 200'000;

class Link {
public:
    explicit Link(const RedisServer &server) {
        const std::string url = "redis://127.0.0.1:" + std::to_string(server.port());
        require(pubsub_broker_connect(url.c_str(), nullptr, &broker_, error_, sizeof error_) == 0, error_);
    }
    Link(const Link &) = delete;
    Link &operator=(const Link &) = delete;
    ~Link() { pubsub_broker_free(broker_); }

    pubsub_broker *get() const { return broker_; }

    // Returns once the server has acknowledged them all.
    void publish(size_t count) {
        const std::string &channel = channels[0];
        for (size_t sent = 1; sent <= count; ++sent) {
            checked(pubsub_publish(broker_, channel.data(), channel.size(), payload.data(), payload.size()));
            if (sent % messages_per_flush == 0 || sent == count) {
                require(pubsub_flush(broker_, -1, error_, sizeof error_) == 0, error_);
            }
        }
    }

private:
    pubsub_broker *broker_ = nullptr;
    char error_[256] = "";
};

// Checks, by the server's own count, that `work` made all its publishes.
double counted(RedisServer &server, const std::function<double()> &work) {
    server.control().send({"CONFIG", "RESETSTAT"});
    server.control().read();
    const double cost = work();
    server.control().send({"INFO", "commandstats"});
    const std::string stats = server.control().read().at(0), key = "cmdstat_publish:calls=";
    require(stats.find(key) != std::string::npos, "the server saw no publish");
    require(std::stoul(stats.substr(stats.find(key) + key.size())) >= messages, "the server saw too few publishes");
    return cost;
}

// Four connections keep the server busy while each waits for its replies, which one cannot.
double redis_benchmark_cost(const RedisServer &server) {
    const std::string command = "redis-benchmark -h 127.0.0.1 -p " + std::to_string(server.port()) + " -c 4 -P 1000 -n " +
                                std::to_string(messages) + " --csv PUBLISH " + channels[0] + " " + payload;
    const File output(popen(command.c_str(), "r"), pclose);
    require(output != nullptr, "cannot run redis-benchmark");
    double per_second = 0;
    for (char line[512]; std::fgets(line, sizeof line, output.get());) {
        std::sscanf(line, "\"PUBLISH%*[^\"]\",\"%lf", &per_second);
    }
    require(per_second > 0, "this figure needs redis-benchmark on PATH");
    return 1e9 / per_second;
}

Pair against_redis_benchmark(RedisServer &server, const std::function<void()> &ours) {
    const auto timed = [&] {
        const auto start = Clock::now();
        ours();
        return ns_since(start) / messages;
    };
    return compare([&] { return counted(server, timed); },
                   [&] { return counted(server, [&] { return redis_benchmark_cost(server); }); }, 7);
}

void publishing() {
    RedisServer server;
    Link link(server);
    report("link.publish", "Publish 64 B through a server, until flush returns", "redis-benchmark -c 4 -P 1000",
           against_redis_benchmark(server, [&] { link.publish(messages); }), speedup(">=1"));
}

void echo() {
    RedisServer server;
    Link link(server);
    std::atomic<size_t> heard{0};
    const auto hear = [](const pubsub_message *, void *counter) { ++*static_cast<std::atomic<size_t> *>(counter); };
    const auto publish_and_hear = [&] {
        pubsub_client *client = nullptr;
        checked(pubsub_client_new(link.get(), hear, &heard, nullptr, &client));
        checked(pubsub_subscribe(client, channels[0].data(), channels[0].size()));
        heard = 0;
        link.publish(messages);
        while (heard < messages) {
            require(pubsub_client_dropped(client) == 0, "the callback fell behind");
            std::this_thread::yield();
        }
        pubsub_client_free(client);
        require(pubsub_flush(link.get(), -1, nullptr, 0) == 0, "cannot unsubscribe");
    };
    report("link.echo", "Publish 64 B through a server, and receive it in a callback",
           "redis-benchmark -c 4 -P 1000, no subscriber", against_redis_benchmark(server, publish_and_hear), speedup());
}

} // namespace

Benchmarks link_benchmarks() { return {{"link.publish", publishing}, {"link.echo", echo}}; }

} // namespace bench
