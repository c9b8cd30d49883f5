// pubsub.hpp with -fno-exceptions and -fno-rtti: each error is a value.
#include <pubsub.hpp>

#include "../c/child.h"

#if defined(__cpp_exceptions) || defined(__cpp_rtti)
#error "this test is for a build without exceptions and RTTI"
#endif

using namespace std::chrono_literals;
using pubsub::Broker, pubsub::Error, pubsub::Message;

static void ignore(const Message &) {}

TEST(what_succeeds_holds_its_value) {
    Broker broker = *Broker::connect("memory://");
    std::string seen;
    pubsub::Client client = broker.psubscribe("n*", [&](const Message &m) { seen = m.data(); }).value();
    auto mailbox = broker.mailbox();
    CHECK(mailbox && mailbox.code() == 0 && *mailbox->subscribe("news") == 1);
    CHECK(*broker.publish("news", "1") == 2 && seen == "1" && mailbox->receive()->data() == "1");
    CHECK(broker.publish("nobody", "") && *broker.publish("else", "") == 0);
    CHECK(broker.flush(1s) && *broker.status() == pubsub::Status::embedded && broker.totals()->clients == 2);
    CHECK(*broker.channels() == std::vector<std::string>{"news"} && client.patterns()->size() == 1);
    CHECK(broker.listen("0")->port().value() > 0);
}

TEST(what_fails_holds_its_code_and_its_cause) {
    Broker broker;
    auto token = std::make_shared<int>();
    const auto client = broker.path_subscribe("a[", [token](const Message &) {});
    CHECK(!client && client.code() == PUBSUB_ERR_PATTERN_UNCLOSED_CLASS && token.use_count() == 1);
    CHECK_TEXT(client.what(), pubsub_strerror(client.code()));
    const auto server = broker.listen("nowhere");
    CHECK(server.code() == PUBSUB_ERR_ADDRESS && strstr(server.what(), "nowhere"));
    CHECK(strstr(Broker::connect(std::string("memory://\0", 10)).what(), "NUL"));
    CHECK_EQ(Broker::attach(nullptr).code(), PUBSUB_ERR_INVALID);
    CHECK_EQ(broker.publish(std::string(PUBSUB_MAX_CHANNEL_LEN + 1, 'a'), "").code(), PUBSUB_ERR_CHANNEL_TOO_LONG);
    pubsub::MailboxOptions no_room;
    no_room.max_bytes = 0;
    CHECK_EQ(broker.client(ignore, no_room).code(), PUBSUB_ERR_INVALID);
    CHECK_EQ(broker.topic<int>("n").mailbox(no_room).code(), PUBSUB_ERR_INVALID);
    const Broker moved = std::move(broker);
    CHECK(broker.flush(1s).code() == PUBSUB_ERR_INVALID && broker.on_error({}).code() == PUBSUB_ERR_INVALID);
}

TEST(a_receive_tells_a_timeout_from_the_end) {
    Broker broker;
    auto plain = broker.mailbox().value();
    auto typed = broker.topic<int>("n").mailbox().value();
    CHECK(plain.try_receive().code() == PUBSUB_ERR_TIMEOUT && typed.receive_for(1ms).code() == PUBSUB_ERR_TIMEOUT);
    CHECK(plain.receive_batch_for(4, 0s)->empty());
    CHECK(*broker.topic<int>("n").publish(7) == 1 && *typed.try_receive() == 7);
    broker = Broker();
    CHECK(plain.try_receive().code() == PUBSUB_ERR_CLOSED && typed.receive().code() == PUBSUB_ERR_CLOSED);
    CHECK_EQ(plain.receive_batch(4).code(), PUBSUB_ERR_CLOSED);
}

TEST(a_callback_reports_its_failure_to_the_hook) {
    Broker broker;
    std::string heard;
    CHECK(broker.on_error([&](const Error &error, const Message *m) { heard = error.what() + std::string(m->data()); }));
    auto client = broker.subscribe("news", [](const Message &m) { m.report_error("cannot handle "); });
    CHECK(broker.publish("news", "this") && heard == "cannot handle this");
}

TEST(using_the_value_of_a_failure_aborts_with_the_cause) {
    char text[256];
    const int status = in_child_with_stderr([] { Broker().listen("nowhere")->close(); }, text, sizeof text);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT && strstr(text, "nowhere"));
}
