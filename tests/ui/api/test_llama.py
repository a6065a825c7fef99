"""llama.cpp's routes."""

from dataclasses import replace

import pytest

from core.prompt.infill import Infill
from tests.support.calling import CLIENT, GREETING, HELLO, about, answer, client_of, encoded, events, raw, send
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of, served

SEEING = raw("<__media__>Describe the picture.")


def test_a_completion(server):
    reply = answer(server, "/completion", prompt=raw("Hello"), return_tokens=True, n_probs=2, seed=5)
    assert (reply["content"], reply["stop_type"], reply["prompt"]) == (GREETING, "eos", raw("Hello"))
    assert reply["tokens"] == [entry["id"] for entry in reply["completion_probabilities"]]
    assert (len(reply["tokens"]), reply["generation_settings"]["seed"]) == (reply["tokens_predicted"], 5)
    assert answer(server, "/detokenize", tokens=reply["tokens"])["content"] == GREETING + "<|im_end|>"


def test_a_raw_reply_keeps_its_tags_and_its_stops_reach_the_thought(server):
    prompt = raw("Hello", thinking=True)
    assert answer(server, "/completion", prompt=prompt)["content"] == f"The user greets me.\n</think>\n\n{GREETING}"
    cut = answer(
        server,
        "/completion",
        prompt=prompt,
        stop=["greets"],
        response_fields=["content", "stopping_word", "stop_type", "timings/draft_n", "a/b"],
        force_disable_sp_run=True,
    )
    assert cut == {"content": "The user ", "stopping_word": "greets", "stop_type": "word", "timings/draft_n": 0}


def test_every_form_of_prompt(server):
    tokens = answer(server, "/tokenize", content=raw("Hello"))["tokens"]
    mixed = [tokens[0], raw("Hello").removeprefix("<|im_start|>")]
    seeing = [{key: SEEING, "multimodal_data": [encoded("red-top.png")]} for key in ("prompt_string", "prompt")]
    for single in (tokens, mixed, [raw("Hello")], {"prompt_string": raw("Hello")}):
        assert answer(server, "/completions", prompt=single)["content"] == GREETING
    replies = answer(server, "/completion", prompt=[raw("Hello"), tokens, mixed, *seeing])
    assert [(r["index"], r["content"]) for r in replies] == list(
        enumerate([GREETING] * 3 + ["A red shape at the top."] * 2)
    )


def test_a_clip_is_sniffed_and_a_typed_pad_takes_no_file(server):
    clip = {"prompt_string": raw("<__media__>Which way does it move?"), "multimodal_data": [encoded("blue-up.mp4")]}
    assert answer(server, "/completion", prompt=clip)["content"] == "It moves up."
    counts = [
        answer(
            server,
            "/completion",
            prompt={"prompt_string": text, "multimodal_data": [encoded("red-top.png")]},
            n_predict=0,
        )["tokens_evaluated"]
        for text in (SEEING, "<|image_pad|>" + SEEING)
    ]
    assert counts[1] == counts[0] + 1


def test_no_tokens_only_fills_the_cache(server):
    first, second = (answer(server, "/completion", prompt="A new prompt to keep.", n_predict=n) for n in (0, 1))
    assert (first["content"], first["tokens_predicted"], first["stop_type"]) == ("", 0, "limit")
    assert (second["timings"]["prompt_n"], second["tokens_cached"]) == (1, second["tokens_evaluated"] - 1)


def test_a_stream_has_whole_characters_and_no_done(server):
    *chunks, last = events(server, "/completion", prompt=raw("Say hello in Chinese."), stream=True)
    assert "".join(chunk["content"] for chunk in chunks) == "你好，世界！🌍"
    assert [(chunk["stop"], len(chunk["tokens"]), chunk["tokens_predicted"]) for chunk in chunks] == [
        (False, 1, n + 1) for n in range(len(chunks))
    ]
    assert (last["stop"], last["content"], last["tokens_predicted"]) == (True, "", len(chunks))
    assert {chunk["tokens_evaluated"] for chunk in chunks} == {last["tokens_evaluated"]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "prompt",
    [[], "", None, 5, [[[1]]], [1, [2]], [808], [-1], [True], ["a", []], ["a"] * 129,
     {"prompt_string": "<__media__>"},
     {"prompt_string": "a", "multimodal_data": ["AAAA"]},
     {"prompt_string": "<__media__>", "multimodal_data": ["AAAA"]}],
    ids=lambda prompt: str(prompt)[:20],
)  # fmt: skip
def test_a_bad_prompt_is_a_400_that_names_it(server, prompt, stream):
    error = send(server, "/completion", prompt=prompt, stream=stream).json()["error"]
    assert (error["code"], error["type"], error["message"][:6]) == (400, "invalid_request_error", "prompt")


def test_errors_use_the_callers_names_and_give_sizes(server):
    assert send(server, "/completion", prompt="a", n_predict="many").json()["error"]["param"] == "n_predict"
    assert send(server, "/completion", prompt="a", n_cmpl=3, num_beams=2).json()["error"]["param"] == "n_cmpl"
    error = send(server, "/completion", prompt=[5] * 40000).json()["error"]
    assert (error["type"], error["n_prompt_tokens"], error["n_ctx"]) == ("exceed_context_size_error", 40000, 32768)


def test_a_bad_prompt_in_a_list_leaves_none_running(loaded):
    manager = manager_of(loaded)
    with served(manager) as address:
        assert send(address, "/completion", prompt=["a", [808]], ignore_eos=True).status_code == 400
        assert all(stream.cancelled for job in manager.engine.inner._scheduler.jobs for stream in job.streams)


def test_tokenize(server):
    def tokens(**body):
        return answer(server, "/tokenize", **body)["tokens"]

    assert (tokens(), tokens(content=[5, "<|im_end|>"], add_special=True)) == ([], [5, 789])
    assert max(tokens(content="<|im_end|>", parse_special=False)) < 789
    assert [token["piece"] for token in tokens(content="aé<|im_end|>", with_pieces=True)] == [
        "a",
        [195],
        [169],
        "<|im_end|>",
    ]
    assert send(server, "/detokenize", tokens=[808]).json()["error"]["param"] == "tokens"


def test_an_applied_template_can_be_completed(server):
    assert answer(server, "/apply-template", messages=HELLO, enable_thinking=False) == {"prompt": raw("Hello")}
    messages = about({"type": "image_url", "image_url": encoded("red-top.png")})
    assert answer(server, "/apply-template", messages=messages, reasoning_effort="none")["prompt"] == SEEING


def test_props(server, loaded):
    props = CLIENT.get(f"{server}/props").json()
    assert (props["model_alias"], props["media_marker"], props["eos_token"]) == ("demo", "<__media__>", "<|im_end|>")
    assert (props["modalities"]["vision"], props["default_generation_settings"]["n_ctx"]) == (True, 32768)
    assert props["chat_template"] == loaded.prompts.template.source


@pytest.mark.parametrize("end", ["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"])
def test_infill(scripted_server, script, end):
    script.say(f"m{end}more")
    extra = [{"text": "x<|im_end|>"}, {"text": "y", "filename": "b"}]
    reply = answer(
        scripted_server, "/infill", input_prefix="p", prompt="q", input_suffix="<|fim_middle|>", input_extra=extra
    )
    assert (reply["content"], reply["prompt"]) == (
        "m",
        "<|repo_name|>myproject\n<|file_sep|>tmp\nx<|im_end|><|file_sep|>b\ny<|file_sep|>filename\n"
        "<|fim_prefix|>pq<|fim_suffix|><|fim_middle|><|fim_middle|>",
    )
    assert (script.states[0].read.count(803), 789 in script.states[0].read) == (1, False)


def test_infill_keeps_what_is_near_the_gap(loaded):
    tokenizer = loaded.prompts.tokenizer
    room = len(Infill("", "").tokens(tokenizer, 100)) + 8

    def text(*parts):
        return tokenizer.decode(Infill(*parts).tokens(tokenizer, room))

    assert text("0123456789", "0123456789", [("a", "b")]).endswith(
        "t\n<|file_sep|>filename\n<|fim_prefix|>456789<|fim_suffix|>01<|fim_middle|>"
    )
    assert "myproject\n456789<|file_sep|>filename" in text("1", "2", [("a", "0123456789")])


def test_an_applied_template_is_trimmed_as_the_chat_would_be(server):
    chat = [*HELLO, {"role": "assistant", "content": GREETING}, *HELLO]
    assert answer(server, "/apply-template", messages=chat, max_input_tokens=20)["prompt"] == raw(
        "Hello", thinking=True
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/completion", {"prompt": "Hello " * 700, "max_tokens": 3}),
        ("/v1/completions", {"prompt": "Hello " * 700, "max_tokens": 3}),
        ("/chat/completions", {"messages": [{"role": "user", "content": "Hello " * 700}], "max_tokens": 3}),
        ("/responses", {"input": "Hello " * 700, "max_output_tokens": 3}),
    ],
)
def test_progress_and_timings_are_streamed_when_asked_for(server, path, body):
    watched = {"return_progress": True, "timings_per_token": True, "cache_prompt": False, "logit_bias": [[40, 99]]}
    chunks = [chunk for chunk in events(server, path, stream=True, **body, **watched) if chunk != "[DONE]"]
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    read = [step["processed"] for step in progress]
    assert len(read) > 2 and read == sorted(set(read)) and (read[0], read[-1]) == (0, progress[0]["total"])
    timings = [chunk["timings"] for chunk in chunks if "timings" in chunk]
    assert len(timings) > 2 and timings[0]["prompt_n"] == read[-1] and timings[-1]["predicted_n"] == 3
    assert "return_progress has no effect: it needs a stream." in answer(server, path, **body, **watched)["notes"]
    assert answer(server, path, **body, return_progress={"as": "ever"}, post_sampling_probs="odd")


def test_probabilities_after_sampling_are_those_of_the_draw(server):
    hot = {"prompt": "Once", "n_predict": 2, "n_probs": 10, "temperature": 9, "top_k": 3, "top_p": 1}
    for token in answer(server, "/completion", **hot, post_sampling_probs=True)["completion_probabilities"]:
        chances = {other["id"]: other["prob"] for other in token["top_probs"]}
        assert len(chances) == 3 and sum(chances.values()) == pytest.approx(1) and chances[token["id"]] == token["prob"]


def test_the_echoed_biases_have_the_end_tokens_that_ignore_eos_bans(server, engine):
    def echoed(**body):
        return answer(server, "/completion", prompt="Once", n_predict=1, **body)["generation_settings"]["logit_bias"]

    assert echoed() == []
    assert {"token": engine.tokenizer.id_of("<|im_end|>"), "bias": None} in echoed(ignore_eos=True)


def test_input_tokens_are_those_of_the_prompt(server):
    used = answer(server, "/chat/completions", messages=HELLO, max_tokens=0)["usage"]["prompt_tokens"]
    assert answer(server, "/chat/completions/input_tokens", messages=HELLO)["input_tokens"] == used


def test_a_caller_sees_only_their_own_slots(loaded, script):
    def busy(key):
        slots = CLIENT.get(f"{address}/slots", headers={"x-api-key": key}).json()
        return sum(slot["is_processing"] for slot in slots)

    script.say(FOREVER, pause=0.01)
    with served(manager_of(replace(loaded, model=script, identity="scripted")), api_key="ada,bob") as address:
        with client_of(address, "ada").chat.completions.create(model="", messages=HELLO, stream=True):
            assert (busy("ada"), busy("bob")) == (1, 0)
        eventually(lambda: not busy("ada"))
