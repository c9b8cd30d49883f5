import libpubsub

broker = libpubsub.Broker()
prices = broker.mailbox(max_messages=2, overflow="drop_oldest", decode=True)
prices.subscribe("price")
for price in "10", "11", "12":
    broker.publish("price", price)

print(prices.get().data, prices.get().data)  # prints: 11 12
print(prices.dropped, prices.gaps)  # prints: 1 0
