import libpubsub

broker = libpubsub.Broker.connect("ipc://chat")
mailbox = broker.mailbox()
mailbox.psubscribe("room.*")
for message in mailbox:
    print(message.channel, message.data, flush=True)
