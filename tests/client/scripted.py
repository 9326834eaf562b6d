"""A loopback server with no model. It shows what the client sent, and misbehaves on request."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from slotline.v1 import inference_pb2 as pb
from slotline.v1 import inference_pb2_grpc

PATIENCE = 60  # seconds: only a hang takes this long


class Scripted(inference_pb2_grpc.InferenceServiceServicer):
    """Each token is the text "x". Replace `answer` to script something else."""

    def __init__(self):
        self.states = [pb.SERVER_STATE_SERVING]  # Health reports each in turn, and stays on the last
        self.requests = []
        self.metadata = []
        self.on_abort = lambda request_id: False

    def answer(self, request, context):
        count = request.max_new_tokens
        for start in range(0, count, 2):
            ids = [7] * min(2, count - start)
            yield pb.GenerateResponse(token_ids=ids, text="x" * len(ids))
        usage = pb.Usage(
            prompt_tokens=len(request.tokens.ids),
            cached_prompt_tokens=1,
            generated_tokens=count,
            preemptions=2,
            draft_tokens=5,
            accepted_draft_tokens=3,
        )
        yield pb.GenerateResponse(finish_reason=pb.FINISH_REASON_LENGTH, usage=usage)

    def GenerateStream(self, request, context):
        self._note(request, context)
        context.send_initial_metadata([("slotline-request-id", request.request_id)])
        yield from self.answer(request, context)

    def Generate(self, request, context):
        self._note(request, context)
        return pb.GenerateResponse(text="x" * request.max_new_tokens)

    def Abort(self, request, context):
        self.metadata.append(dict(context.invocation_metadata()))
        return pb.AbortResponse(aborted=self.on_abort(request.request_id))

    def Health(self, request, context):
        state = self.states.pop(0) if len(self.states) > 1 else self.states[0]
        model = pb.ModelInfo(name="scripted", vocab_size=5000, context_length=4096, has_chat_template=True)
        return pb.HealthResponse(state=state, model=model)

    def _note(self, request, context):
        self.requests.append(request)
        self.metadata.append(dict(context.invocation_metadata()))


def until_cancelled(context):
    ended = threading.Event()
    assert not context.add_callback(ended.set) or ended.wait(PATIENCE)


@contextmanager
def serve_scripted(credentials=None):
    service, server = Scripted(), grpc.server(ThreadPoolExecutor(32))
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(service, server)
    address = "127.0.0.1:0"
    port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    service.target = f"127.0.0.1:{port}"
    server.start()
    try:
        yield service
    finally:
        server.stop(0).wait()
