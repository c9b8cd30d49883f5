// Part of pubsub.hpp, which is the header to include: errors, and the glue to the C calls.
#ifndef PUBSUB_ERROR_HPP
#define PUBSUB_ERROR_HPP

#include <chrono>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "../pubsub.h"

namespace pubsub {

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
inline constexpr pubsub_listen_options default_listen = PUBSUB_LISTEN_OPTIONS_INIT;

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
    if (text.find('\0') != std::string::npos) throw Error(PUBSUB_ERR_INVALID, "a URL, an address or a path holds a NUL");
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

// A callback that the library and its Client both own. Its captures may own that Client, and so
// must not die while the Client is in mid call.
template <class Callback> struct Shared {
    Callback callback;
    std::shared_ptr<void> held_by_library;

    static void release(void *user_data) noexcept {
        const auto last = std::move(static_cast<Shared *>(user_data)->held_by_library);
    }
};

} // namespace detail

} // namespace pubsub

#endif
