"""Requests that the API's tests have in common."""

import base64
import json

import anthropic
import httpx2
import openai

from core.engine.manager import ModelManager
from core.engine.shares import Shares
from core.media.urls import UrlReader
from core.request.groups import Detail
from core.speech.listener import Transcripts
from core.system.settings import ModelSettings
from tests.support.toy import MEDIA
from ui.api.media import MediaReader

HELLO, GREETING = [{"role": "user", "content": "Hello"}], "Hello! How can I help?"
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the forecast.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city", "days"],
        },
    },
}
CLIENT = httpx2.Client(timeout=60, headers={"Content-Type": "application/json"})


def media_reader():
    """For text alone."""
    manager = ModelManager(ModelSettings())
    return MediaReader(UrlReader(), Transcripts(manager.listener), Shares(None, Detail()), manager.eyes, "")


def client_of(address, key="none"):
    return openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0)


def send(address, path, **body):
    return CLIENT.post(address + path, content=json.dumps(body))


def answer(address, path, **body):
    response = send(address, path, **body)
    assert response.status_code == 200, response.text
    return response.json()


def events(address, path, **body):
    """What follows `data:` in a stream, read as JSON where it is an object."""
    lines = [line[5:].strip() for line in send(address, path, **body).text.split("\n") if line.startswith("data:")]
    return [json.loads(line) if line.startswith("{") else line for line in lines]


def post(address, **body):
    return send(address, "/v1/chat/completions", **{"messages": HELLO} | body)


def encoded(name):
    return base64.b64encode((MEDIA / name).read_bytes()).decode()


def as_url(path):
    return f"data:;base64,{base64.b64encode(path.read_bytes()).decode()}"


def about(part, question="Describe the picture."):
    return [{"role": "user", "content": [part, {"type": "text", "text": question}]}]


def picture_at(url):
    return about({"type": "image_url", "image_url": {"url": url}})


def raw(question, *, thinking=False):
    opening = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n<think>\n"
    return opening if thinking else opening + "\n</think>\n\n"


def xml_call(name="get_weather", **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


THINK = {"type": "enabled", "budget_tokens": 1024}


def messages_of(address, key="none"):
    return anthropic.Anthropic(base_url=address, api_key=key, max_retries=0).messages


def streamed(address, **body):
    with messages_of(address).stream(model="any", max_tokens=2000, **body) as stream:
        return stream.get_final_message()
