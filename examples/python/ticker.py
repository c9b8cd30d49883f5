"""Hears a C library's thread.

cc -shared -fPIC ticker.c -o ticker.so -lpubsub -pthread && python ticker.py ./ticker.so
"""

import ctypes
import sys
import threading

import libpubsub

ticker = ctypes.CDLL(sys.argv[1])
broker = libpubsub.Broker()
heard_last = threading.Event()


@broker.on("tick", decode=True)
def show(message: libpubsub.Message[str]) -> None:
    print("tick", message.data)
    if message.data == "3":
        heard_last.set()


if ticker.ticker_start(ctypes.c_void_p(broker.address)) != 0:
    sys.exit("cannot start the ticker")
heard_last.wait()
ticker.ticker_join()
