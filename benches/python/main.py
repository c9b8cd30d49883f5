"""Measures the Python package against its peers, in one process.

    FEEDER=feeder.so python main.py [ID-PREFIX...]

Prints one tab-separated line for each figure; benches/report.py makes a table of them.
"""

import callbacks
import flood
import mailboxes
import native_thread
import network
import processes

for topic in (callbacks, mailboxes, flood, native_thread, network, processes):
    topic.run()
