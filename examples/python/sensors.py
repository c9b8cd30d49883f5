"""A thread publishes readings. On the event loop, a mailbox reads them and an async callback raises the alarm."""

import asyncio

import libpubsub


def measure(broker: libpubsub.Broker) -> None:
    for room, degrees in [("hall", 19), ("attic", 41)]:
        broker.publish(f"sensors/{room}/temp", str(degrees))


async def main() -> None:
    with libpubsub.Broker() as broker:
        readings = broker.mailbox(decode=True)
        readings.path_subscribe("sensors/*/temp")

        @broker.on("alarm", decode=True)
        async def sound_alarm(message: libpubsub.Message[str]) -> None:
            await asyncio.sleep(0.01)
            print("too hot:", message.data)
            readings.close()

        measuring = asyncio.create_task(asyncio.to_thread(measure, broker))
        async for message in readings:
            print(message.channel, message.data)
            if int(message.data) > 40:
                broker.publish("alarm", message.channel)
        await measuring


asyncio.run(main())
