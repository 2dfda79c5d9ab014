"""A stand-in for a server's program. It asks the test what to do, which then serves its port."""

import json
import os
import socket
import subprocess
import sys
import time

if __name__ == "__main__":
    # Like a server's engine, the helper is a process of its own that does not end when asked to.
    helper = subprocess.Popen(["bash", "-c", "trap '' TERM; exec sleep 600"])
    told = {"words": sys.argv[1:], "processes": [os.getpid(), helper.pid], "env": {**os.environ}}
    with socket.create_connection(("127.0.0.1", int(os.environ["STAND_IN_PORT"]))) as test:
        test.sendall(json.dumps(told).encode() + b"\n")
        text, status = json.loads(test.makefile().readline())
    print(text, flush=True)
    if status is None:
        time.sleep(600)
    sys.exit(status)
