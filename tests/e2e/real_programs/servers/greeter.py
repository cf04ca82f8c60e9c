"""A gRPC server with the standard health service. If it uses `greeter`, it passes each call on."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

is_warm = False
inner = None
if "GREETER_HOST" in os.environ:
    options = [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]
    channel = grpc.insecure_channel("{GREETER_HOST}:{GREETER_PORT}".format_map(os.environ), options)
    inner = channel.unary_unary("/test.Greeter/Greet")


def greet(request, context):
    if not is_warm:
        context.abort(grpc.StatusCode.UNAVAILABLE, "called while NOT_SERVING")
    if inner:
        return inner(request)
    time.sleep(0.03)
    return os.environ["VERSION"].encode()


def chat(requests, _):
    for _ in requests:
        yield os.environ["VERSION"].encode()


methods = {
    "Greet": grpc.unary_unary_rpc_method_handler(greet),
    "Chat": grpc.stream_stream_rpc_method_handler(chat),
}
handler = grpc.method_handlers_generic_handler("test.Greeter", methods)
server = grpc.server(ThreadPoolExecutor(64), [handler])
checks = health.HealthServicer()
health_pb2_grpc.add_HealthServicer_to_server(checks, server)
server.add_insecure_port("{HOST}:{PORT}".format_map(os.environ))

# It listens before it can serve, so only a check that reads the status keeps calls away.
checks.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
server.start()
time.sleep(0.5)
is_warm = True
checks.set("", health_pb2.HealthCheckResponse.SERVING)
server.wait_for_termination()
