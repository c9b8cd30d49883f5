/* A mailbox's descriptor, in three event loops. */
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <uv.h>

#include "support.h"

TEST(no_thread_or_descriptor_exists_until_one_is_asked_for) {
    int descriptors = entries_in("/proc/self/fd"), threads = entries_in("/proc/self/task");
    begin();
    pubsub_client *mailbox = mailbox_on("news", NULL);
    recorder_on("news", "a");
    publish("news", "1");
    take(mailbox, 0);
    take(mailbox, 1);
    CHECK_EQ(entries_in("/proc/self/fd"), descriptors);

    int fd = pubsub_client_fd(mailbox);
    CHECK_EQ(pubsub_client_fd(mailbox), fd);
    CHECK_EQ(fcntl(fd, F_GETFD), FD_CLOEXEC);
    CHECK_EQ(entries_in("/proc/self/task"), threads);
    pubsub_client_free(mailbox);
    CHECK_EQ(entries_in("/proc/self/fd"), descriptors);
    end();
}

BROKER_TEST(it_is_readable_exactly_while_a_message_waits) {
    pubsub_client *mailbox = keep(mailbox_on("news", NULL));
    publish("news", "before there was a descriptor");
    int fd = pubsub_client_fd(mailbox);
    for (int i = 0; i < 3; i++) {
        CHECK(is_readable(fd));
        publish("news", "");
        take(mailbox, 0);
        CHECK(is_readable(fd));
        take(mailbox, 0);
        CHECK(!is_readable(fd));
        publish("news", "");
    }
}

BROKER_TEST(it_stays_readable_once_the_mailbox_is_closed_or_cut_off) {
    pubsub_client *closed = keep(mailbox_on(NULL, NULL)), *closed_first = keep(mailbox_on(NULL, NULL));
    pubsub_client *cut_off = keep(bounded_mailbox_on("news", 1, PUBSUB_OVERFLOW_DISCONNECT));
    int closed_fd = pubsub_client_fd(closed), cut_off_fd = pubsub_client_fd(cut_off);
    CHECK(!is_readable(closed_fd) && !is_readable(cut_off_fd));
    pubsub_client_close(closed);
    pubsub_client_close(closed_first);
    publish("news", "1");
    publish("news", "2");
    CHECK_EQ(drain(closed), PUBSUB_ERR_CLOSED);
    CHECK_EQ(drain(cut_off), PUBSUB_ERR_OVERFLOW);
    CHECK(is_readable(closed_fd) && is_readable(cut_off_fd) && is_readable(pubsub_client_fd(closed_first)));
}

/* Each loop below hangs if a wake-up is lost. The publisher closes the mailbox when all has been read. */

static pubsub_client *inbox;
static atomic_int received;

static void *send_in_bursts(UNUSED void *argument) {
    int total = rounds(10000);
    for (int i = 0; i < total; i++) {
        publish_numbered("news", 0, i);
        if (i % 16 == 0) wait_for(&received, i + 1);
    }
    wait_for(&received, total);
    pubsub_client_close(inbox);
    return NULL;
}

static pthread_t start_sending(void) {
    received = 0;
    inbox = keep(mailbox_on("news", NULL));
    return spawn(send_in_bursts, NULL);
}

static int receive_next(void) {
    pubsub_message *message;
    int status = pubsub_receive(inbox, 0, &message);
    if (status != 0) return status;
    CHECK_EQ(number_of(message).number, received++);
    pubsub_message_free(message);
    return 0;
}

static void finish_sending(pthread_t sender) {
    join(sender);
    CHECK_EQ(received, rounds(10000));
}

BROKER_TEST(poll_wakes_for_every_message_and_never_for_nothing) {
    pthread_t sender = start_sending();
    struct pollfd watched = {.fd = pubsub_client_fd(inbox), .events = POLLIN};
    int status;
    do CHECK_EQ(poll(&watched, 1, -1), 1);
    while ((status = receive_next()) == 0);
    CHECK_EQ(status, PUBSUB_ERR_CLOSED);
    finish_sending(sender);
}

static void run_epoll(uint32_t mode) {
    pthread_t sender = start_sending();
    struct epoll_event event = {.events = EPOLLIN | mode};
    int epoll = epoll_create1(0), status;
    CHECK_EQ(epoll_ctl(epoll, EPOLL_CTL_ADD, pubsub_client_fd(inbox), &event), 0);
    do {
        CHECK_EQ(epoll_wait(epoll, &event, 1, -1), 1);
        do status = receive_next();
        while (mode == EPOLLET && status == 0);
    } while (status != PUBSUB_ERR_CLOSED);
    close(epoll);
    finish_sending(sender);
}

BROKER_TEST(level_triggered_epoll_sees_every_message) { run_epoll(0); }

BROKER_TEST(edge_triggered_epoll_sees_every_message) { run_epoll(EPOLLET); }

static void on_readable(uv_poll_t *watcher, int status, int events) {
    CHECK(status == 0 && events == UV_READABLE);
    if (receive_next() == PUBSUB_ERR_CLOSED) uv_close((uv_handle_t *)watcher, NULL);
}

BROKER_TEST(libuv_sees_every_message) {
    pthread_t sender = start_sending();
    uv_loop_t loop;
    uv_poll_t watcher;
    CHECK_EQ(uv_loop_init(&loop), 0);
    CHECK_EQ(uv_poll_init(&loop, &watcher, pubsub_client_fd(inbox)), 0);
    CHECK_EQ(uv_poll_start(&watcher, UV_READABLE, on_readable), 0);
    CHECK_EQ(uv_run(&loop, UV_RUN_DEFAULT), 0);
    CHECK_EQ(uv_loop_close(&loop), 0);
    finish_sending(sender);
}

BROKER_TEST(running_out_of_descriptors_is_an_error_that_passes) {
    pubsub_client *mailbox = keep(mailbox_on("news", NULL));
    struct rlimit before;
    getrlimit(RLIMIT_NOFILE, &before);
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, before.rlim_max}), 0);
    CHECK_EQ(pubsub_client_fd(mailbox), PUBSUB_ERR_SYSTEM);
    setrlimit(RLIMIT_NOFILE, &before);
    publish("news", "1");
    CHECK(is_readable(pubsub_client_fd(mailbox)));
}
