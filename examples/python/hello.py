import libpubsub

broker = libpubsub.Broker()
broker.psubscribe("hello_*", lambda message: print(message.channel, message.data))
broker.publish("hello_1", "hi")  # prints: hello_1 b'hi'
