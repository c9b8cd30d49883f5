/* A signal that the host blocks waits for the host: none of our threads takes it. */
#include "../c/redis.h"
#include "host.h"

static atomic_int calls;

/* A thread that has SIGUSR1 unblocked would take it while we linger, and the process would die. */
static void wait_for_a_signal(void) {
    sigset_t wanted, before;
    int number = 0;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, &wanted, &before), 0);
    CHECK(!sigismember(&before, SIGUSR1));
    CHECK_EQ(kill(getpid(), SIGUSR1), 0);
    linger();
    CHECK_EQ(sigwait(&wanted, &number), 0);
    CHECK_EQ(number, SIGUSR1);
}

HOST_TEST(sigwait_works_after_listen) {
    begin();
    keep(client_on("news", count, &calls, NULL));
    pubsub_server *server = listen_on_loopback();
    CHECK_EQ(publish_from_outside(server, 1), ':');
    wait_for(&calls, 1);
    wait_for_a_signal();
    pubsub_server_free(server);
    end();
}

static void connect_and_wait_for_a_signal(void) {
    CHECK_EQ(pubsub_broker_connect(redis.url, NULL, &broker, NULL, 0), 0);
    keep(client_on("news", count, &calls, NULL));
    publish("news", "x");
    wait_for(&calls, 1);
    wait_for_a_signal();
    end();
}

TEST(sigwait_works_after_connect) {
    start_redis();
    CHECK_EQ(in_child(connect_and_wait_for_a_signal), 0);
    end_redis();
}
