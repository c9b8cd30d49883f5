// libpubsub for C++17: move-only owners of the handles in pubsub.h. Link with -lpubsub.
//
// A call that fails throws pubsub::Error. Every method may be called from any thread; moving or
// destroying an object must not race another thread's use of that same object.
#ifndef PUBSUB_HPP
#define PUBSUB_HPP

#include <chrono>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "pubsub.h"

namespace pubsub {

/// The version of the library that is loaded.
inline std::string_view version() noexcept { return pubsub_version(); }

/// A failed call, or a failure given to the error hook.
class Error : public std::runtime_error {
public:
    explicit Error(int code) : Error(code, pubsub_strerror(code)) {}
    Error(int code, const char *text) : std::runtime_error(text), code_(code) {}

    /// One of the PUBSUB_ERR_* codes.
    int code() const noexcept { return code_; }

private:
    int code_;
};

namespace detail {

inline constexpr pubsub_mailbox_options default_options = PUBSUB_MAILBOX_OPTIONS_INIT;
inline constexpr pubsub_connect_options default_connect = PUBSUB_CONNECT_OPTIONS_INIT;

inline std::size_t check(std::int64_t result) {
    if (result < 0) throw Error(static_cast<int>(result));
    return static_cast<std::size_t>(result);
}

// Calls `call(arguments..., error, error_size)`, and throws with the text that it leaves.
template <class Call, class... Arguments> std::size_t explained(Call call, Arguments... arguments) {
    char text[1024] = "";
    std::int64_t result = call(arguments..., text, sizeof text);
    if (result < 0 && text[0] != '\0') throw Error(static_cast<int>(result), text);
    return check(result);
}

inline const char *c_string(const std::string &text) {
    if (text.find('\0') != std::string::npos) throw Error(PUBSUB_ERR_INVALID, "a URL or a path holds a NUL");
    return text.c_str();
}

// Rounds up, so a wait is never short. What does not fit an int (24 days) means forever.
inline int timeout_ms(std::chrono::duration<double, std::milli> timeout) noexcept {
    if (!(timeout.count() > 0)) return 0;
    if (timeout.count() >= INT_MAX) return -1;
    return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(timeout).count());
}

// Collects the names that `list(arguments..., visit, user_data)` visits.
template <class List, class... Arguments> std::vector<std::string> names(List list, Arguments... arguments) {
    struct Found {
        std::vector<std::string> names;
        std::exception_ptr failure;
    } found;
    auto visit = [](const char *name, std::size_t len, void *user_data) noexcept {
        auto &so_far = *static_cast<Found *>(user_data);
        try {
            so_far.names.emplace_back(name, len);
            return 0;
        } catch (...) {
            so_far.failure = std::current_exception();
            return 1;
        }
    };
    check(list(arguments..., visit, &found));
    if (found.failure) std::rethrow_exception(found.failure);
    return std::move(found.names);
}

// Runs `call`, and gives the text of anything it throws to `report`.
template <class Call, class Report> void contain(Call call, Report report) noexcept {
    try {
        call();
    } catch (const std::exception &exception) {
        report(exception.what());
    } catch (...) {
        report("an exception that is not a std::exception");
    }
}

template <class T> void destroy(void *user_data) noexcept { delete static_cast<T *>(user_data); }

} // namespace detail

/// What a full mailbox does with one more message.
enum class Overflow {
    disconnect = PUBSUB_OVERFLOW_DISCONNECT,   ///< End every subscription; the reader drains, then gets an error.
    drop_oldest = PUBSUB_OVERFLOW_DROP_OLDEST, ///< Make room for it.
    drop_newest = PUBSUB_OVERFLOW_DROP_NEWEST, ///< Drop it.
    block = PUBSUB_OVERFLOW_BLOCK,             ///< The publisher waits up to `block_timeout`, then drops it.
};

/// The bounds of a mailbox.
struct MailboxOptions {
    std::size_t max_messages = detail::default_options.max_messages; ///< 0: no bound.
    std::size_t max_bytes = detail::default_options.max_bytes;
    Overflow overflow = static_cast<Overflow>(detail::default_options.overflow);
    /// `std::chrono::milliseconds::max()` waits forever.
    std::chrono::milliseconds block_timeout{detail::default_options.block_timeout_ms};

    /// The defaults of a callback client, which drops the oldest when full.
    static MailboxOptions for_callback() noexcept {
        constexpr pubsub_mailbox_options native = PUBSUB_CALLBACK_OPTIONS_INIT;
        return {native.max_messages, native.max_bytes, static_cast<Overflow>(native.overflow),
                std::chrono::milliseconds(native.block_timeout_ms)};
    }
};

/// How a broker connects to its server. `std::chrono::milliseconds::max()` is forever.
struct ConnectOptions {
    std::chrono::milliseconds timeout{detail::default_connect.timeout_ms};     ///< For one attempt to connect.
    std::string ca_file;                                                       ///< Empty: the system's authorities.
    std::chrono::milliseconds heartbeat{detail::default_connect.heartbeat_ms}; ///< How often a quiet link is tested.
    std::size_t max_buffered_bytes = detail::default_connect.max_buffered_bytes;
    /// How long the last handle's destructor waits for publishes that are not yet acknowledged.
    std::chrono::milliseconds close_timeout{detail::default_connect.close_timeout_ms};
};

/// The state of a broker's link to its server.
enum class Status {
    embedded = PUBSUB_STATUS_EMBEDDED, ///< It has no server. The status hook never sees this.
    connected = PUBSUB_STATUS_CONNECTED,
    disconnected = PUBSUB_STATUS_DISCONNECTED,
};

/// A broker's counters: clients, channels, patterns, published, delivered and dropped.
using Totals = pubsub_totals;

/// A message. One from a mailbox owns its bytes; one given to a callback lasts for that call.
/// The views last as long as the message. A moved-from message is empty.
class Message {
public:
    std::string_view channel() const noexcept {
        return handle_ ? std::string_view(handle_->channel, handle_->channel_len) : std::string_view();
    }
    /// The pattern that matched, or nothing for a channel subscription.
    std::optional<std::string_view> pattern() const noexcept {
        if (!handle_ || !handle_->pattern) return std::nullopt;
        return std::string_view(handle_->pattern, handle_->pattern_len);
    }
    std::string_view data() const noexcept {
        if (!handle_) return {};
        return {static_cast<const char *>(handle_->data), handle_->data_len};
    }
    const pubsub_message *native_handle() const noexcept { return handle_.get(); }

private:
    friend class Broker;
    friend class Mailbox;

    struct Release {
        bool owned;
        void operator()(const pubsub_message *message) const noexcept {
            if (owned) pubsub_message_free(const_cast<pubsub_message *>(message));
        }
    };
    Message(const pubsub_message *message, bool owned) noexcept : handle_(message, Release{owned}) {}

    std::unique_ptr<const pubsub_message, Release> handle_;
};

/// A set of subscriptions, which end with it. Destroying a client, or assigning to it, waits for its
/// callbacks on other threads. Declare a member client last, so that it is destroyed first.
class [[nodiscard]] Client {
public:
    /// An empty client, to be assigned later.
    Client() noexcept = default;
    Client(Client &&other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
    // Not a unique_ptr, which forgets its pointer first: the callbacks being waited for may still use it.
    Client &operator=(Client &&other) noexcept {
        if (this != &other) {
            pubsub_client *next = std::exchange(other.handle_, nullptr);
            pubsub_client_free(handle_);
            handle_ = next;
        }
        return *this;
    }
    ~Client() { pubsub_client_free(handle_); }

    /// False when empty or moved from.
    explicit operator bool() const noexcept { return handle_ != nullptr; }

    /// Each of these returns how many channels and patterns the client now holds.
    std::size_t subscribe(std::string_view channel) { return change(pubsub_subscribe, channel); }
    std::size_t unsubscribe(std::string_view channel) { return change(pubsub_unsubscribe, channel); }
    std::size_t psubscribe(std::string_view pattern) { return change(pubsub_psubscribe, pattern); }
    std::size_t punsubscribe(std::string_view pattern) { return change(pubsub_punsubscribe, pattern); }
    std::size_t path_subscribe(std::string_view pattern) { return change(pubsub_path_subscribe, pattern); }
    std::size_t path_unsubscribe(std::string_view pattern) { return change(pubsub_path_unsubscribe, pattern); }
    std::size_t unsubscribe_all() { return detail::check(pubsub_unsubscribe_all(handle_)); }
    std::size_t punsubscribe_all() { return detail::check(pubsub_punsubscribe_all(handle_)); }

    std::vector<std::string> channels() const { return detail::names(pubsub_client_channels, handle_); }
    std::vector<std::string> patterns() const { return detail::names(pubsub_client_patterns, handle_); }
    std::vector<std::string> path_patterns() const { return detail::names(pubsub_client_path_patterns, handle_); }

    std::size_t queued_messages() const { return detail::check(pubsub_client_queued_messages(handle_)); }
    std::size_t queued_bytes() const { return detail::check(pubsub_client_queued_bytes(handle_)); }
    std::size_t dropped() const { return detail::check(pubsub_client_dropped(handle_)); }

    /// Ends every subscription for good and wakes a mailbox's readers. Never waits.
    void close() noexcept { pubsub_client_close(handle_); }
    /// Empties the client without waiting for its callbacks: for a caller that holds a lock they take.
    void reset_nowait() noexcept { pubsub_client_free_nowait(std::exchange(handle_, nullptr)); }

    pubsub_client *native_handle() const noexcept { return handle_; }

private:
    friend class Broker;

    template <class Change> std::size_t change(Change function, std::string_view name) {
        return detail::check(function(handle_, name.data(), name.size()));
    }

    pubsub_client *handle_ = nullptr;
};

/// A client whose messages wait until they are received. Once it is drained, receiving from a closed
/// mailbox throws PUBSUB_ERR_CLOSED, and from one that was cut off, PUBSUB_ERR_OVERFLOW.
class [[nodiscard]] Mailbox : public Client {
public:
    /// Waits for the next message.
    Message receive() { return *next(-1); }
    /// The next message, or nothing once `timeout` has passed.
    template <class Rep, class Period> std::optional<Message> receive_for(std::chrono::duration<Rep, Period> timeout) {
        return next(detail::timeout_ms(timeout));
    }
    /// The next message, if one is waiting.
    std::optional<Message> try_receive() { return next(0); }

    /// Waits for one message, then takes up to `limit` of those waiting.
    std::vector<Message> receive_batch(std::size_t limit) { return batch(limit, -1); }
    /// The same, but empty once `timeout` has passed.
    template <class Rep, class Period>
    std::vector<Message> receive_batch_for(std::size_t limit, std::chrono::duration<Rep, Period> timeout) {
        return batch(limit, detail::timeout_ms(timeout));
    }

    /// A descriptor that is readable while receiving would not wait. The mailbox owns it.
    int fd() const { return static_cast<int>(detail::check(pubsub_client_fd(native_handle()))); }

private:
    std::optional<Message> next(int timeout_ms) {
        pubsub_message *message = nullptr;
        int status = pubsub_receive(native_handle(), timeout_ms, &message);
        if (status == PUBSUB_ERR_TIMEOUT) return std::nullopt;
        detail::check(status);
        return Message(message, true);
    }

    std::vector<Message> batch(std::size_t limit, int timeout_ms) {
        // Allocate first: a failure after receiving would lose the messages.
        std::vector<pubsub_message *> received(limit);
        std::vector<Message> messages;
        messages.reserve(limit);
        std::int64_t result = pubsub_receive_batch(native_handle(), timeout_ms, received.data(), limit);
        if (result == PUBSUB_ERR_TIMEOUT) return messages;
        received.resize(detail::check(result));
        for (pubsub_message *message : received) messages.push_back(Message(message, true));
        return messages;
    }
};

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
        auto call = [](const pubsub_message *native, void *user_data) noexcept {
            const Message message(native, false);
            detail::contain([&] { (*static_cast<Callback *>(user_data))(message); },
                            [&](const char *what) { pubsub_report_error(native, what); });
        };
        // The library destroys the callback, also when it cannot make the client.
        Client made;
        detail::check(pubsub_client_new_with_options(native_handle(), options, call, new Callback(std::move(callback)),
                                                     detail::destroy<Callback>, &made.handle_));
        return made;
    }

    std::unique_ptr<pubsub_broker, Release> handle_;
};

} // namespace pubsub

#endif
