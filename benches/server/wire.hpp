// A connection of the load generator.
#pragma once

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <algorithm>

#include "workload.hpp"

namespace bench {

inline std::string bulk(const std::string &word) { return "$" + std::to_string(word.size()) + "\r\n" + word + "\r\n"; }
inline std::string integer(size_t number) { return ":" + std::to_string(number) + "\r\n"; }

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
        if (bytes.empty()) return;
        thread_local std::string got;
        got.resize(std::max(got.size(), bytes.size()));
        require_count(recv(fd_, got.data(), bytes.size(), MSG_WAITALL), bytes.size(), "bytes received");
        require(got.compare(0, bytes.size(), bytes) == 0, "the server sent something else");
    }

    void skip_line() const {
        for (char byte = 0; byte != '\n';) require(recv(fd_, &byte, 1, 0) == 1, "the server hung up");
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

} // namespace bench
