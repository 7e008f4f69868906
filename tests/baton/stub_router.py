"""A gRPC server with the router's API and no model behind it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from baton.client import MAX_MESSAGE_BYTES, RETRY_TRAILER
from baton.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc


class StubRouter(inference_pb2_grpc.InferenceServiceServicer, admin_pb2_grpc.AdminServiceServicer):
    """Echoes token ids, and answers other prompts with "Hello". Some texts make it misbehave."""

    def __init__(self):
        self.requests = []
        self.call_ended = threading.Event()
        self.stopped = threading.Event()
        options = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
        self._server = grpc.server(ThreadPoolExecutor(4), options=options)
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(self, self._server)
        admin_pb2_grpc.add_AdminServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()

    def Generate(self, request, context):
        self.requests.append(request)
        context.add_callback(self.call_ended.set)
        if request.text == "refuse":
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the prompt is too long")
        if request.text == "outage":
            context.abort(grpc.StatusCode.UNAVAILABLE, "no prefill worker is alive")
        if request.text in ("cut", "give up") and not request.HasField("resume"):
            yield inference_pb2.GenerateResponse(text="手", token_ids=[7], resume_token=b"first")
            yield inference_pb2.GenerateResponse(text="!", token_ids=[8, 9], resume_token=b"second")
            context.set_trailing_metadata([(RETRY_TRAILER, "-1")] * (request.text == "give up"))
            context.abort(grpc.StatusCode.UNAVAILABLE, "this router is stopping")
        if request.chat.tools:
            yield inference_pb2.GenerateResponse(reasoning="Hm.")
            yield inference_pb2.GenerateResponse(tool_calls=[{"id": "c", "name": "f", "arguments": "{"}])
            yield inference_pb2.GenerateResponse(tool_calls=[{"arguments": "}"}])
        yield inference_pb2.GenerateResponse(text="Hel", token_ids=request.token_ids.ids)
        if request.text == "hang":
            self.call_ended.wait()
        yield inference_pb2.GenerateResponse(
            text="lo", finish_reason=inference_pb2.FINISH_REASON_STOP, usage={}
        )

    def Status(self, request, context):
        worker = admin_pb2.WorkerStatus(id="decode-0", role="decode", state="ready", pid=7, total_blocks=9)
        return admin_pb2.StatusResponse(workers=[worker])

    def Drain(self, request, context):
        self.requests.append(request)
        return admin_pb2.DrainResponse()

    def Scale(self, request, context):
        self.requests.append(request)
        return admin_pb2.ScaleResponse()

    def Shutdown(self, request, context):
        threading.Timer(0.3, self._stop).start()
        return admin_pb2.ShutdownResponse()

    def _stop(self):
        self.stopped.set()
        self._server.stop(0)
