"""A WSGI application. `/slow?100` takes 100 ms."""

import os
import time


def application(request, start_response):
    request["wsgi.input"].read()
    if request["PATH_INFO"] == "/slow":
        time.sleep(int(request["QUERY_STRING"]) / 1000)
    body = os.environ["VERSION"].encode()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
