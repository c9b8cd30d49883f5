"""usage: member.py URL MEMBERS. The same program as member.c."""

import sys
import time

import libpubsub

url, members = sys.argv[1], int(sys.argv[2])
with libpubsub.Broker.connect(url) as broker:
    mailbox = broker.mailbox(decode=True)
    mailbox.subscribe("hello")

    while broker.publish_confirmed("hello", "") < members:
        time.sleep(0.01)
    broker.publish("hello", "Python")

    others = (message.data for message in mailbox if message.data not in ("", "Python"))
    for _ in range(members - 1):
        print(f"  Python got hello from {next(others)}")
