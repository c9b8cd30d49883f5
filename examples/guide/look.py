import time

import libpubsub

with libpubsub.Broker() as broker:
    broker.listen("unix:app.sock")
    broker.subscribe("command", lambda _: print(broker.totals(), flush=True))
    while True:
        broker.publish("tick", time.ctime())
        time.sleep(1)
