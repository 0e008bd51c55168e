"""A loopback file server that can truncate a download."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


@contextmanager
def serve_files(files, truncated=()):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(files[self.path[1:]])))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            body = files[self.path[1:]]
            self.wfile.write(body[: len(body) // 2] if self.path[1:] in truncated else body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
