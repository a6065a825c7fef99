"""Every setting changes a result, or the reply says that it has no effect."""

import json

import pytest

from core.engine.manager import ModelManager
from core.request.groups import SETTINGS
from core.system.settings import ModelSettings
from tests.support.calling import WEATHER, about, encoded, post
from tests.support.random_models import fresh, trained
from tests.support.servers import served
from ui.api.bodies import ALIASES, INERT, Generation


def asks(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


HOT = {"temperature": 5, "top_k": 0, "top_p": 1, "seed": 1, "max_tokens": 30, "ignore_eos": True}
COUNT = asks("Count to 40.") | {"max_tokens": 40}
REPEATING = COUNT | {"repeat_penalty": 50}
DECAYING = HOT | {"top_p_decay": 0.1}
CALLING = asks("Weather in Oslo for 2 days?") | {"tools": [WEATHER]}
STUCK = {"logit_bias": {" the": 100}, "max_tokens": 220}
PICTURE = {"messages": about({"type": "image_url", "image_url": encoded("red-top.png")}), "max_tokens": 1}
VIDEO = {"messages": about({"type": "video_url", "video_url": encoded("red-left.mp4")}), "max_tokens": 1}
ADVICE = "The user greets me.\n</think>\n\nHello! How can I help?"
SCHEMA = {"enum": ["a", "b"]}

# A setting, a value, and the rest of a request whose result it changes.
CHANGES = {
    "temperature": (0, HOT),
    "top_k": (1, HOT),
    "top_p": (0.01, HOT),
    "min_p": (0.9, HOT),
    "seed": (2, HOT),
    "presence_penalty": (50, COUNT),
    "frequency_penalty": (50, COUNT),
    "repeat_penalty": (50, COUNT),
    "repeat_last_n": (0, REPEATING),
    "repetition_penalty": (50, COUNT),
    "no_repeat_ngram_size": (1, COUNT),
    "bad_words_list": ([[0]], {}),
    "min_new_tokens": (30, {"max_tokens": 40}),
    "top_p_decay": (0.1, HOT),
    "top_p_min": (0.9, DECAYING),
    "top_p_reset_ids": (list(range(789)), DECAYING),
    "logit_bias": ([["!", False]], {}),
    "enable_thinking": (False, {}),
    "reasoning_budget_tokens": (1, {}),
    "reasoning_effort": ("minimal", asks("Think hard.")),
    "end_think_token_ids": ([32, 797], {"reasoning_budget_tokens": 1, "max_tokens": 9}),
    "loop_watch": (False, STUCK),
    "reasoning_format": ("deepseek-legacy", {}),
    "max_tokens": (3, {}),
    "stop": (["can"], {}),
    "ignore_eos": (True, {"max_tokens": 30}),
    "stop_words_list": ([[0]], {}),
    "print_stop_words": (True, {"stop": "can"}),
    "eos_token_id": (0, {}),
    "timeout_ms": (1, COUNT),
    "json_schema": (SCHEMA, {}),
    "response_format": ({"type": "json_object", "schema": SCHEMA}, {}),
    "grammar": ('root ::= "a"', {}),
    "tool_choice": ("none", CALLING | {"max_tokens": 60}),
    "parallel_tool_calls": (False, CALLING),
    "tool_call_message_extract_strategy": ("skip_on_failure", CALLING | {"enable_thinking": False, "max_tokens": 5}),
    "n": (2, {}),
    "num_beams": (2, HOT | {"max_tokens": 5}),
    "per_sequence": ([{"temperature": 0}], HOT),
    "top_logprobs": (1, {}),
    **{
        f"return_{name}": (True, {"max_tokens": 1})
        for name in (
            "input_ids",
            "output_ids",
            "softmax_probs",
            "cum_log_probs",
            "logits",
            "all_probs",
            "hidden_states",
        )
    },
    "select_tokens_id": ([1], {"return_logits": True}),
    "select_tokens_str": (["a"], {"return_logits": True}),
    "calculate_loss": (1, {}),
    "task_id": (7, {"max_tokens": 1}),
    "max_input_tokens": (20, asks("Hello", "Hello! How can I help?", "Hello")),
    "adapter_name": ("noise", {"max_tokens": 9}),
    "lora": ([{"id": 0, "scale": 2}], {"max_tokens": 9}),
    "picture_tokens": (16, PICTURE),
    "video_tokens": (60, VIDEO),
    "video_fps": (4, VIDEO),
    "video_max_frames": (2, VIDEO),
    "video_frames": (2, VIDEO),
    "cache_prompt": (False, {}),
    "no_speculation": (True, {}),
    "draft_text": (ADVICE, {}),
    "draft_token_ids": ([1, 2, 3], COUNT | {"enable_thinking": False, "logit_bias": [[1, 99]]}),
    "draft_in_order": (True, {"sp_advice_prompt": "444", "logit_bias": [["4", 100]], "max_tokens": 20}),
    "stream": (True, {}),
    "extra_configs": ({"max_new_tokens": 2}, {}),
    "gen_timeline": (True, {}),
    "custom_prop": ('{"a": 1}', {}),
}
WITHOUT_EFFECT = [
    ("temperature", {"temperature": 1, "num_beams": 2, "max_tokens": 2}),
    ("top_p_min", {"top_p_min": 0.5}),
    ("repeat_penalty", {"repeat_penalty": 1.1, "repetition_penalty": 1.1}),
    ("select_tokens_id", {"select_tokens_id": [1]}),
    ("tool_choice", {"tool_choice": "auto"}),
    ("sp_edit", {"sp_edit": True}),
    ("sp_advice_prompt", {"sp_advice_prompt": "a", "force_disable_sp_run": True}),
    *((name, {name: "a" if name == "chat_id" else True if name.startswith(("can", "using")) else 1}) for name in INERT),
]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    (folder / "tasks.json").write_text(json.dumps([{"task_id": 7, "prompt": "Be brief."}]))
    trained(fresh("model"), folder / "noise", r=4, lora_alpha=64, target_modules=["down_proj"])
    manager = ModelManager(ModelSettings(model="demo", tasks=folder / "tasks.json", lora=[str(folder / "noise")]))
    manager.load()
    with served(manager) as address:
        yield address


def result(address, body):
    """All of a reply that is the same each time."""
    response = post(address, **body)
    if "stream" in response.headers["content-type"] or response.status_code == 408:
        return response.headers["content-type"], response.status_code
    reply = response.raise_for_status().json()
    for choice in reply["choices"]:
        for call in choice["message"].get("tool_calls", ()):
            del call["id"]
    cached, drafts = reply["usage"].pop("prompt_tokens_details"), reply["timings"]["draft_n"]
    return reply["choices"], reply["usage"], reply.get("extra_outputs"), list(reply.get("aux_info", ())), cached, drafts


def test_the_table_is_complete():
    """`video_sound` needs media, and is tested with them."""
    assert {*CHANGES, *INERT, "model", "md5_value", "video_sound"} == {*Generation.model_fields, *SETTINGS}


@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_changes_the_result_under_each_of_its_names(address, name):
    value, rest = CHANGES[name]
    post(address, **rest | {"max_tokens": 0})  # fills the cache, so that only the setting differs
    changed, plain = result(address, rest | {name: value}), result(address, rest)
    speed = name.startswith(("draft_", "no_speculation", "cache_"))
    assert changed[:4] == plain[:4] and changed != plain if speed else changed[:4] != plain[:4]
    others = {key: own for key, own in rest.items() if key != name}
    for alias in ALIASES.get(name, ()):
        assert result(address, others | {alias: value})[:4] == changed[:4]


@pytest.mark.parametrize(("name", "body"), WITHOUT_EFFECT, ids=[name for name, _ in WITHOUT_EFFECT])
def test_a_setting_without_effect_is_named(address, name, body):
    (note,) = post(address, **body).json()["notes"]
    assert note.startswith(f"{name} has no effect: ")


def test_a_task_is_read_once_whatever_follows_it(address):
    first, second = (
        post(
            address,
            task_id="7",
            messages=[{"role": "system", "content": text}, *asks("Hello")["messages"]],
            max_tokens=1,
        )
        for text in "AB"
    )
    assert second.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 5
    assert first.status_code == 200
    assert "use one of 7" in post(address, task_id=8).json()["error"]["message"]


def test_the_oldest_turns_make_way(scripted_server, script):
    script.say("a")
    chat = [{"role": "system", "content": "S"}, *asks("one", "1", "two", "2", "three")["messages"]]
    whole = post(scripted_server, messages=chat).json()["usage"]["prompt_tokens"]
    assert (
        "1 of the oldest turns" in post(scripted_server, messages=chat, max_input_tokens=whole - 1).json()["notes"][0]
    )
    assert [word in script.prompt() for word in ("system\nS", "one", "two", "three")] == [True, False, True, True]
    assert (
        "max_input_tokens allows 5"
        in post(scripted_server, messages=chat, max_input_tokens=5).json()["error"]["message"]
    )


@pytest.mark.parametrize(
    ("body", "content"),
    [
        ({"stop_words_list": [[33, 34]]}, "ABA"),
        ({"stop_words_list": [[33, 34]], "print_stop_words": True}, "ABABC"),
        ({"stop_words_list": [[35, 36]]}, "ABABCD"),
        ({"stop": "B", "min_new_tokens": 7}, "ABA"),
        ({"stop": "<|im_start|>"}, "ABABC"),
    ],
)
def test_stops_end_the_answer_and_never_the_thought(scripted_server, script, body, content):
    script.say("BC</think>ABABC<|im_start|>D")
    message = post(scripted_server, **body).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("BC", content)
