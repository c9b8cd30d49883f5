// A plugin that includes pubsub.hpp, and was built with -O0, is unloaded by dlclose.
#include <dlfcn.h>
#include <pubsub.hpp>

#include "../c/harness.h"

static void load_run_and_unload(const char *path) {
    pubsub::Broker broker;
    void *plugin = dlopen(path, RTLD_NOW);
    CHECK(plugin);
    if (!plugin) return;
    CHECK_EQ(reinterpret_cast<int (*)(pubsub_broker *)>(dlsym(plugin, "plugin_run"))(broker.native_handle()), 42);
    CHECK_EQ(dlclose(plugin), 0);
    CHECK(!dlopen(path, RTLD_NOW | RTLD_NOLOAD));
    CHECK_EQ(broker.publish("n", ""), 0);
}

TEST(a_plugin_is_unloaded) { load_run_and_unload(LOADABLE "plugin-exceptions.so"); }

TEST(a_plugin_without_exceptions_is_unloaded_from_a_host_that_has_them) {
    load_run_and_unload(LOADABLE "plugin-no-exceptions.so");
}
