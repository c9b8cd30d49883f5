import libpubsub

broker = libpubsub.Broker()
broker.psubscribe("order.*", lambda message: print("callback", message.channel))
mailbox = broker.mailbox()
mailbox.subscribe("order.new")
orders = broker.topic("order.new")
orders.subscribe(lambda order: print("topic", order["item"]))

orders.publish({"item": "tea"})
# prints: topic tea
# prints: callback order.new
print(mailbox.get().data)  # prints: b'{"item":"tea"}'
