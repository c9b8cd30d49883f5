// A real Redis or Valkey server as a peer.
#pragma once

#include <cstdio>

#include "workload.hpp"

namespace bench {

using File = std::unique_ptr<FILE, int (*)(FILE *)>;

// A pipelining connection: `send` only buffers, and `read` flushes.
class RedisConnection {
public:
    explicit RedisConnection(int port);
    void send(const Names &command);
    // The strings and numbers of the next reply, in order.
    Names read();

private:
    void read_into(Names &values);

    File socket_;
    std::string unsent_;
};

// A server from PATH, on a loopback port of its own, with a connection for commands.
class RedisServer {
public:
    RedisServer();
    RedisServer(const RedisServer &) = delete;
    RedisServer &operator=(const RedisServer &) = delete;
    ~RedisServer();

    int port() const { return port_; }
    RedisConnection &control() { return connections_.front(); }

    // Such as "Redis 7.0.15".
    std::string name();

    // Opens the connections that `subscribe` shares names between.
    void add_subscribers(size_t count);
    // Gives each subscriber the next `names_per_client` of `names`. `verb` is SUBSCRIBE or PSUBSCRIBE.
    void subscribe(const std::string &verb, const Names &names);
    RedisConnection &subscriber(size_t index) { return connections_.at(index + 1); }

    // The server's used_memory, less its connections' buffers, which grow and shrink on their own.
    double bytes_in_use();

private:
    pid_t pid_;
    int port_;
    File log_{nullptr, std::fclose};
    std::vector<RedisConnection> connections_;
};

// Redis 7.0 searches a list of the client's patterns on each PSUBSCRIBE, so one client cannot hold them all.
constexpr size_t names_per_client = 1000;

} // namespace bench
