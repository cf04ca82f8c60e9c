"""Runs a shell command on a terminal of its own, and answers its questions in order.

usage: terminal.py COMMAND [QUESTION ANSWER]...
"""

import fcntl
import os
import pty
import struct
import sys
import termios
import time

command, *dialogue = sys.argv[1:]
pid, terminal = pty.fork()
if pid == 0:
    os.execvpe("sh", ["sh", "-ec", command], {**os.environ, "TERM": "xterm", "NO_COLOR": "1"})
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))

unanswered = b""
while True:
    try:
        printed = os.read(terminal, 4096)
    except OSError:
        break
    sys.stdout.buffer.write(printed.replace(b"\r\n", b"\n"))
    sys.stdout.flush()
    unanswered += printed
    if dialogue and dialogue[0].encode() in unanswered:
        question, answer, *dialogue = dialogue
        # What is typed before the echo goes off is thrown away.
        while "password" in question.lower() and termios.tcgetattr(terminal)[3] & termios.ECHO:
            time.sleep(0.01)
        os.write(terminal, f"{answer}\n".encode())
        unanswered = b""

status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
sys.exit(f"it has not asked {dialogue[0]!r}" if dialogue else status)
