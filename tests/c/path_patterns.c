/* Patterns whose wildcards respect `/`. */
#include "support.h"

BROKER_TEST(wildcards_stay_inside_a_level_and_a_double_star_spans_levels) {
    static const struct {
        const char *pattern, *channel;
        int matches;
    } cases[] = {
        {"sensors/*/temp", "sensors/attic/temp", 1},
        {"sensors/*/temp", "sensors/a/b/temp", 0},
        {"a?b", "a/b", 0},
        {"a[!x]b", "a/b", 0},
        {"a[x-z]b", "ayb", 1},
        {"logs/**/error", "logs/error", 1},
        {"logs/**/error", "logs/a/b/error", 1},
        {"logs/**/error", "logs/a/b/errors", 0},
        {"**/*.js", "a/b.c/d.js", 1},
        {"*.{png,jpg}", "cat.jpg", 1},
        {"*.{png,jpg}", "cat.gif", 0},
        {"{ab,a}bc", "abc", 1},
        {"a{,b}", "a", 1},
        {"{a*,*b,ab}", "ab", 1},
        {"!a", "!a", 1},
        {"!a", "b", 0},
        {"*", "\xff", 0},
    };
    pubsub_client *client = recorder_on(NULL, "a");
    for (int i = 0; i < COUNT(cases); i++) {
        CHECK_EQ(path_subscribe(client, cases[i].pattern), 1);
        if (publish(cases[i].channel, "") != cases[i].matches)
            FAIL(__FILE__, __LINE__, "%s on %s", cases[i].pattern, cases[i].channel);
        CHECK_EQ(pubsub_path_unsubscribe(client, cases[i].pattern, strlen(cases[i].pattern)), 0);
    }
}

BROKER_TEST(a_message_names_the_pattern_as_it_was_written) {
    path_subscribe(recorder_on(NULL, "a"), "{a,*}/b");
    CHECK_EQ(publish("a/b", "1"), 1);
    CHECK_NOTES("a:{a,*}/b>a/b=1");
}

BROKER_TEST(a_path_pattern_and_a_redis_pattern_of_the_same_text_are_separate) {
    pubsub_client *client = recorder_on(NULL, "a");
    CHECK_EQ(psubscribe(client, "a/*"), 1);
    CHECK_EQ(path_subscribe(client, "a/*"), 2);
    CHECK_EQ(path_subscribe(client, "a/*"), 2);
    CHECK_EQ(pubsub_numpat(broker), 2);
    CHECK_EQ(publish("a/b", ""), 2);
    CHECK_EQ(publish("a/b/c", ""), 1);
    CHECK_EQ(punsubscribe(client, "a/*"), 1);
    CHECK_EQ(publish("a/b", ""), 1);
    CHECK_EQ(publish("a/b/c", ""), 0);
    CHECK_EQ(pubsub_punsubscribe_all(client), 0);
    CHECK_EQ(pubsub_numpat(broker), 0);
}

BROKER_TEST(a_malformed_pattern_is_refused_with_its_cause) {
    pubsub_client *client = recorder_on(NULL, "a");
    CHECK_EQ(path_subscribe(client, "a\xff"), PUBSUB_ERR_PATTERN_NOT_UTF8);
    CHECK_EQ(path_subscribe(client, "a[bc"), PUBSUB_ERR_PATTERN_UNCLOSED_CLASS);
    CHECK_EQ(path_subscribe(client, "a{b,c"), PUBSUB_ERR_PATTERN_UNCLOSED_BRACE);
    CHECK_EQ(path_subscribe(client, "a}"), PUBSUB_ERR_PATTERN_UNOPENED_BRACE);
    CHECK_EQ(path_subscribe(client, "a\\"), PUBSUB_ERR_PATTERN_DANGLING_ESCAPE);
    CHECK_EQ(path_subscribe(client, "[z-a]"), PUBSUB_ERR_PATTERN_REVERSED_RANGE);
    CHECK_EQ(pubsub_numpat(broker), 0);
    CHECK_EQ(subscribe(client, "a"), 1);
}

BROKER_TEST(braces_expand_to_at_most_256_alternatives) {
#define SIXTEEN "{0,1,2,3,4,5,6,7,8,9,a,b,c,d,e,f}"
    pubsub_client *client = recorder_on(NULL, "a");
    CHECK_EQ(path_subscribe(client, "{" SIXTEEN SIXTEEN ",more}"), PUBSUB_ERR_TOO_MANY_EXPANSIONS);
    char huge[PUBSUB_MAX_PATTERN_LEN] = "";
    for (int i = 0; i < 800; i++) strcat(huge, "{a,b}");
    CHECK_EQ(path_subscribe(client, huge), PUBSUB_ERR_TOO_MANY_EXPANSIONS);
    CHECK_EQ(path_subscribe(client, SIXTEEN SIXTEEN), 1);
    CHECK_EQ(publish("ff", ""), 1);
}
