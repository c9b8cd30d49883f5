// Measures pubsub-server against a Redis or Valkey server, with one load generator (Linux).
//
//     server PROGRAM [ID-PREFIX...]

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <fstream>
#include <thread>

#include "redis.hpp"

namespace bench {
namespace {

const char *program;

struct Endpoint {
    pid_t pid;
    int port;
};

class OurServer {
public:
    OurServer() {
        int said[2];
        require(pipe(said) == 0, "cannot make a pipe");
        endpoint.pid = fork_child();
        if (endpoint.pid == 0) {
            dup2(said[1], STDOUT_FILENO);
            unsetenv("PUBSUB_PASSWORD");
            execl(program, program, "0", nullptr);
            _exit(EXIT_FAILURE);
        }
        close(said[1]);
        const File output(fdopen(said[0], "r"), std::fclose);
        require(std::fscanf(output.get(), "listening on 127.0.0.1:%d", &endpoint.port) == 1, "ours did not start");
    }
    OurServer(const OurServer &) = delete;
    OurServer &operator=(const OurServer &) = delete;

    ~OurServer() {
        kill(endpoint.pid, SIGKILL);
        waitpid(endpoint.pid, nullptr, 0);
    }

    Endpoint endpoint{};
};

long info(RedisServer &redis, const std::string &field) {
    redis.control().send({"INFO"});
    const std::string text = redis.control().read().at(0);
    return std::stol(text.substr(text.find("\n" + field + ":") + field.size() + 2));
}

Endpoint endpoint_of(RedisServer &redis) {
    return {static_cast<pid_t>(info(redis, "process_id")), static_cast<int>(info(redis, "tcp_port"))};
}

std::string bulk(const std::string &word) { return "$" + std::to_string(word.size()) + "\r\n" + word + "\r\n"; }
std::string integer(size_t number) { return ":" + std::to_string(number) + "\r\n"; }

// Sends and checks bytes that were encoded beforehand, so that the time is the server's.
class Wire {
public:
    explicit Wire(int port) : fd_(socket(AF_INET, SOCK_STREAM, 0)) {
        const sockaddr_in to{AF_INET, htons(static_cast<uint16_t>(port)), {htonl(INADDR_LOOPBACK)}, {}};
        require(connect(fd_, reinterpret_cast<const sockaddr *>(&to), sizeof to) == 0, "cannot connect");
        const int on = 1;
        setsockopt(fd_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    }
    Wire(const Wire &) = delete;
    Wire &operator=(const Wire &) = delete;
    ~Wire() { close(fd_); }

    void send(const std::string &bytes) const {
        require_count(::send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL), bytes.size(), "bytes sent");
    }

    void expect(const std::string &bytes) const {
        static std::string got;
        got.resize(std::max(got.size(), bytes.size()));
        require_count(recv(fd_, got.data(), bytes.size(), MSG_WAITALL), bytes.size(), "bytes received");
        require(got.compare(0, bytes.size(), bytes) == 0, "the server sent something else");
    }

    // `verb` is subscribe or psubscribe. The connection must hold nothing yet.
    void subscribe(const std::string &verb, const Names &names) const {
        std::string commands, answers;
        for (size_t i = 0; i < names.size(); ++i) {
            commands += "*2\r\n" + bulk(verb) + bulk(names[i]);
            answers += "*3\r\n" + bulk(verb) + bulk(names[i]) + integer(i + 1);
        }
        send(commands);
        expect(answers);
    }

private:
    int fd_;
};

// One connection publishes a pipeline, and every reply and message of it is read before the next.
class Load {
public:
    Load(int port, size_t subscribers, size_t patterns) : publisher_(port) {
        const std::string &channel = channels.front();
        while (subscribers_.size() < subscribers) subscribers_.emplace_back(port).subscribe("subscribe", {channel});
        for (size_t first = 0; first < patterns; first += names_per_client) {
            bystanders_.emplace_back(port).subscribe("psubscribe", numbered("sensor.", names_per_client, ".*", first));
        }
        for (size_t i = 0; i < pipeline; ++i) {
            commands_ += "*3\r\n" + bulk("PUBLISH") + bulk(channel) + bulk(payload);
            replies_ += integer(subscribers);
            messages_ += "*3\r\n" + bulk("message") + bulk(channel) + bulk(payload);
        }
    }

    double ns_per_publish() const {
        return ns_per_operation(pipeline, [&] {
            publisher_.send(commands_);
            publisher_.expect(replies_);
            for (const Wire &subscriber : subscribers_) subscriber.expect(messages_);
        });
    }

private:
    static constexpr size_t pipeline = 1000;

    Wire publisher_;
    std::deque<Wire> subscribers_, bystanders_;
    std::string commands_, replies_, messages_;
};

Benchmark publishing(const std::string &id, size_t subscribers, size_t patterns, const char *bound) {
    return {id, [=] {
                RedisServer redis;
                const OurServer server;
                const Load ours(server.endpoint.port, subscribers, patterns);
                const Load peer(endpoint_of(redis).port, subscribers, patterns);
                const Pair costs = compare([&] { return ours.ns_per_publish(); }, [&] { return peer.ns_per_publish(); });
                std::string what = "pipelined PUBLISH over TCP, fan-out " + grouped(subscribers);
                if (patterns > 0) what += ", " + grouped(patterns) + " patterns that do not match";
                report(id, what, redis.name(), costs, speedup(bound));
            }};
}

// The heap and the stacks, without the program's own pages.
double resident_bytes(pid_t pid) {
    std::ifstream status("/proc/" + std::to_string(pid) + "/status");
    for (std::string word; status >> word && word != "RssAnon:";) continue;
    double kibibytes = 0;
    require(static_cast<bool>(status >> kibibytes), "cannot read the resident size");
    return kibibytes * 1024;
}

void idle_subscribers() {
    constexpr size_t count = 5000;
    RedisServer redis;
    const OurServer server;
    const Endpoint ours = server.endpoint, peer = endpoint_of(redis);
    const double ours_before = resident_bytes(ours.pid), peer_before = resident_bytes(peer.pid);
    const long used_before = info(redis, "used_memory");

    std::deque<Wire> subscribers;
    for (const std::string &channel : numbered("channel.", count)) {
        for (const Endpoint &to : {ours, peer}) subscribers.emplace_back(to.port).subscribe("subscribe", {channel});
    }
    // Redis shrinks an idle connection's buffers over several seconds. It is charged the lower of
    // what the system and its own allocator then say.
    std::this_thread::sleep_for(std::chrono::seconds(12));
    const double peer_growth =
        std::min<double>(resident_bytes(peer.pid) - peer_before, info(redis, "used_memory") - used_before);
    report("server.idle", "memory for each of " + grouped(count) + " idle TCP subscribers", redis.name(),
           {(resident_bytes(ours.pid) - ours_before) / count, peer_growth / count}, relative_cost("<=1"), Unit::bytes);
}

} // namespace
} // namespace bench

int main(int argc, char **argv) try {
    using namespace bench;
    require(argc >= 2, "usage: server PROGRAM [ID-PREFIX...]");
    program = argv[1];
    const Benchmarks all = {
        publishing("server.publish.1", 1, 0, ">=1"),
        publishing("server.publish.50", 50, 0, ">=1"),
        publishing("server.patterns.1", 1, scaled(10000), ">=100"),
        publishing("server.patterns.50", 50, scaled(10000), ">=100"),
        {"server.idle", idle_subscribers},
    };
    return run(all, {argv + 2, argv + argc}) ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
}
