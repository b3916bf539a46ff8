import subprocess
import sys

DROPS_ITS_ONLY_CHANNEL = """
import gc, threading
from feedline.transport import background, channels, credentials

async def used_and_closed():
    async with channels.connect("127.0.0.1:1", credentials.load()) as channel:
        return [channel]

held = background.submit(used_and_closed()).result()
threads = set(threading.enumerate())
held.clear()
gc.collect()
assert set(threading.enumerate()) == threads
"""


def test_collecting_the_last_channel_does_not_stop_grpc_under_the_event_loop():
    """Stopping closed a socket that the loop was about to read, and printed a traceback at exit."""
    subprocess.run([sys.executable, "-P", "-c", DROPS_ITS_ONLY_CHANNEL], check=True)
