import libpubsub

libpubsub.Broker.connect("ipc://chat").publish("room.1", "hi")  # the other prints: room.1 b'hi'
