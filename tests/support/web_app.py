"""The web server that the gateway's tests and benchmarks run in a sandbox, on port 8000."""

import base64
import hashlib
import json
import secrets
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

BLOCK = bytes(range(256)) * 1024
STATE = {"instance": secrets.token_hex(4), "sent": 0, "posts": 0, "held": 0, "messages": 0}
RELEASED = threading.Semaphore(0)
PAGE = b"""<!doctype html><title>App</title><p id="last"></p><script>
function connect() {
  window.socket = new WebSocket(location.origin.replace("http", "ws") + "/socket");
  socket.onmessage = event => last.textContent = event.data;
  socket.onopen = () => socket.send("hello");
  socket.onclose = () => last.textContent = "closed";
}
connect();
</script>"""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        getattr(self, f"get_{url.path.strip('/')}", self.get_echo)()

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.serve
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def head(self, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def reply(self, body, **headers):
        self.head(content_length=len(body), **headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def read_body(self):
        if self.headers["Transfer-Encoding"] == "chunked":
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()
        left = int(self.headers["Content-Length"] or 0)
        while left and (data := self.rfile.read1(min(left, len(BLOCK)))):
            left -= len(data)
            yield data

    def hold(self):
        STATE["held"] += 1
        RELEASED.acquire()
        STATE["held"] -= 1

    def get_echo(self):
        if "hold" in self.query:
            self.hold()
        digest = hashlib.md5()
        for data in self.read_body():
            digest.update(data)
        STATE["posts"] += self.command == "POST"
        seen = {"method": self.command, "target": self.path, "headers": self.headers.items()}
        seen |= {"md5": digest.hexdigest(), "peer_port": self.client_address[1]}
        self.reply(json.dumps(STATE | seen).encode(), content_type="application/json")

    def get_release(self):
        RELEASED.release()
        self.reply(b"")

    def get_page(self):
        self.reply(PAGE, content_type="text/html")

    def get_ok(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    def get_raw(self):
        self.wfile.write(self.query["bytes"].encode())
        self.close_connection = True

    def get_blocks(self):
        count, STATE["sent"] = int(self.query["count"]), 0
        self.head(content_length=count * len(BLOCK))
        for _ in range(count):
            self.wfile.write(BLOCK)
            STATE["sent"] += len(BLOCK)

    def get_sink(self):
        self.reply(str(sum(map(len, self.read_body()))).encode())

    def get_events(self):
        self.head(content_type="text/event-stream", connection="close")
        self.wfile.write(b"data: first\n\n")
        self.hold()
        self.wfile.write(b"data: second\n\n")

    def get_socket(self):
        """Answer each text with a count of all messages so far, and echo each binary message."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        self.head(101, connection="Upgrade", upgrade="websocket", sec_websocket_accept=accept)
        self.close_connection = True
        while len(start := self.rfile.read(2)) == 2:
            size = start[1] & 127
            if size >= 126:
                size = int.from_bytes(self.rfile.read(2 if size == 126 else 8))
            mask = (self.rfile.read(4) * (size // 4 + 1))[:size]
            data = (int.from_bytes(self.rfile.read(size)) ^ int.from_bytes(mask)).to_bytes(size)
            if start[0] & 15 == 1:
                STATE["messages"] += 1
                data += f" {STATE['messages']}".encode()
            length = bytes([len(data)]) if len(data) < 126 else b"\x7f" + len(data).to_bytes(8)
            self.wfile.write(start[:1] + length + data)


class Server(ThreadingHTTPServer):
    request_queue_size = 2048

    def handle_error(self, *_):
        pass


class Ipv6Server(Server):
    address_family = socket.AF_INET6


if __name__ == "__main__":
    server = Server(("0.0.0.0", 8000), Handler)
    threading.Thread(target=Ipv6Server(("::1", 8006), Handler).serve_forever).start()
    silent = socket.create_server(("", 8009), backlog=2048)
    print("ready", flush=True)
    server.serve_forever()
