"""A loopback proxy in front of a test's MLflow server, which fails the requests that it is told to."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FlakyProxy:
    """`fault(handler, number)` gives None to pass a request on, or (status, served): the status to answer
    with, and whether the server gets the request all the same, as it does when a gateway times out.
    `rewrite(handler, body)` gives the body that the server gets."""

    def __init__(self, uri, fault=lambda handler, number: None, rewrite=lambda handler, body: body):
        self.fault, self.paths = fault, []
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                body = rewrite(self, body)
                proxy.paths.append(self.path)
                status, served = proxy.fault(self, len(proxy.paths)) or (None, True)
                answer = b"refused by the proxy"
                if served:
                    upstream = http.client.HTTPConnection(uri.removeprefix("http://"))
                    upstream.request(
                        self.command, self.path, body, {**self.headers, "Content-Length": len(body)}
                    )
                    response = upstream.getresponse()
                    if status is None:
                        status, answer = response.status, response.read()
                    upstream.close()
                self.send_response(status)
                self.send_header("Content-Length", str(len(answer)))
                self.end_headers()
                self.wfile.write(answer)

            do_POST = do_PUT = do_PATCH = do_GET

            def log_message(self, *words):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.uri = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self._http.shutdown()
        self._http.server_close()
