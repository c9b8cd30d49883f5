/* What the hosts' tests share: a process for each test, and a plain connection to a listener. */
#ifndef HOST_H
#define HOST_H

#include <netinet/in.h>
#include <sys/socket.h>

#include "../c/child.h"
#include "../c/support.h"

/* A test in a process of its own, whose limits, filters and signal mask end with it. */
#define HOST_TEST(test)                                                                                                \
    static void test##_body(void);                                                                                     \
    TEST(test) { CHECK_EQ(in_child(test##_body), 0); }                                                                 \
    static void test##_body(void)

static inline pubsub_server *listen_on_loopback(void) {
    pubsub_server *server = NULL;
    CHECK_EQ(pubsub_listen(broker, "127.0.0.1:0", NULL, &server, NULL, 0), 0);
    return server;
}

static inline int dial(pubsub_server *server) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(pubsub_server_port(server)), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK_EQ(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

/* Publishes `len` zeros to "news" from a new connection. Returns the reply's first byte, or 0 if it was closed. */
static inline char publish_from_outside(pubsub_server *server, size_t len) {
    static char zeros[1 << 16];
    char header[64], reply = 0;
    int fd = dial(server);
    send(fd, header, sprintf(header, "*3\r\n$7\r\nPUBLISH\r\n$4\r\nnews\r\n$%zu\r\n", len), MSG_NOSIGNAL);
    for (ssize_t sent = 0; len > 0; len -= sent) {
        if ((sent = send(fd, zeros, len < sizeof zeros ? len : sizeof zeros, MSG_NOSIGNAL)) < 0) break;
    }
    send(fd, BYTES("\r\n"), MSG_NOSIGNAL);
    recv(fd, &reply, 1, 0);
    close(fd);
    return reply;
}

#endif
