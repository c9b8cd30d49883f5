#include <iostream>
#include <pubsub.hpp>

int main() {
    pubsub::Broker broker;
    auto client = broker.subscribe("news", [](const pubsub::Message &message) {
        std::cout << "libpubsub " << pubsub::version() << " delivered " << message.data() << '\n';
    });
    broker.publish("news", "hello");
}
