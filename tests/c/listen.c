/* Serving a broker from C. The protocol itself is tested from Rust. */
#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "support.h"

static char error[256];

static int dial(const void *address, socklen_t len) {
    int fd = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM, 0);
    if (connect(fd, address, len) == 0) return fd;
    close(fd);
    return -1;
}

static int dial_port(int port) {
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    return dial(&address, sizeof address);
}

static void expect(int fd, const char *reply) {
    char got[256] = "";
    recv(fd, got, strlen(reply), MSG_WAITALL);
    CHECK_TEXT(got, reply);
}

static void ask(int fd, const char *command, const char *reply) {
    CHECK_EQ(send(fd, command, strlen(command), 0), strlen(command));
    expect(fd, reply);
}

BROKER_TEST(a_connection_and_the_program_hear_each_other) {
    pubsub_server *server;
    atomic_int calls = 0;
    CHECK_EQ(pubsub_listen(broker, "0", NULL, &server, NULL, 0), 0);
    pubsub_client *client = client_on("up", count, &calls, NULL);
    int fd = dial_port(pubsub_server_port(server));
    ask(fd, "PUBLISH up x\r\n", ":1\r\n");
    wait_for(&calls, 1);
    ask(fd, "SUBSCRIBE down\r\n", "*3\r\n$9\r\nsubscribe\r\n$4\r\ndown\r\n:1\r\n");
    CHECK_EQ(publish("down", "y"), 1);

    pubsub_server_close(server);
    expect(fd, "*3\r\n$7\r\nmessage\r\n$4\r\ndown\r\n$1\r\ny\r\n");
    CHECK_EQ(recv(fd, error, 1, 0), 0);
    CHECK_EQ(numsub("down"), 0);
    pubsub_server_totals counts = PUBSUB_SERVER_TOTALS_INIT;
    CHECK_EQ(pubsub_server_get_totals(server, &counts), 0);
    CHECK(counts.accepted == 1 && counts.connections == 0);
    pubsub_server_free(server);
    pubsub_client_free(client);
    close(fd);
}

BROKER_TEST(a_unix_socket_has_no_port_and_may_have_a_password) {
    char directory[] = "/tmp/pubsub-XXXXXX", text[128];
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    sprintf(address.sun_path, "%s/socket", mkdtemp(directory));
    sprintf(text, "unix:%s", address.sun_path);
    pubsub_listen_options options = PUBSUB_LISTEN_OPTIONS_INIT;
    options.password = "sesame and more";
    options.password_len = 6;
    pubsub_server *server;
    CHECK_EQ(pubsub_listen(broker, text, &options, &server, error, sizeof error), 0);
    CHECK_EQ(pubsub_server_port(server), 0);
    int fd = dial(&address, sizeof address);
    ask(fd, "PING\r\n", "-NOAUTH Authentication required.\r\n");
    ask(fd, "AUTH sesame\r\nPING\r\n", "+OK\r\n+PONG\r\n");
    close(fd);
    pubsub_server_free(server);
    CHECK_EQ(rmdir(directory), 0);
}

static void check_refused(pubsub_broker *on, const char *address, const void *options, int code, const char *cause) {
    pubsub_server *server = NULL;
    CHECK_EQ(pubsub_listen(on, address, options, &server, error, sizeof error), code);
    CHECK(!server && strstr(error, cause));
}

BROKER_TEST(a_refusal_names_its_cause) {
    check_refused(NULL, "0", NULL, PUBSUB_ERR_INVALID, "null");
    check_refused(broker, NULL, NULL, PUBSUB_ERR_INVALID, "null");
    check_refused(broker, "65536", NULL, PUBSUB_ERR_ADDRESS, "65536");
    check_refused(broker, "\xff:1", NULL, PUBSUB_ERR_ADDRESS, "UTF-8");
    pubsub_listen_options options = PUBSUB_LISTEN_OPTIONS_INIT;
    options.max_connections = 0;
    check_refused(broker, "0", &options, PUBSUB_ERR_INVALID, "max_connections");

    pubsub_server *server;
    pubsub_broker *connected;
    char port[8], url[32];
    CHECK_EQ(pubsub_listen(broker, "0", NULL, &server, NULL, 0), 0);
    sprintf(port, "%hu", (unsigned short)pubsub_server_port(server));
    check_refused(broker, port, NULL, PUBSUB_ERR_LISTEN, "in use");
    sprintf(url, "redis://127.0.0.1:%s", port);
    CHECK_EQ(pubsub_broker_connect(url, NULL, &connected, NULL, 0), 0);
    check_refused(connected, "0", NULL, PUBSUB_ERR_LISTEN, "connected broker");
    pubsub_broker_free(connected);
    pubsub_server_free(server);

    CHECK_EQ(pubsub_server_port(NULL), PUBSUB_ERR_INVALID);
    pubsub_server_close(NULL);
    pubsub_server_free(NULL);
}

BROKER_TEST(a_server_may_outlive_its_broker) {
    pubsub_broker *brief = pubsub_broker_new();
    pubsub_server *server;
    CHECK_EQ(pubsub_listen(brief, "0", NULL, &server, NULL, 0), 0);
    int fd = dial_port(pubsub_server_port(server));
    ask(fd, "PING\r\n", "+PONG\r\n");
    pubsub_broker_free(brief);
    CHECK_EQ(recv(fd, error, 1, 0), 0);
    close(fd);
    pubsub_server_free(server);
}

/* The wait ends only if the total bound applies: the connection's own is never reached. */
BROKER_TEST(the_total_bound_closes_a_connection_that_does_not_read) {
    static char payload[1000];
    pubsub_listen_options options = PUBSUB_LISTEN_OPTIONS_INIT;
    options.max_bytes = 1 << 30;
    options.max_total_bytes = 1 << 20;
    pubsub_server *server;
    CHECK_EQ(pubsub_listen(broker, "0", &options, &server, NULL, 0), 0);
    int fd = dial_port(pubsub_server_port(server));
    ask(fd, "SUBSCRIBE a\r\n", "*3\r\n$9\r\nsubscribe\r\n$1\r\na\r\n:1\r\n");
    for (int i = 0; i < 40000 && pubsub_publish(broker, "a", 1, payload, sizeof payload) == 1; i++) continue;
    while (numsub("a") > 0) usleep(1000);
    close(fd);
    pubsub_server_free(server);
}
