// Nothing unwinds through the library.
#include <pubsub.hpp>

#include "../c/child.h"

using pubsub::Broker, pubsub::Client, pubsub::Error, pubsub::Message;

static void fail(const Message &) { throw std::out_of_range("no such sensor"); }

TEST(an_exception_goes_to_the_hook_and_the_fan_out_goes_on) {
    Broker broker;
    std::string seen;
    broker.on_error([&](const Error &error, const Message *message) {
        CHECK_EQ(error.code(), PUBSUB_ERR_CALLBACK);
        seen += std::string(message->data()) + ':' + error.what() + "; ";
    });
    Client first = broker.subscribe("news", fail);
    Client second = broker.subscribe("news", [](const Message &) { throw 42; });
    Client third = broker.subscribe("news", [&](const Message &) { seen += "third"; });
    CHECK_EQ(broker.publish("news", "1"), 3);
    CHECK_TEXT(seen.c_str(), "1:no such sensor; 1:an exception that is not a std::exception; third");
}

TEST(the_hook_can_rethrow_the_original_exception) {
    Broker broker;
    int caught = 0;
    broker.on_error([&](const Error &, const Message *) {
        try {
            std::rethrow_exception(std::current_exception());
        } catch (const std::out_of_range &) {
            caught++;
        }
    });
    Client client = broker.subscribe("news", fail);
    broker.publish("news", "");
    CHECK_EQ(caught, 1);
}

TEST(a_hook_set_from_c_hears_of_an_exception_in_a_queued_message) {
    Broker broker;
    std::string seen;
    auto hook = [](int, const char *text, const pubsub_message *, void *into) {
        *static_cast<std::string *>(into) += text;
    };
    CHECK_EQ(pubsub_broker_on_error(broker.native_handle(), hook, &seen, nullptr), 0);
    Client replier = broker.subscribe("request", [&](const Message &) { broker.publish("reply", ""); });
    Client failing = broker.subscribe("reply", fail);
    broker.publish("request", "");
    CHECK_TEXT(seen.c_str(), "no such sensor");
}

TEST(with_no_hook_or_one_that_throws_the_failure_goes_to_stderr) {
    char text[512];
    auto fail_twice = [] {
        Broker broker;
        Client client = broker.subscribe("news", fail);
        broker.on_error([](const Error &, const Message *) { throw std::runtime_error("bad hook"); });
        CHECK_EQ(broker.publish("news", ""), 1);
        broker.on_error(nullptr);
        CHECK_EQ(broker.publish("news", ""), 1);
    };
    CHECK_EQ(in_child_with_stderr(fail_twice, text, sizeof text), 0);
    const char *second_line = strchr(text, '\n');
    CHECK(strstr(text, "\"bad hook\" on: no such sensor"));
    CHECK(second_line && strstr(second_line, "no such sensor") && !strstr(second_line, "bad hook"));
}

static void throw_from_a_raw_callback() {
    Broker broker;
    pubsub_client *client = nullptr;
    auto callback = [](const pubsub_message *, void *) { throw std::runtime_error("escaping"); };
    pubsub_client_new(broker.native_handle(), callback, nullptr, nullptr, &client);
    pubsub_subscribe(client, "news", 4);
    try {
        broker.publish("news", "");
    } catch (...) {
        _exit(2);
    }
}

TEST(an_exception_that_escapes_a_raw_c_callback_aborts_with_a_message) {
    char text[4096];
    int status = in_child_with_stderr(throw_from_a_raw_callback, text, sizeof text);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    CHECK(strstr(text, "exception"));
}
