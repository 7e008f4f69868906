"""An OTLP collector on loopback, which keeps the spans that it is sent."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __enter__(self):
        self.spans = []  # Each with the name of its service.
        self._server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        self.endpoint = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None)

    def Export(self, request, context):
        for batch in request.resource_spans:
            (service,) = (a.value.string_value for a in batch.resource.attributes if a.key == "service.name")
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()
