// The rows of main.py, through the C interface.
#include <pubsub.h>
#include <semaphore.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <iostream>
#include <map>
#include <random>
#include <string>
#include <vector>

namespace {

using Burst = std::function<size_t()>;
using Clock = std::chrono::steady_clock;
using Subscribe = int64_t (*)(pubsub_client *, const char *, size_t);

constexpr int wait_ms = 5000;
const std::string channel = "orders.eu-west.created";

#define BYTES(text) (text).data(), (text).size()
#define NO_TEXT nullptr, 0

size_t ok(int64_t result) {
    if (result < 0) throw std::runtime_error(pubsub_strerror(result));
    return static_cast<size_t>(result);
}

std::vector<std::string> names(size_t count, const std::string &end = "") {
    std::vector<std::string> all;
    for (size_t i = 0; i < count; i++) all.push_back("user." + std::to_string(i * i * 7919) + ".inbox" + end);
    return all;
}

struct Cell {
    std::string url, data;
    size_t count = 0;
    pubsub_broker *near = nullptr, *far = nullptr;
    std::vector<std::function<void()>> cleanups;
    std::atomic<size_t> heard{0};
    sem_t all_heard;

    Cell() { sem_init(&all_heard, 0, 0); }
    ~Cell() {
        for (; !cleanups.empty(); cleanups.pop_back()) cleanups.back()();
    }

    template <class T, class Free> T *own(T *object, Free free) {
        cleanups.push_back([=] { free(object); });
        return object;
    }

    pubsub_broker *connect() const {
        pubsub_broker *broker;
        ok(pubsub_broker_connect(url.c_str(), nullptr, &broker, NO_TEXT));
        return broker;
    }

    static void hear(const pubsub_message *message, void *user_data) {
        Cell &cell = *static_cast<Cell *>(user_data);
        if (message->data_len == cell.data.size() && ++cell.heard == cell.count) sem_post(&cell.all_heard);
    }

    size_t wait_for_all() {
        sem_wait(&all_heard);
        return heard.exchange(0);
    }

    pubsub_client *new_client(bool is_mailbox, const std::string &group = "") {
        pubsub_mailbox_options options = PUBSUB_MAILBOX_OPTIONS_INIT;
        if (!group.empty()) options.group = group.data(), options.group_len = group.size();
        pubsub_client *made;
        ok(is_mailbox ? pubsub_mailbox_new(far, &options, &made)
                      : pubsub_client_new_with_options(far, &options, hear, this, nullptr, &made));
        return made;
    }

    pubsub_client *subscribed(bool is_mailbox, bool to_pattern = false, const std::string &group = "") {
        pubsub_client *client = own(new_client(is_mailbox, group), pubsub_client_free);
        ok(to_pattern ? pubsub_psubscribe(client, "user.*", 6) : pubsub_subscribe(client, BYTES(channel)));
        ok(pubsub_client_flush(client, wait_ms, NO_TEXT));
        return client;
    }

    // Adds up `count` calls.
    template <class Call> size_t sum(Call call) const {
        size_t total = 0;
        for (size_t i = 0; i < count; i++) total += call(i);
        return total;
    }
    template <class Call> Burst each(Call call) const {
        return [this, call] { return sum([&](size_t) { return call(); }); };
    }

    size_t publish(const std::string &to = channel) const { return ok(pubsub_publish(near, BYTES(to), BYTES(data))); }
    size_t publish_all() const { return sum([&](size_t) { return publish(); }); }
    void flush(pubsub_broker *broker) const { ok(pubsub_flush(broker, wait_ms, NO_TEXT)); }

    size_t check(pubsub_message *message) const {
        const bool is_whole = message->data_len == data.size();
        pubsub_message_free(message);
        return is_whole;
    }

    size_t receive(pubsub_client *mailbox) const {
        pubsub_message *message;
        ok(pubsub_receive(mailbox, wait_ms, &message));
        return check(message);
    }
    size_t receive_all(pubsub_client *mailbox) const { return sum([&](size_t) { return receive(mailbox); }); }

    size_t poll_all(pubsub_client *mailbox) const {
        struct Seen { size_t size, whole; } seen{data.size(), 0};
        const auto look = [](const pubsub_message *message, void *user_data) {
            Seen &seen = *static_cast<Seen *>(user_data);
            seen.whole += message->data_len == seen.size;
        };
        for (size_t taken = 0; taken < count;) taken += ok(pubsub_poll(mailbox, wait_ms, look, &seen, 256));
        return seen.whole;
    }

    void serve() {
        const auto echo = [](const pubsub_message *request, pubsub_reply *reply, void *) {
            pubsub_reply_send(reply, request->data, request->data_len);
        };
        pubsub_service *service;
        ok(pubsub_serve(far, BYTES(channel), nullptr, echo, nullptr, nullptr, &service, NO_TEXT));
        own(service, pubsub_service_free);
        flush(far);
    }

    pubsub_stream *stream(pubsub_broker *broker, const std::string &name = channel, size_t entries = 0) {
        pubsub_stream *made;
        ok(pubsub_stream_new(broker, BYTES(name), nullptr, &made));
        own(made, pubsub_stream_free);
        while (entries--) append(made);
        return own(made, [](pubsub_stream *stream) { ok(pubsub_stream_delete(stream, NO_TEXT)); });
    }

    size_t append(pubsub_stream *stream) const {
        char position[PUBSUB_POSITION_SIZE] = "";
        ok(pubsub_stream_publish(stream, BYTES(data), position, NO_TEXT));
        return *position != 0;
    }

    pubsub_presence *room(pubsub_broker *broker) {
        pubsub_presence *made;
        ok(pubsub_presence_new(broker, BYTES(channel), &made, NO_TEXT));
        return own(made, pubsub_presence_free);
    }

    std::vector<pubsub_joined *> join_all(pubsub_presence *room) const {
        std::vector<pubsub_joined *> all(count);
        for (auto &joined : all) ok(pubsub_presence_join(room, "ann", 3, BYTES(data), &joined, NO_TEXT));
        return all;
    }
};

int skip_name(const char *, size_t, void *) { return 0; }
void skip_message(const pubsub_message *, void *) {}
void skip_entry(const char *, const void *, size_t, void *) {}

size_t list(pubsub_presence *room) {
    return ok(pubsub_presence_list(room, [](const pubsub_presence_entry *, void *) { return 0; }, nullptr, NO_TEXT));
}

Burst through_pattern(Cell &c, bool is_mailbox) {
    return [&c, is_mailbox, client = c.subscribed(is_mailbox, true), all = names(100)] {
        c.sum([&](size_t i) { return c.publish(all[i % 100]); });
        return is_mailbox ? c.receive_all(client) : c.wait_for_all();
    };
}

Burst subscriptions(Cell &c, Subscribe add, Subscribe remove, const char *end) {
    return [&c, add, remove, client = c.own(c.new_client(false), pubsub_client_free), all = names(c.count, end)] {
        size_t most = 0, left = 0;
        for (auto &name : all) most = ok(add(client, BYTES(name)));
        c.flush(c.far);
        for (auto &name : all) left = ok(remove(client, BYTES(name)));
        c.flush(c.far);
        return most - left;
    };
}

Burst clients(Cell &c, bool is_mailbox) {
    return [&c, is_mailbox, all = names(c.count)] {
        std::vector<pubsub_client *> made(c.count);
        const size_t done = c.sum([&](size_t i) {
            return ok(pubsub_subscribe(made[i] = c.new_client(is_mailbox), BYTES(all[i])));
        });
        c.flush(c.far);
        for (auto client : made) pubsub_client_free(client);
        c.flush(c.far);
        return done;
    };
}

void subscribe_to_many(Cell &c) {
    pubsub_client *client = c.own(c.new_client(false), pubsub_client_free);
    for (auto &name : names(c.count)) ok(pubsub_subscribe(client, BYTES(name)));
    c.flush(c.far);
}

const std::map<std::string, Burst (*)(Cell &)> rows = {
    {"callback", [](Cell &c) -> Burst {
         c.subscribed(false);
         return [&c] { return c.publish_all(), c.wait_for_all(); };
     }},
    {"callback.pattern", [](Cell &c) { return through_pattern(c, false); }},
    {"receive", [](Cell &c) -> Burst {
         return [&c, mailbox = c.subscribed(true)] { return c.publish_all(), c.receive_all(mailbox); };
     }},
    {"receive.pattern", [](Cell &c) { return through_pattern(c, true); }},
    {"batch", [](Cell &c) -> Burst {
         return [&c, mailbox = c.subscribed(true)] {
             c.publish_all();
             size_t whole = 0;
             for (pubsub_message *batch[256]; whole < c.count;) {
                 const size_t taken = ok(pubsub_receive_batch(mailbox, wait_ms, batch, 256));
                 for (size_t i = 0; i < taken; i++) whole += c.check(batch[i]);
             }
             return whole;
         };
     }},
    {"poll", [](Cell &c) -> Burst {
         return [&c, mailbox = c.subscribed(true)] { return c.publish_all(), c.poll_all(mailbox); };
     }},
    {"publisher", [](Cell &c) -> Burst {
         pubsub_publisher *handle;
         ok(pubsub_publisher_new(c.near, nullptr, &handle));
         return [&c, handle = c.own(handle, pubsub_publisher_free), mailbox = c.subscribed(true)] {
             c.sum([&](size_t) { return ok(pubsub_publisher_publish(handle, BYTES(channel), BYTES(c.data))); });
             return c.poll_all(mailbox);
         };
     }},
    {"parts", [](Cell &c) -> Burst {
         return [&c, mailbox = c.subscribed(true), half = c.data.size() / 2] {
             const pubsub_part parts[] = {{c.data.data(), half}, {c.data.data() + half, half}};
             c.sum([&](size_t) { return ok(pubsub_publish_parts(c.near, BYTES(channel), parts, 2)); });
             return c.receive_all(mailbox);
         };
     }},
    {"loan", [](Cell &c) -> Burst {
         return [&c, mailbox = c.subscribed(true)] {
             c.sum([&](size_t) {
                 pubsub_loan *loan;
                 ok(pubsub_loan_new(c.near, c.data.size(), &loan));
                 c.data.copy(static_cast<char *>(pubsub_loan_data(loan)), c.data.size());
                 return ok(pubsub_loan_publish(loan, BYTES(channel), c.data.size()));
             });
             return c.receive_all(mailbox);
         };
     }},
    {"unheard", [](Cell &c) -> Burst {
         return [&c] {
             const size_t receivers = c.publish_all();
             return c.flush(c.near), c.count - receivers;
         };
     }},
    {"group", [](Cell &c) -> Burst {
         c.subscribed(false, false, "workers"), c.subscribed(false, false, "workers");
         return [&c] { return c.publish_all(), c.wait_for_all(); };
     }},
    {"confirmed", [](Cell &c) {
         return c.each([&c, mailbox = c.subscribed(true)] {
             return ok(pubsub_publish_confirmed(c.near, BYTES(channel), BYTES(c.data), wait_ms, NO_TEXT)) *
                    c.receive(mailbox);
         });
     }},
    {"flush", [](Cell &c) {
         return c.each([&c, mailbox = c.subscribed(true)] { return c.publish(), c.flush(c.near), c.receive(mailbox); });
     }},
    {"request", [](Cell &c) {
         c.serve();
         return c.each([&c] {
             pubsub_message *reply;
             ok(pubsub_request(c.near, BYTES(channel), BYTES(c.data), wait_ms, &reply, NO_TEXT));
             return c.check(reply);
         });
     }},
    {"gather", [](Cell &c) {
         c.serve(), c.serve();
         return c.each([&c] {
             return pubsub_gather(c.near, BYTES(channel), BYTES(c.data), wait_ms, skip_message, nullptr, NO_TEXT) == 2;
         });
     }},
    {"stream.publish", [](Cell &c) { return c.each([&c, stream = c.stream(c.near)] { return c.append(stream); }); }},
    {"stream.receive", [](Cell &c) -> Burst {
         pubsub_stream_mailbox *mailbox;
         ok(pubsub_stream_mailbox_new(c.stream(c.far), nullptr, &mailbox, NO_TEXT));
         return [&c, stream = c.stream(c.near), mailbox = c.own(mailbox, pubsub_stream_mailbox_free)] {
             c.sum([&](size_t) { return c.append(stream); });
             return c.sum([&](size_t) {
                 return ok(pubsub_stream_poll(mailbox, wait_ms, skip_entry, nullptr, nullptr, 1, NO_TEXT));
             });
         };
     }},
    {"stream.read", [](Cell &c) -> Burst {
         return [&c, stream = c.stream(c.near, channel, c.count)] {
             return ok(pubsub_stream_read(stream, nullptr, skip_entry, nullptr, nullptr, c.count, NO_TEXT));
         };
     }},
    {"stream.last", [](Cell &c) {
         return c.each([stream = c.stream(c.near, channel, c.count)] {
             return ok(pubsub_stream_last(stream, skip_entry, nullptr, NO_TEXT));
         });
     }},
    {"streams", [](Cell &c) -> Burst {
         for (auto &name : names(c.count)) c.stream(c.near, name, 1);
         return [&c] { return ok(pubsub_streams(c.far, "user.*", 6, skip_name, nullptr, NO_TEXT)); };
     }},
    {"subscribe", [](Cell &c) { return subscriptions(c, pubsub_subscribe, pubsub_unsubscribe, ""); }},
    {"psubscribe", [](Cell &c) { return subscriptions(c, pubsub_psubscribe, pubsub_punsubscribe, ".*"); }},
    {"path_subscribe", [](Cell &c) { return subscriptions(c, pubsub_path_subscribe, pubsub_path_unsubscribe, "/**"); }},
    {"client", [](Cell &c) { return clients(c, false); }},
    {"mailbox", [](Cell &c) { return clients(c, true); }},
    {"numsub", [](Cell &c) -> Burst {
         subscribe_to_many(c);
         return [&c, all = names(c.count)] {
             return c.sum([&](size_t i) { return ok(pubsub_numsub(c.far, BYTES(all[i]))); });
         };
     }},
    {"channels", [](Cell &c) -> Burst {
         subscribe_to_many(c);
         return [&c] { return ok(pubsub_channels(c.far, "user.*", 6, skip_name, nullptr)); };
     }},
    {"totals", [](Cell &c) {
         subscribe_to_many(c);
         return c.each([&c] {
             pubsub_totals totals = PUBSUB_TOTALS_INIT;
             return ok(pubsub_broker_totals(c.far, &totals)), totals.channels == c.count;
         });
     }},
    {"presence.join", [](Cell &c) -> Burst {
         return [&c, room = c.room(c.near)] {
             const auto all = c.join_all(room);
             const size_t present = list(room);
             for (auto joined : all) pubsub_joined_free(joined);
             return present - list(room);
         };
     }},
    {"presence.update", [](Cell &c) -> Burst {
         pubsub_presence *room = c.room(c.near);
         const auto all = c.join_all(room);
         for (auto joined : all) c.own(joined, pubsub_joined_free);
         return [&c, room, all] {
             c.data[0] ^= 1;
             for (auto joined : all) ok(pubsub_joined_update(joined, BYTES(c.data), NO_TEXT));
             return list(room);
         };
     }},
    {"presence.list", [](Cell &c) -> Burst {
         pubsub_presence *room = c.room(c.near);
         for (auto joined : c.join_all(room)) c.own(joined, pubsub_joined_free);
         ok(pubsub_presence_flush(room, wait_ms, NO_TEXT));
         return [room = c.room(c.far)] { return list(room); };
     }},
    {"connect", [](Cell &c) {
         return c.each([&c] {
             pubsub_broker *broker = c.connect();
             const bool is_up = pubsub_broker_status(broker) != PUBSUB_STATUS_DISCONNECTED;
             return pubsub_broker_free(broker), is_up;
         });
     }},
    {"peers", [](Cell &c) {
         return c.each([&c] {
             char *json;
             ok(pubsub_peers(c.near, wait_ms, &json, NO_TEXT));
             const bool is_list = *json == '[';
             return pubsub_peers_free(json), is_list;
         });
     }},
};

// The median of the bursts of 12 ms, after one to warm up.
double measure(const Burst &burst, size_t count, unsigned pause_us) {
    std::vector<double> costs;
    for (auto end = Clock::now() + std::chrono::milliseconds(12); costs.size() < 2 || Clock::now() < end;) {
        if (pause_us) usleep(pause_us);
        const auto start = Clock::now();
        if (burst() != count) throw std::runtime_error("the work was not done");
        costs.push_back(std::chrono::duration<double, std::nano>(Clock::now() - start).count() / count);
    }
    std::sort(costs.begin() + 1, costs.end());
    return costs[(costs.size() + 1) / 2];
}

std::string answer(const std::string &row, const std::string &url, size_t size, size_t count, unsigned pause_us) {
    if (!rows.count(row)) return "-";
    Cell cell;
    cell.url = url, cell.count = count;
    std::generate_n(std::back_inserter(cell.data), size, std::minstd_rand());
    cell.near = cell.own(cell.connect(), pubsub_broker_free);
    cell.far = cell.own(cell.connect(), pubsub_broker_free);
    return std::to_string(measure(rows.at(row)(cell), count, pause_us));
}

} // namespace

int main() {
    std::string row, url;
    for (size_t size, count, pause_us; std::cin >> row >> url >> size >> count >> pause_us;) {
        std::cout << answer(row, url, size, count, pause_us) << std::endl;
    }
}
