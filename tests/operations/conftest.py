import http.client
import types

import pytest


@pytest.fixture(scope="session")
def get():
    """Requests a path of a port on loopback. The status is None if nothing listens there."""

    def request(port, path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        try:
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            text = reply.read().decode()
            return types.SimpleNamespace(status=reply.status, headers=reply.headers, text=text)
        except ConnectionRefusedError:
            return types.SimpleNamespace(status=None)
        finally:
            connection.close()

    return request
