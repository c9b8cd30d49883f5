/* A forked child goes on with a private copy of the broker, whatever the other threads were doing. */
#include "child.h"
#include "support.h"

static pubsub_client *shared_client, *shared_mailbox;
static atomic_int calls, entered, released, stop;

static void *take_one(void *mailbox) { return (void *)(intptr_t)take(mailbox, -1); }

static void use_a_private_copy(void) {
    CHECK_EQ(publish("news", "child"), 2);
    drain(shared_mailbox);
    CHECK_NOTES("a:news=child box:news=before box:news=child");
    pubsub_client_close(shared_client);
    CHECK_EQ(numsub("news"), 1);
}

BROKER_TEST(the_child_has_a_private_copy) {
    shared_mailbox = keep(mailbox_on("news", NULL));
    publish("news", "before");
    shared_client = recorder_on("news", "a");
    CHECK_EQ(in_child(use_a_private_copy), 0);
    CHECK_EQ(publish("news", "parent"), 2);
    drain(shared_mailbox);
    CHECK_NOTES("a:news=parent box:news=before box:news=parent");
}

static void fill_and_close(void) {
    CHECK_EQ(pubsub_client_fd(shared_mailbox), PUBSUB_ERR_FORKED);
    CHECK_EQ(publish("news", "child"), 1);
    CHECK_EQ(take(shared_mailbox, 0), 0);
    publish("news", "left waiting");
    pubsub_client_close(shared_mailbox);

    pubsub_client *own = mailbox_on("own", NULL);
    int fd = pubsub_client_fd(own);
    CHECK(fd >= 0 && !is_readable(fd));
    publish("own", "");
    CHECK(is_readable(fd));
}

static void empty_the_mailbox(void) {
    CHECK_EQ(drain(shared_mailbox), PUBSUB_ERR_TIMEOUT);
    CHECK_NOTES("box:news=parent");
    CHECK_EQ(pubsub_client_free(shared_mailbox), 0);
}

BROKER_TEST(the_child_leaves_the_parents_descriptor_alone) {
    shared_mailbox = keep(mailbox_on("news", NULL));
    int fd = pubsub_client_fd(shared_mailbox);
    CHECK_EQ(in_child(fill_and_close), 0);
    CHECK(!is_readable(fd));
    publish("news", "parent");
    CHECK_EQ(in_child(empty_the_mailbox), 0);
    CHECK(is_readable(fd));
}

static void stay(UNUSED const pubsub_message *message, UNUSED void *label) {
    entered++;
    wait_for(&released, 1);
}

static void free_the_held_client(void) {
    CHECK_EQ(pubsub_client_free(shared_client), 0);
    CHECK_NOTES("held:destroyed");
}

BROKER_TEST(the_child_forgets_other_threads_running_callbacks) {
    shared_client = keep(client_on("held", stay, "held", note_destroyed));
    pthread_t publisher = spawn(publish_once, "held");
    wait_for(&entered, 1);
    CHECK_EQ(in_child(free_the_held_client), 0);
    released = 1;
    join(publisher);
}

static void use_the_mailbox_from_two_threads(void) {
    pthread_t reader = spawn(take_one, shared_mailbox);
    linger();
    publish("news", "child");
    CHECK_EQ(join(reader), 0);
    CHECK_NOTES("box:news=child");
    CHECK_EQ(drain(shared_client), PUBSUB_ERR_TIMEOUT);
    CHECK_NOTES("box:full=1");
    end();
}

BROKER_TEST(the_child_forgets_waiting_readers_and_blocked_publishers) {
    shared_mailbox = keep(mailbox_on("news", NULL));
    shared_client = keep(bounded_mailbox_on("full", 1, PUBSUB_OVERFLOW_BLOCK));
    publish("full", "1");
    pthread_t reader = spawn(take_one, shared_mailbox), publisher = spawn(publish_once, "full");
    linger();
    CHECK_EQ(in_child(use_the_mailbox_from_two_threads), 0);
    publish("news", "parent");
    CHECK_EQ(join(reader), 0);
    take(shared_client, 0);
    CHECK_EQ(join(publisher), 1);
}

static void fork_here(UNUSED const pubsub_message *message, void *child) {
    publish("later", "queued");
    *(pid_t *)child = fork_child();
    CHECK_EQ(pubsub_client_free(shared_client), PUBSUB_DEFERRED);
    publish("later", "after");
    note("left");
}

static void note_destroy(UNUSED void *user_data) { note("destroyed"); }

BROKER_TEST(after_a_fork_inside_a_callback_both_processes_finish_the_publish) {
    pid_t child = -1;
    shared_client = client_on("news", fork_here, &child, note_destroy);
    subscribe(recorder_on("news", "a"), "later");
    CHECK_EQ(publish("news", "1"), 2);
    CHECK_NOTES("left destroyed a:news=1 a:later=queued a:later=after");
    if (child == 0) {
        end();
        end_child();
    }
    CHECK_EQ(status_of(child), 0);
}

/* One step of each kind of work; `repeat` keeps a thread at it. */

static void publish_a_little(void) {
    for (int i = 0; i < 50; i++) CHECK(publish("news", "x") >= 2);
}

static void subscribe_a_little(void) {
    pubsub_client *client = client_on("news", count, &calls, NULL);
    CHECK_EQ(psubscribe(client, "n*s"), 2);
    CHECK_EQ(path_subscribe(client, "{news,a/**}"), 3);
    CHECK(subscribe(shared_client, "extra") > 0 && unsubscribe(shared_client, "extra") > 0);
    CHECK(totals().clients >= 3);
    CHECK_EQ(pubsub_client_free(client), 0);
}

static void receive_a_little(void) {
    pubsub_message *message;
    for (int i = 0; i < 10 && pubsub_receive(shared_mailbox, i == 0, &message) == 0; i++) pubsub_message_free(message);
    pubsub_client *own = bounded_mailbox_on("news", 4, PUBSUB_OVERFLOW_DROP_NEWEST);
    CHECK(pubsub_client_fd(own) >= 0);
    CHECK_EQ(pubsub_client_free(own), 0);
}

static void *live_briefly(UNUSED void *argument) {
    pubsub_broker_free(pubsub_broker_new());
    subscribe_a_little();
    return publish_once("news");
}

static void start_a_thread(void) { CHECK(join(spawn(live_briefly, NULL)) >= 2); }

static void (*steps[])(void) = {publish_a_little,   publish_a_little, subscribe_a_little,
                                subscribe_a_little, receive_a_little, start_a_thread};

static void *repeat(void *step) {
    while (!stop) {
        steps[(intptr_t)step]();
        sched_yield();
    }
    return NULL;
}

static void do_everything(void) {
    pthread_t other = spawn(live_briefly, NULL);
    for (int i = 0; i < COUNT(steps); i++) steps[i]();
    join(other);
    int before = calls;
    CHECK(publish("news", "") >= 2);
    CHECK(calls > before);
    end();
}

static void do_everything_in_a_grandchild_too(void) {
    publish_a_little();
    CHECK_EQ(in_child(do_everything), 0);
    do_everything();
}

BROKER_TEST(every_call_returns_in_a_child_forked_while_other_threads_are_busy) {
    shared_client = keep(client_on("news", count, &calls, NULL));
    shared_mailbox = keep(bounded_mailbox_on("news", 64, PUBSUB_OVERFLOW_DROP_OLDEST));
    CHECK(pubsub_client_fd(shared_mailbox) >= 0);
    pthread_t threads[COUNT(steps)];
    for (intptr_t i = 0; i < COUNT(steps); i++) threads[i] = spawn(repeat, (void *)i);
    for (int i = 0; i < rounds(300) && !failed_checks; i++)
        CHECK_EQ(in_child(i % 10 ? do_everything : do_everything_in_a_grandchild_too), 0);
    stop = 1;
    for (int i = 0; i < COUNT(steps); i++) join(threads[i]);
}

static void overfill(void) {
    CHECK_EQ(publish("news", "1") + publish("news", "2"), 2);
    CHECK_EQ(pubsub_client_dropped(shared_mailbox), 1);
}

BROKER_TEST(the_child_does_not_wait_for_a_reader_that_it_lacks) {
    shared_mailbox = keep(bounded_mailbox_on("news", 1, PUBSUB_OVERFLOW_BLOCK));
    CHECK_EQ(in_child(overfill), 0);
}

static void skip_messages(int count) {
    for (pubsub_message *message; count > 0; count--) {
        CHECK_EQ(pubsub_receive(shared_mailbox, 0, &message), 0);
        pubsub_message_free(message);
    }
}

static void read_on_and_overfill(void) {
    skip_messages(1);
    for (int i = 0; i < 2000; i++) CHECK_EQ(publish("news", "x"), 1);
    CHECK_EQ(pubsub_client_dropped(shared_mailbox), 0);
}

BROKER_TEST(a_child_that_goes_on_with_a_long_run_of_receives_has_a_reader) {
    shared_mailbox = keep(bounded_mailbox_on("news", 3000, PUBSUB_OVERFLOW_BLOCK));
    for (int i = 0; i < 3000; i++) publish("news", "x");
    skip_messages(1500);
    CHECK_EQ(in_child(read_on_and_overfill), 0);
}

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static void lock_log(void) { pthread_mutex_lock(&log_lock); }
static void unlock_log(void) { pthread_mutex_unlock(&log_lock); }

/* Before the first broker is made, as a program's start-up code would. */
__attribute__((constructor)) static void guard_the_log(void) { pthread_atfork(lock_log, unlock_log, unlock_log); }

static void *log_under_the_lock(void *holding) {
    lock_log();
    ++*(atomic_int *)holding;
    linger();
    publish("log", "");
    unlock_log();
    return NULL;
}

static void find_the_line(void) { CHECK_EQ(take(shared_mailbox, 0), 0); }

BROKER_TEST(the_programs_own_fork_handler_may_wait_for_a_publisher) {
    atomic_int holding = 0;
    shared_mailbox = keep(mailbox_on("log", NULL));
    pthread_t logger = spawn(log_under_the_lock, &holding);
    wait_for(&holding, 1);
    CHECK_EQ(in_child(find_the_line), 0);
    join(logger);
}
