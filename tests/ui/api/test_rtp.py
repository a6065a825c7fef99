"""RTP-LLM's raw requests, and its settings in a chat request."""

import json
import math

import pytest

from tests.support.calling import GREETING, HELLO, WEATHER, answer, encoded, events, post, raw, send

THOUGHT = f"The user greets me.\n</think>\n\n{GREETING}"
DEFAULTS = {
    "max_new_tokens": 1000, "max_input_tokens": 32000, "max_thinking_tokens": 32000, "end_think_token_ids": [],
    "in_think_mode": False, "num_beams": 1, "num_return_sequences": 0, "top_k": 1, "top_p": 0, "temperature": 1.0,
    "repetition_penalty": 1.0, "min_new_tokens": 0, "no_repeat_ngram_size": None, "random_seed": None,
    "top_p_decay": None, "top_p_min": None, "top_p_reset_ids": None, "stop_words_str": [], "stop_words_list": [],
    "bad_words_list": None, "eos_token_id": None, "pad_token_id": None, "bos_token_id": None,
    "using_hf_sampling": False, "print_stop_words": False, "timeout_ms": -1, "chat_id": None, "task_id": None,
    "request_format": "raw", "calculate_loss": 0, "return_logits": False, "return_incremental": False,
    "return_hidden_states": False, "select_tokens_str": [], "select_tokens_id": [], "return_input_ids": False,
    "return_output_ids": False, "md5_value": "", "custom_prop": "{}", "sp_advice_prompt": "",
    "sp_advice_prompt_token_ids": [], "sp_edit": False, "force_disable_sp_run": False, "return_cum_log_probs": False,
    "return_all_probs": False, "return_softmax_probs": False, "can_use_pd_separation": True, "gen_timeline": False,
    "adapter_name": None, "is_streaming": False, "tool_call_message_extract_strategy": "default",
    "global_request_id": -1,
}  # fmt: skip


def generate(server, prompt=None, **config):
    return answer(server, "/generate", prompt=prompt or raw("Hello"), generate_config=config)


def test_a_whole_config_with_every_field(server):
    reply = generate(server, **DEFAULTS)
    assert (reply["response"], reply["finished"], reply["aux_info"]["custom_prop"]) == (GREETING, True, "{}")
    assert set(reply) == {"response", "finished", "aux_info", "notes"}
    assert not any("in Mull" in note for note in reply["notes"])  # each field is known


def test_loose_values_override_the_objects(server):
    assert (
        answer(server, "/generate", prompt=raw("Hello"), generation_config={"max_new_tokens": 3}, gen_length=1)[
            "response"
        ]
        == "Hello"
    )
    assert post(server, extra_configs={"max_new_tokens": 3}, max_tokens=2).json()["usage"]["completion_tokens"] == 2


def test_the_numbers_agree_with_each_other(server):
    flags = {
        f"return_{name}": True for name in ("input_ids", "output_ids", "softmax_probs", "cum_log_probs", "all_probs")
    }
    reply = generate(
        server,
        **flags,
        output_logits=True,
        select_tokens_id=[789, 5],
        select_tokens_str=["AB"],
        calculate_loss=2,
        gen_timeline=True,
    )
    aux, probs = reply["aux_info"], reply["all_probs"]
    assert (len(reply["input_ids"][0]), len(reply["output_ids"][0])) == (aux["input_len"], aux["output_len"])
    assert aux["cum_log_probs"][0] == pytest.approx(sum(map(math.log, aux["softmax_probs"])))
    assert [logit - reply["logits"][0] for logit in reply["logits"]] == pytest.approx(
        [math.log(probs[n] / probs[789]) for n in (789, 5, 32, 33)], abs=1e-3
    )
    assert (len(reply["loss"]), aux["reuse_len"]) == (aux["input_len"] - 1, 0)
    assert generate(server, calculate_loss=1)["loss"] == pytest.approx(
        math.exp(sum(reply["loss"]) / len(reply["loss"]))
    )
    assert sum(phase["ms"] for phase in aux["timeline"]) == pytest.approx(aux["cost_time"])


def test_sequences_come_as_lists_each_with_its_own_settings(server):
    assert generate(server, num_return_sequences=1)["response"] == [GREETING]
    reply = generate(
        server,
        num_return_sequences=3,
        temperature=[0, 9, 0],
        top_k=[0],
        random_seed=[1, 2, 3],
        bad_words_list=[[], [], [[0]]],
        max_new_tokens=8,
    )
    assert [text.startswith("Hello!") for text in reply["response"]] == [True, False, False]
    assert (reply["response"][2][:5], len(reply["aux_info"])) == ("Hello", 3)


@pytest.mark.parametrize("stream", [False, True])
def test_beams_come_at_the_end_best_first(server, stream):
    body = {
        "prompt": raw("Hello"),
        "num_beams": 3,
        "max_new_tokens": 6,
        "return_cum_log_probs": True,
        "num_return_sequences": 2,
    }
    (reply,) = events(server, "/generate", **body, stream=True) if stream else [answer(server, "/generate", **body)]
    first, second = reply["aux_info"]
    assert (reply["response"], len(set(first["beam_responses"]))) == (first["beam_responses"][:2], 3)
    assert first["cum_log_probs"] > second["cum_log_probs"]


def test_a_budget_of_zero_is_none_under_this_name_only(server):
    prompt = raw("Hello", thinking=True)
    assert generate(server, prompt, in_think_mode=True, max_thinking_tokens=0)["response"] == THOUGHT
    assert generate(server, prompt, in_think_mode=True, max_thinking_tokens=2)["response"].startswith(
        "The user\n</think>\n\n"
    )
    assert generate(server, prompt, reasoning_budget_tokens=0)["response"].startswith("\n</think>\n\n")


def test_messages_in_each_form_with_balanced_tags(server):
    forms = [
        {"messages": HELLO},
        {"prompt": HELLO},
        {"prompt": json.dumps(HELLO), "generate_config": {"request_format": "chatapi"}},
    ]
    assert {answer(server, "/generate", **form)["response"] for form in forms} == {f"<think>\n{THOUGHT}"}
    asked = [{"role": "user", "content": "Weather in Oslo for 2 days?"}]
    assert (
        answer(server, "/generate", messages=asked, tools=[WEATHER])["tool_calls"][0]["function"]["name"]
        == "get_weather"
    )


def test_a_batch_with_pictures(server):
    question = "Describe the picture."
    prompts = [
        raw(f"<|vision_start|><|image_pad|><|vision_end|>{question}"),
        raw("Hello"),
        [{"role": "user", "content": question}],
    ]
    images = [[encoded("red-top.png")], [], [encoded("black-bottom.webp")]]
    batch = answer(server, "/generate", prompt_batch=prompts, images=images, in_think_mode=False)["response_batch"]
    assert [reply["response"] for reply in batch] == [
        "A red shape at the top.",
        GREETING,
        "A black shape at the bottom.",
    ]


def test_a_stream_has_all_so_far_or_only_what_is_new(server):
    *whole, done = events(server, "/generate", prompt=raw("Hello"), yield_generator=True, return_hidden_states=True)
    assert (done, whole[0]["response"], whole[-1]["response"]) == ("[done]", "Hello", GREETING)
    assert [chunk["finished"] for chunk in whole] == [False] * (len(whole) - 1) + [True]
    assert whole[0]["hidden_states"] != whole[1]["hidden_states"]
    new = events(server, "/generate", prompt=raw("Hello"), stream=True, return_incremental=True, return_output_ids=True)
    assert "".join(chunk["response"] for chunk in new) == GREETING
    assert [token for chunk in new for token in chunk["output_ids"][0]] == generate(server, return_output_ids=True)[
        "output_ids"
    ][0]


def test_the_config_hash_leaves_out_length_seed_and_time(server):
    def digest(**config):
        return generate(server, **{"max_new_tokens": 1} | config)["aux_info"]["md5_value"]

    assert digest(top_k=3, top_p=0.5) == digest(
        top_p=0.5, top_k=[3], max_new_tokens=2, random_seed=4, timeout_ms=9999, chat_id="a", md5_value="b"
    )
    assert digest(top_k=3) != digest(top_k=4)


@pytest.mark.parametrize(
    ("config", "code"),
    [
        ({"top_k": "5"}, 604),
        ({"max_new_tokens": 1.5}, 604),
        ({"in_think_mode": 1}, 604),
        ({"stop_words_list": [5]}, 604),
        ({"temperature": [1, "a"], "num_return_sequences": 2}, 604),
        ({"top_k": -1}, 507),
        ({"top_p": 1.5}, 507),
        ({"max_new_tokens": -1}, 507),
        ({"max_thinking_tokens": -2}, 507),
        ({"repetition_penalty": 0}, 507),
        ({"calculate_loss": 3}, 507),
        ({"temperature": [1, 2]}, 507),
        ({"select_tokens_id": [808]}, 507),
        ({"num_return_sequences": 3, "num_beams": 2}, 507),
        ({"return_incremental": True}, 507),
        ({"task_id": "none"}, 507),
        ({"adapter_name": "none"}, 507),
        ({"adapter_name": ["a", "b"]}, 507),
        ({"tool_call_message_extract_strategy": "guess"}, 507),
        ({"max_new_tokens": 30000, "is_streaming": True, "return_all_probs": True, "num_return_sequences": 9}, 507),
    ],
    ids=str,
)
def test_a_wrong_field_is_named_with_rtp_llms_code(server, config, code):
    response = send(server, "/generate", prompt="a", generate_config=config)
    error = response.json()
    assert (response.status_code, error["error_code"], error["error_code_str"][:4]) == (400, code, f"{code}_")
    assert error["message"].startswith(next(iter(config)))


def test_other_failures_have_its_codes_too(server):
    assert send(server, "/generate", prompt="Hello " * 40000).json()["error_code"] == 511
    assert send(server, "/generate", prompt="a", timeout_ms=1, ignore_eos=True).json()["error_code"] == 603
    assert (
        send(server, "/generate", messages=HELLO, prompt="a").json()["message"].startswith("prompt: send exactly one")
    )
    assert post(server, extra_configs={"top_k": "5"}).json()["error"]["param"] == "top_k"


def test_a_stream_of_many_sequences_loses_nothing_between_its_chunks(server):
    body = {"prompt_batch": [raw("Hello")] * 3, "num_return_sequences": 8, "return_incremental": True, "n_probs": 1}
    *chunks, done = events(server, "/generate", **body, yield_generator=True, stream=False)
    texts = {"".join(chunk["response_batch"][p]["response"][n] for chunk in chunks) for p in range(3) for n in range(8)}
    assert (texts, done, chunks[-1]["notes"][0][:21]) == ({GREETING}, "[done]", "n_probs has no effect")
    assert "at most 256" in send(server, "/generate", prompt_batch=["a"] * 33, num_return_sequences=8).json()["message"]
