"""A loopback proxy in front of a test's MLflow server, which fails the requests that it is told to."""

import http.client

from tests.loopback_server import LoopbackServer


class FlakyProxy(LoopbackServer):
    """`fault(handler, number)` gives None to pass a request on, or (status, served): the status to answer
    with, and whether the server gets the request all the same, as it does when a gateway times out.
    `rewrite(handler, body)` gives the body that the server gets."""

    def __init__(self, uri, fault=lambda handler, number: None, rewrite=lambda handler, body: body):
        super().__init__(self._respond)
        self.fault, self.paths = fault, []
        self._upstream, self._rewrite = uri.removeprefix("http://"), rewrite

    def _respond(self, request, body):
        body = self._rewrite(request, body)
        self.paths.append(request.path)
        status, served = self.fault(request, len(self.paths)) or (None, True)
        answer = b"refused by the proxy"
        if served:
            upstream = http.client.HTTPConnection(self._upstream)
            headers = {**request.headers, "Content-Length": len(body)}
            upstream.request(request.command, request.path, body, headers)
            response = upstream.getresponse()
            if status is None:
                status, answer = response.status, response.read()
            upstream.close()
        return status, answer
