/* A C program that embeds Python, and exchanges messages with a script both ways.
 *
 *     cc host.c -o host -lpubsub $(python3-config --cflags --ldflags --embed)
 */
#include <Python.h>
#include <pubsub.h>
#include <stdio.h>

static const char script[] =
    "import libpubsub\n"
    "broker = libpubsub.Broker.attach(engine)\n"
    "@broker.on('question', decode=True)\n"
    "def answer(message):\n"
    "    broker.publish('answer', message.data.upper())\n";

int main(void) {
    pubsub_broker *broker = pubsub_broker_new();
    pubsub_client *answers;
    if (pubsub_mailbox_new(broker, NULL, &answers) < 0 || pubsub_subscribe(answers, "answer", 6) < 0) return 1;

    Py_Initialize();
    PyObject *capsule = PyCapsule_New(broker, "libpubsub.Broker", NULL);
    if (!capsule || PyObject_SetAttrString(PyImport_AddModule("__main__"), "engine", capsule) < 0) return 1;
    Py_DECREF(capsule);
    if (PyRun_SimpleString(script) < 0) return 1;

    /* Publishing needs no GIL, but the script's callback does. */
    PyThreadState *python = PyEval_SaveThread();
    pubsub_message *answer;
    pubsub_publish(broker, "question", 8, "anyone there?", 13);
    if (pubsub_receive(answers, 30000, &answer) < 0) return 1;
    printf("Python says: %.*s\n", (int)answer->data_len, (const char *)answer->data);
    pubsub_message_free(answer);
    PyEval_RestoreThread(python);

    int status = Py_FinalizeEx();
    pubsub_client_free(answers);
    pubsub_broker_free(broker);
    return status < 0;
}
