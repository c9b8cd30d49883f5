// Destructors that run while other threads publish, inside callbacks, and as threads end.
#include <atomic>
#include <mutex>
#include <pubsub.hpp>
#include <thread>

#include "../c/harness.h"

using pubsub::Broker, pubsub::Client, pubsub::Message;

template <class Condition> static void wait_until(Condition condition) {
    while (!condition()) usleep(50);
}

struct Widget {
    explicit Widget(Broker &broker) : client(broker.client([this](const Message &) { on_message(); })) {
        client.subscribe("news");
    }

    void on_message() {
        ++calls;
        std::this_thread::yield();
        CHECK(name == std::string(100, 'w'));
        CHECK_EQ(client.dropped(), 0); // its own client is usable while the destructor waits
    }

    std::string name = std::string(100, 'w');
    std::atomic<int> calls{0};
    Client client;
};

TEST(a_member_client_is_safe_to_destroy_or_replace_while_another_thread_publishes) {
    Broker broker;
    std::atomic<bool> stop{false};
    std::thread publisher([&] {
        while (!stop)
            if (broker.publish("news", "") == 0) std::this_thread::yield();
    });
    for (int i = 0; i < rounds(1000); i++) {
        auto widget = std::make_unique<Widget>(broker);
        wait_until([&] { return widget->calls > 0; });
        if (i % 2) widget->client = Client();
    }
    stop = true;
    publisher.join();
}

TEST(a_lambda_that_destroys_its_own_client_keeps_its_captures_until_it_returns) {
    Broker broker;
    auto token = std::make_shared<int>();
    Client client;
    client = broker.subscribe("news", [&client, token](const Message &) {
        client = Client();
        *token = static_cast<int>(token.use_count());
    });
    CHECK_EQ(broker.publish("news", ""), 1);
    CHECK(*token == 2 && token.use_count() == 1);
    CHECK_EQ(broker.publish("news", ""), 0);
}

TEST(reset_nowait_is_safe_under_a_lock_that_the_callback_takes) {
    Broker broker;
    std::mutex lock;
    auto entered = std::make_shared<std::atomic<bool>>(false);
    Client client = broker.subscribe("news", [&lock, entered](const Message &) {
        *entered = true;
        std::lock_guard<std::mutex> guard(lock);
    });
    lock.lock();
    std::thread publisher([&] { broker.publish("news", ""); });
    wait_until([&] { return entered->load(); });
    client.reset_nowait();
    CHECK(!client && entered.use_count() == 2);
    lock.unlock();
    publisher.join();
    CHECK_EQ(entered.use_count(), 1);
}

struct Farewell {
    ~Farewell() { CHECK_EQ(broker->publish("goodbye", ""), 1); }
    Broker *broker;
    Client client;
};

TEST(a_thread_local_destructor_may_publish_and_free) {
    Broker broker;
    std::string seen;
    Client replier = broker.subscribe("goodbye", [&](const Message &) {
        broker.publish("reply", "");
        seen += "goodbye ";
    });
    // Made before the thread's first call, it is destroyed after the library's thread-locals.
    for (bool made_first : {true, false}) {
        std::thread([&] {
            if (!made_first) broker.publish("unheard", "");
            thread_local Farewell farewell{&broker, {}};
            farewell.client = broker.subscribe("reply", [&](const Message &) { seen += "reply "; });
            broker.publish("unheard", "");
        }).join();
        CHECK_EQ(broker.numsub("reply"), 0);
    }
    CHECK_TEXT(seen.c_str(), "goodbye reply goodbye reply ");
}

TEST(a_callback_may_hold_the_last_reference_to_its_clients_owner) {
    Broker broker;
    auto session = std::make_shared<Client>();
    *session = broker.subscribe("news", [session](const Message &) {});
    Client *client = session.get();
    const std::weak_ptr<Client> watched = std::exchange(session, nullptr);
    CHECK(!watched.expired());
    *client = {};
    CHECK(watched.expired());
}

TEST(reset_says_whether_the_callback_is_over) {
    Broker broker;
    Client own, other = broker.subscribe("other", [](const Message &) {});
    std::vector<bool> finished;
    own = broker.subscribe("news", [&](const Message &) { finished = {other.reset(), own.reset()}; });
    broker.publish("news", "");
    CHECK(finished == std::vector<bool>({true, false}));
    CHECK(!own && !other);
}
