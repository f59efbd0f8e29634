"""Real servers on loopback, each ended by its own process id."""

import base64
import contextlib
import http.server
import itertools
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import urllib.parse

import psutil
from making import BIN, ROOT

from pipelines.runtime.cluster.connection import IDLE_MONITORS

# The system gives ports from 32768 on to any socket, and Ray's workers take those below 20000. One of either kind
# could be taken before its server has started. Each process of a parallel test run has a thousand of its own.
_ports = itertools.count(20000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12))


def free_port():
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(command, port, **options):
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    process = psutil.Popen([str(word) for word in command], **options)
    try:
        wait_until(lambda: is_listening(port) or process.poll() is not None)
        assert process.poll() is None, f"{command[0]} exited"
        yield process
    finally:
        kill_family(process)


def ray_environment(home):
    """A scratch home, whose bootstrap file keeps Ray from asking cloud metadata addresses."""
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    own = {"HOME": str(home), "PATH": f"{BIN}:{os.environ['PATH']}", "RAY_AUTH_TOKEN": "a" * 64}
    return os.environ | IDLE_MONITORS | own


def kill_family(process):
    with contextlib.suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                member.kill()
    process.wait()


def can_unshare(*options):
    """Whether this process may have namespaces of its own."""
    return (
        bool(shutil.which("unshare"))
        and not subprocess.run(["unshare", *options, "true"], capture_output=True).returncode
    )


def with_tmpfs(folder, size):
    """The start of a command for which `folder` is a new, empty disk."""
    return ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"', str(folder)]


def noting_lookups(file):
    """Variables under which every Python process adds each host that it looks up to `file`."""
    (folder := file.with_suffix(".site")).mkdir()
    usual = (ROOT / "tests/support/startup/sitecustomize.py").read_text()
    (folder / "sitecustomize.py").write_text(
        f"{usual}\n"
        "import sys\n"
        "def note(event, arguments):\n"
        "    if event in ('socket.getaddrinfo', 'socket.gethostbyname', 'socket.gethostbyaddr') and arguments[0]:\n"
        f"        with open({str(file)!r}, 'a') as notes:\n"
        "            print(arguments[0], file=notes)\n"
        "sys.addaudithook(note)\n"
    )
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}


class Watcher:
    """Notes every process that a command starts, and every address that they connect to or listen on."""

    def __init__(self, process):
        self.process, self.family, self.peers = process, set(), set()
        self.listening = set()

    def look(self):
        with contextlib.suppress(psutil.Error):
            self.family |= {self.process, *self.process.children(recursive=True)}
        ids = {member.pid for member in self.family}
        links = [link for link in psutil.net_connections() if link.pid in ids]
        self.listening |= {link.laddr for link in links if link.status == psutil.CONN_LISTEN}
        remote = [link.raddr for link in links if link.raddr]
        # A name lookup is too brief to be seen reliably here: `noting_lookups` is for those.
        self.peers |= {address.ip for address in remote if address.port != 53}

    def until(self, condition, seconds=300):
        def looked():
            self.look()
            time.sleep(0.4)
            return condition()

        wait_until(looked, seconds)

    def survivors(self):
        alive = []
        for member in self.family:
            with contextlib.suppress(psutil.Error):
                if member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                    alive.append(member)
        return alive


@contextlib.contextmanager
def web_server(root, ranges=True, login=None):
    """Serves a folder. It notes the bytes that it sends, counts HEADs, and fails the next `failures` requests."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            file = root / urllib.parse.unquote(self.path).lstrip("/")
            if login and self.headers["Authorization"] != f"Basic {base64.b64encode(login.encode()).decode()}":
                return self.send_error(401)
            if server.failures > 0:
                server.failures -= 1
                return self.send_error(503)
            if not file.is_file():
                return self.send_error(404)
            content, wanted = file.read_bytes(), re.findall(r"\d+", self.headers.get("Range", "") if ranges else "")
            content = content[int(wanted[0]) : int(wanted[1]) + 1] if wanted else content
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(len(content)))
            if wanted:
                last = int(wanted[0]) + len(content) - 1
                self.send_header("Content-Range", f"bytes {wanted[0]}-{last}/{file.stat().st_size}")
            self.end_headers()
            if self.command == "GET":
                server.sent.append(len(content))
                self.wfile.write(content)
            else:
                server.heads += 1

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.sent, server.failures = f"http://127.0.0.1:{server.server_port}", [], 0
        server.heads = 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
