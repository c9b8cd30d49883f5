import os

import libpubsub

with libpubsub.Broker.connect(os.environ.get("BROKER_URL", "memory://")) as broker:
    news = broker.mailbox(decode=True)
    news.subscribe("news")
    news.flush()  # from here on, publishers in other processes reach it too
    broker.publish("news", "hello")
    print(news.get().data)  # prints: hello
