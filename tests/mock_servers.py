"""A model server on loopback that speaks three APIs: chat completions, Anthropic's messages and OpenAI's responses."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Say:
    text: str | None
    tokens: tuple[int, int] | None = (1000, 100)  # read and written
    finish: str = "stop"


@dataclass(frozen=True)
class Use:
    tool: str
    arguments: dict | str
    tokens: tuple[int, int] = (1000, 100)


@dataclass(frozen=True)
class Refuse:
    status: int
    message: str
    code: str = "error"
    headers: dict = field(default_factory=dict)
    details: dict = field(default_factory=dict)


class Hang:
    pass


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        write = WRITERS.get(self.path.partition("?")[0])
        if write is None:
            return self.send_error(404)
        self.server.requests.append(request)
        self.server.keys.append(self.headers["Authorization"] or self.headers["X-Api-Key"])
        match answer := self.server.answer(request):
            case Hang():
                self.server.closing.wait()
            case Refuse(status, message, code, headers, details):
                error = {"message": message, "type": code, "code": code, **details}
                self._send(status, "application/json", json.dumps({"type": "error", "error": error}), headers)
            case str():
                self._send(200, "text/html", answer, {})
            case _:
                self._send(200, *write(request, answer, f"id_{len(self.server.requests)}"), {})

    def _send(self, status, kind, body, headers):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Type": kind, "Content-Length": len(body.encode()), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def model_server(answer):
    """`answer(request)` gives a Say, Use, Refuse, Hang or web page. The server has `url`, `requests` and `keys`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.requests, server.keys, server.closing = answer, [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def _completion(request, answer, name):
    choice = {"index": 0, "message": {"role": "assistant", "content": answer.text}, "finish_reason": answer.finish}
    body = {"id": name, "object": "chat.completion", "created": 0, "model": request["model"], "choices": [choice]}
    if answer.tokens:
        read, written = answer.tokens
        body["usage"] = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return "application/json", json.dumps(body)


def _message(request, answer, name):
    if isinstance(answer, Use):
        block = {"type": "tool_use", "id": name, "name": answer.tool, "input": {}}
        delta, stop = {"type": "input_json_delta", "partial_json": json.dumps(answer.arguments)}, "tool_use"
    else:
        block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": answer.text}, "end_turn"
    usage = {"input_tokens": answer.tokens[0], "output_tokens": 0}
    message = {"id": name, "type": "message", "role": "assistant", "model": request["model"], "content": []}
    return _events(
        {"type": "message_start", "message": {**message, "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": answer.tokens[1]}},
        {"type": "message_stop"},
    )


def _response(request, answer, name):
    match answer:
        case Use(tool, str(text)):
            item = {"type": "custom_tool_call", "call_id": name, "name": tool, "input": text}
        case Use(tool, arguments):
            item = {"type": "function_call", "call_id": name, "name": tool, "arguments": json.dumps(arguments)}
        case Say(text):
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    read, written = answer.tokens
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    return _events(
        {"type": "response.created", "response": {"id": name}},
        {"type": "response.output_item.done", "item": {"id": name, **item}},
        {"type": "response.completed", "response": {"id": name, "usage": usage}},
    )


def _events(*events):
    return "text/event-stream", "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


WRITERS = {"/v1/chat/completions": _completion, "/v1/messages": _message, "/v1/responses": _response}
