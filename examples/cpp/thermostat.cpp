// An object that owns its subscription, an error hook, and a mailbox with a timeout.
#include <chrono>
#include <iostream>
#include <pubsub.hpp>
#include <string>

class Thermostat {
public:
    Thermostat(pubsub::Broker &broker, int limit)
        : broker_(broker), limit_(limit),
          client_(broker.path_subscribe("sensors/*/temp", [this](const pubsub::Message &m) { check(m); })) {}

private:
    void check(const pubsub::Message &reading) {
        if (std::stoi(std::string(reading.data())) > limit_) broker_.publish("alarms", reading.channel());
    }

    pubsub::Broker &broker_;
    int limit_;
    pubsub::Client client_; // last, so it is destroyed first: no callback outlives the other members
};

int main() {
    using namespace std::chrono_literals;

    pubsub::Broker broker;
    broker.on_error([](const pubsub::Error &, const pubsub::Message *message) {
        if (message) std::cout << "could not handle \"" << message->data() << "\"\n";
    });
    pubsub::Mailbox alarms = broker.mailbox();
    alarms.subscribe("alarms");

    {
        Thermostat thermostat(broker, 25);
        broker.publish("sensors/cellar/temp", "12");
        broker.publish("sensors/porch/temp", "chilly"); // std::stoi throws
        broker.publish("sensors/attic/temp", "31");
    }
    broker.publish("sensors/oven/temp", "220"); // the thermostat is gone

    while (auto alarm = alarms.receive_for(10ms)) std::cout << "too hot: " << alarm->data() << '\n';
}
