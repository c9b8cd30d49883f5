import asyncio
import os
import signal

import libpubsub


async def main() -> None:
    async with await libpubsub.Broker.aconnect(os.environ.get("BROKER_URL", "ipc://shop")) as broker:
        orders = broker.topic("orders").mailbox()
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, orders.close)
        await orders.aflush()
        print("open", flush=True)
        async for order in orders:  # ends once the mailbox is closed and empty
            await asyncio.sleep(0.1)  # the work
            print("shipped", order, flush=True)


asyncio.run(main())
