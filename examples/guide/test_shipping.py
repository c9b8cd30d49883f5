import pytest

import libpubsub


def start_shipping(broker: libpubsub.Broker) -> None:  # the code under test
    @broker.topic("orders").on
    async def ship(order: dict[str, int]) -> None:
        await broker.topic("shipped").apublish(order["number"])


@pytest.mark.asyncio
async def test_an_order_is_shipped() -> None:
    async with libpubsub.Broker(on_error="raise") as broker:
        start_shipping(broker)
        shipped = broker.topic("shipped").mailbox()
        broker.topic("orders").publish({"number": 1})
        await broker.drain()  # waits for the handler, and raises what it raised
        assert shipped.get(timeout=0) == 1
