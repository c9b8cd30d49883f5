"""A Channels project in one file: an ASGI application, and as a program, its manage.py."""

import os
import sys

import django
from asgiref.sync import async_to_sync
from channels.consumer import SyncConsumer
from channels.generic.websocket import AsyncJsonWebsocketConsumer, JsonWebsocketConsumer
from channels.routing import ChannelNameRouter, ProtocolTypeRouter, URLRouter
from django.conf import settings
from django.core.management import execute_from_command_line
from django.urls import path

LAYER = {"BACKEND": "libpubsub.contrib.channels.ChannelLayer", "CONFIG": {"url": os.environ["BUS_URL"]}}
settings.configure(
    INSTALLED_APPS=["channels"], ASGI_APPLICATION="django_chat.application", CHANNEL_LAYERS={"default": LAYER}
)
django.setup()


class Chat(AsyncJsonWebsocketConsumer):
    groups = ("chat",)

    async def connect(self):
        await self.accept()
        await self.send_json({"worker": os.getpid(), "channel": self.channel_name})

    async def receive_json(self, content):
        await self.channel_layer.group_send("chat", {"type": "said", "content": content})

    async def said(self, event):
        await self.send_json(event["content"])


class SyncChat(JsonWebsocketConsumer):
    groups = ("chat",)

    def connect(self):
        self.accept()
        self.send_json({"worker": os.getpid(), "channel": self.channel_name})

    def said(self, event):
        self.send_json(event["content"])


class Jobs(SyncConsumer):
    def job(self, event):
        async_to_sync(self.channel_layer.group_send)("chat", {"type": "said", "content": event["number"]})


application = ProtocolTypeRouter(
    {
        "websocket": URLRouter([path("async", Chat.as_asgi()), path("sync", SyncChat.as_asgi())]),
        "channel": ChannelNameRouter({"jobs": Jobs.as_asgi()}),
    }
)

if __name__ == "__main__":
    sys.modules["django_chat"] = sys.modules["__main__"]
    execute_from_command_line()
