// libpubsub for C++17: move-only owners of the handles in pubsub.h. Link with -lpubsub.
//
// A call that fails throws pubsub::Error. Every method may be called from any thread; moving or
// destroying an object must not race another thread's use of that same object.
#ifndef PUBSUB_HPP
#define PUBSUB_HPP

#include <chrono>
#include <cstddef>
#include <cstdio>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "pubsub/client.hpp"
#include "pubsub/network.hpp"

namespace pubsub {

/// The version of the library that is loaded.
inline std::string_view version() noexcept { return pubsub_version(); }

/// A broker's counters: clients, channels, patterns, published, delivered and dropped.
using Totals = pubsub_totals;

/// An owning handle to a broker, which closes with its last handle. Clients may outlive it.
class Broker {
public:
    /// A new, empty broker.
    Broker() : Broker(pubsub_broker_new(), PUBSUB_ERR_SYSTEM) {}
    /// A broker whose messages go through a Redis or Valkey server, or for "memory://" an embedded one.
    static Broker connect(const std::string &url, const ConnectOptions &options = {}) {
        pubsub_connect_options native = detail::default_connect;
        if (!options.ca_file.empty()) native.ca_file = detail::c_string(options.ca_file);
        native.max_buffered_bytes = options.max_buffered_bytes;
        native.timeout_ms = detail::timeout_ms(options.timeout);
        native.heartbeat_ms = detail::timeout_ms(options.heartbeat);
        native.close_timeout_ms = detail::timeout_ms(options.close_timeout);
        pubsub_broker *made = nullptr;
        detail::explained(pubsub_broker_connect, detail::c_string(url), &native, &made);
        return Broker(made, PUBSUB_ERR_SYSTEM);
    }
    /// Another handle to a broker made in C or in another language. The caller keeps its own.
    static Broker attach(pubsub_broker *broker) { return Broker(pubsub_broker_clone(broker), PUBSUB_ERR_INVALID); }
    /// Another handle to this broker.
    Broker clone() const { return attach(native_handle()); }

    /// Returns how many subscriptions matched.
    std::size_t publish(std::string_view channel, std::string_view data) const {
        return publish(channel, data.data(), data.size());
    }
    std::size_t publish(std::string_view channel, const void *data, std::size_t size) const {
        return detail::check(pubsub_publish(native_handle(), channel.data(), channel.size(), data, size));
    }

    /// Waits until the server has acknowledged all that came before. Throws if the time passes, or if
    /// anything was refused or lost.
    template <class Rep, class Period> void flush(std::chrono::duration<Rep, Period> timeout) const {
        detail::explained(pubsub_flush, native_handle(), detail::timeout_ms(timeout));
    }
    /// Publishes, waits for the server, and returns its count of the subscriptions that matched.
    template <class Rep, class Period>
    std::size_t publish_confirmed(std::string_view channel, std::string_view data,
                                  std::chrono::duration<Rep, Period> timeout) const {
        return detail::explained(pubsub_publish_confirmed, native_handle(), channel.data(), channel.size(), data.data(),
                                 data.size(), detail::timeout_ms(timeout));
    }

    /// A client that calls `callback(const Message &)` on the publishing thread, perhaps on several at
    /// once. What the callback throws goes to the error hook.
    template <class Callback> Client client(Callback callback) const {
        return make_client(std::move(callback), nullptr);
    }
    /// The same, with bounds on what waits for it from the network. Start from `MailboxOptions::for_callback()`.
    template <class Callback> Client client(Callback callback, const MailboxOptions &options) const {
        pubsub_mailbox_options native = to_native(options);
        return make_client(std::move(callback), &native);
    }

    /// A client and its first subscription.
    template <class Callback> Client subscribe(std::string_view channel, Callback callback) const {
        return subscribed(client(std::move(callback)), &Client::subscribe, channel);
    }
    template <class Callback> Client psubscribe(std::string_view pattern, Callback callback) const {
        return subscribed(client(std::move(callback)), &Client::psubscribe, pattern);
    }
    template <class Callback> Client path_subscribe(std::string_view pattern, Callback callback) const {
        return subscribed(client(std::move(callback)), &Client::path_subscribe, pattern);
    }

    Mailbox mailbox(const MailboxOptions &options = {}) const {
        pubsub_mailbox_options native = to_native(options);
        Mailbox made;
        detail::check(pubsub_mailbox_new(native_handle(), &native, &made.handle_));
        return made;
    }

    /// Sends failures to `hook(const Error &, const Message *)`; the message may be null. An empty hook
    /// restores the default, a line on stderr, which is also where a hook's own exception goes.
    void on_error(std::function<void(const Error &, const Message *)> hook) const {
        using Hook = decltype(hook);
        if (!hook) {
            detail::check(pubsub_broker_on_error(native_handle(), nullptr, nullptr, nullptr));
            return;
        }
        auto call = [](int code, const char *text, const pubsub_message *native, void *user_data) noexcept {
            const Message message(native, false);
            detail::contain([&] { (*static_cast<Hook *>(user_data))(Error(code, text), native ? &message : nullptr); },
                            [&](const char *what) {
                                std::fprintf(stderr, "pubsub: the error hook threw \"%s\" on: %s\n", what, text);
                            });
        };
        detail::check(pubsub_broker_on_error(native_handle(), call, new Hook(std::move(hook)), detail::destroy<Hook>));
    }

    /// Tells `hook(Status, cause)`, on a thread of the link's own, when the link breaks and when it is back.
    /// With an empty hook an outage goes to the error hook. A hook's own exception goes to stderr.
    void on_status(std::function<void(Status, std::string_view)> hook) const {
        using Hook = decltype(hook);
        if (!hook) {
            detail::check(pubsub_broker_on_status(native_handle(), nullptr, nullptr, nullptr));
            return;
        }
        auto call = [](int status, const char *cause, void *user_data) noexcept {
            detail::contain([&] { (*static_cast<Hook *>(user_data))(static_cast<Status>(status), cause); },
                            [&](const char *what) {
                                std::fprintf(stderr, "pubsub: the status hook threw \"%s\" on: %s\n", what, cause);
                            });
        };
        detail::check(pubsub_broker_on_status(native_handle(), call, new Hook(std::move(hook)), detail::destroy<Hook>));
    }
    Status status() const { return static_cast<Status>(detail::check(pubsub_broker_status(native_handle()))); }

    /// The channels that have a subscriber: all, or those that match a Redis pattern.
    std::vector<std::string> channels() const {
        return detail::names(pubsub_channels, native_handle(), nullptr, std::size_t{0});
    }
    std::vector<std::string> channels(std::string_view pattern) const {
        return detail::names(pubsub_channels, native_handle(), pattern.empty() ? "" : pattern.data(), pattern.size());
    }
    std::size_t numsub(std::string_view channel) const {
        return detail::check(pubsub_numsub(native_handle(), channel.data(), channel.size()));
    }
    std::size_t numpat() const { return detail::check(pubsub_numpat(native_handle())); }
    Totals totals() const {
        Totals counters = PUBSUB_TOTALS_INIT;
        detail::check(pubsub_broker_totals(native_handle(), &counters));
        return counters;
    }

    /// Serves this broker over Redis's protocol, on a port of loopback ("0" picks one), "host:port" or "unix:PATH".
    Server listen(const std::string &address, const ListenOptions &options = {}) const {
        pubsub_listen_options native = detail::default_listen;
        native.password = options.password ? options.password->data() : nullptr;
        native.password_len = options.password ? options.password->size() : 0;
        native.max_connections = options.max_connections;
        native.max_bytes = options.max_bytes;
        native.max_frame_bytes = options.max_frame_bytes;
        native.max_subscriptions = options.max_subscriptions;
        native.auth_timeout_ms = detail::timeout_ms(options.auth_timeout);
        pubsub_server *made = nullptr;
        detail::explained(pubsub_listen, native_handle(), detail::c_string(address), &native, &made);
        return Server(made);
    }

    pubsub_broker *native_handle() const noexcept { return handle_.get(); }

private:
    struct Release {
        void operator()(pubsub_broker *broker) const noexcept { pubsub_broker_free(broker); }
    };
    Broker(pubsub_broker *owned, int code_if_null) : handle_(owned) {
        if (!owned) throw Error(code_if_null);
    }

    static pubsub_mailbox_options to_native(const MailboxOptions &options) noexcept {
        pubsub_mailbox_options native = detail::default_options;
        native.max_messages = options.max_messages;
        native.max_bytes = options.max_bytes;
        native.overflow = static_cast<int>(options.overflow);
        native.block_timeout_ms = detail::timeout_ms(options.block_timeout);
        return native;
    }

    static Client subscribed(Client made, std::size_t (Client::*add)(std::string_view), std::string_view name) {
        (made.*add)(name);
        return made;
    }

    template <class Callback> Client make_client(Callback callback, const pubsub_mailbox_options *options) const {
        static_assert(std::is_invocable_v<Callback &, const Message &>, "a callback takes a const pubsub::Message &");
        using Shared = detail::Shared<Callback>;
        auto call = [](const pubsub_message *native, void *user_data) noexcept {
            const Message message(native, false);
            detail::contain([&] { static_cast<Shared *>(user_data)->callback(message); },
                            [&](const char *what) { pubsub_report_error(native, what); });
        };
        auto *shared = new Shared{std::move(callback), nullptr};
        Client made;
        made.callback_ = shared->held_by_library = std::shared_ptr<Shared>(shared);
        // The library lets go of the callback, also when it cannot make the client.
        detail::check(
            pubsub_client_new_with_options(native_handle(), options, call, shared, Shared::release, &made.handle_));
        return made;
    }

    std::unique_ptr<pubsub_broker, Release> handle_;
};

} // namespace pubsub

#endif
