#include "redis.hpp"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

namespace bench {
namespace {

// Calls bind or connect on a new TCP socket, with a loopback address.
File loopback_socket(int (*attach)(int, const sockaddr *, socklen_t), int port) {
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_port = htons(static_cast<uint16_t>(port));
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    File file(fdopen(socket(AF_INET, SOCK_STREAM, 0), "r"), std::fclose);
    require(file && attach(fileno(file.get()), reinterpret_cast<sockaddr *>(&address), sizeof address) == 0,
            "cannot open a loopback socket");
    return file;
}

int free_port() {
    const File probe = loopback_socket(bind, 0);
    sockaddr_in address{};
    socklen_t size = sizeof address;
    require(getsockname(fileno(probe.get()), reinterpret_cast<sockaddr *>(&address), &size) == 0, "no free port");
    return ntohs(address.sin_port);
}

// The value that follows each `key` in the text of INFO or CLIENT LIST.
Names values_of(const std::string &key, const std::string &text) {
    Names values;
    for (size_t at = text.find(key); at != std::string::npos; at = text.find(key, at)) {
        at += key.size();
        values.push_back(text.substr(at, text.find_first_of(" \r\n", at) - at));
    }
    return values;
}

} // namespace

RedisConnection::RedisConnection(int port) : socket_(loopback_socket(connect, port)) {
    const int on = 1;
    setsockopt(fileno(socket_.get()), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

void RedisConnection::send(const Names &command) {
    unsent_ += "*" + std::to_string(command.size()) + "\r\n";
    for (const std::string &word : command) unsent_ += "$" + std::to_string(word.size()) + "\r\n" + word + "\r\n";
}

Names RedisConnection::read() {
    while (!unsent_.empty()) {
        const ssize_t sent = ::send(fileno(socket_.get()), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
        require(sent > 0, "cannot write to the server");
        unsent_.erase(0, static_cast<size_t>(sent));
    }
    Names values;
    read_into(values);
    return values;
}

void RedisConnection::read_into(Names &values) {
    char line[512];
    require(std::fgets(line, sizeof line, socket_.get()), "the server closed the connection");
    const std::string rest(line + 1, std::strcspn(line + 1, "\r"));
    if (line[0] == '-') throw std::runtime_error("the server said: " + rest);
    if (line[0] == '*') {
        for (size_t left = std::stoul(rest); left > 0; --left) read_into(values);
    } else if (line[0] == '$') {
        std::string bulk(std::stoul(rest) + 2, '\0');
        require(std::fread(bulk.data(), bulk.size(), 1, socket_.get()) == 1, "the server's reply was cut short");
        values.push_back(bulk.substr(0, bulk.size() - 2));
    } else {
        values.push_back(rest);
    }
}

RedisServer::RedisServer() : port_(free_port()) {
    // Larger scales need more than the customary 1,024 descriptors.
    rlimit descriptors{};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    descriptors.rlim_cur = descriptors.rlim_max;
    setrlimit(RLIMIT_NOFILE, &descriptors);

    int log[2];
    require(pipe(log) == 0, "cannot make a pipe");
    const std::string port = std::to_string(port_);
    pid_ = fork_child();
    if (pid_ == 0) {
        dup2(log[1], STDOUT_FILENO);
        for (const char *program : {"redis-server", "valkey-server"}) {
            execlp(program, program, "--bind", "127.0.0.1", "--port", port.c_str(), "--save", "", nullptr);
        }
        std::fputs("this figure needs redis-server or valkey-server on PATH\n", stderr);
        _exit(EXIT_FAILURE);
    }
    close(log[1]);
    log_.reset(fdopen(log[0], "r"));

    std::string said;
    while (said.find("Ready to accept connections") == std::string::npos) {
        char line[512];
        if (!std::fgets(line, sizeof line, log_.get())) throw std::runtime_error(said + "the server did not start");
        said += line;
    }
    connections_.emplace_back(port_);
}

RedisServer::~RedisServer() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
}

std::string RedisServer::name() {
    control().send({"INFO", "server"});
    const std::string info = control().read().at(0);
    const Names valkey = values_of("valkey_version:", info);
    return valkey.empty() ? "Redis " + values_of("redis_version:", info).at(0) : "Valkey " + valkey[0];
}

void RedisServer::add_subscribers(size_t count) {
    while (count-- > 0) {
        RedisConnection &connection = connections_.emplace_back(port_);
        connection.send({"PING"});
        connection.read();
    }
}

void RedisServer::subscribe(const std::string &verb, const Names &names) {
    for (size_t first = 0; first < names.size(); first += names_per_client) {
        RedisConnection &connection = subscriber(first / names_per_client);
        for (size_t i = 0; i < names_per_client; ++i) connection.send({verb, names.at(first + i)});
        for (size_t i = 0; i < names_per_client; ++i) {
            require_count(std::stoul(connection.read().at(2)), i + 1, "subscriptions on the server");
        }
    }
}

double RedisServer::bytes_in_use() {
    control().send({"INFO", "memory"});
    control().send({"CLIENT", "LIST"});
    double bytes = std::stod(values_of("used_memory:", control().read().at(0)).at(0));
    const std::string clients = control().read().at(0);
    for (const char *buffer : {" qbuf=", " qbuf-free=", " rbs=", " omem="}) {
        for (const std::string &size : values_of(buffer, clients)) bytes -= std::stod(size);
    }
    return bytes;
}

} // namespace bench
