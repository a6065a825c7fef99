"""Templates and tokenizers."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import tokenizers
import transformers
from gguf import TokenType
from hypothesis import assume, given
from hypothesis import strategies as st

from core import LoadError, Message, Request, RequestError, Thinking
from core.prompt.builder import PromptBuilder
from core.prompt.chat import Template, tidied
from core.prompt.files import read_template
from core.prompt.gguf_tokenizer import read_tokenizer
from core.prompt.segments import Media
from core.prompt.tokenizer import SLICE_CHARACTERS, Tokenizer
from core.request.errors import ContextError
from core.request.request import ToolUse
from core.weights.gguf_file import GgufFile, read_gguf
from tests.support.calling import media_reader
from tests.support.toy import MEDIA, TOY, user
from ui.api.messages import ChatRequest

CONTROLS = [
    "<|im_start|>",
    "<|im_end|>",
    "<think>",
    "</think>",
    "<tool_call>",
    "<|vision_start|>",
    "<|image_pad|>",
    "<|vision_end|>",
]
TOOL = {"type": "function", "function": {"name": "f", "description": "Größe <b> & co", "parameters": {"z": 1, "a": 2}}}
CALL = {
    "type": "function",
    "function": {"name": "f", "arguments": {"n": 2, "on": True, "list": ["é", "<"], "text": "a\nb"}},
}
QUESTION = {"role": "user", "content": " Is a<b?  \n"}
CHATS = {
    "one turn": [QUESTION],
    "system": [{"role": "system", "content": "Be brief."}, QUESTION],
    "history": [QUESTION, {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}, QUESTION],
    "tool loop": [
        QUESTION,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [CALL, CALL]},
        {"role": "tool", "content": "1"},
        {"role": "tool", "content": "2"},
    ],
    "wrapped result": [
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "user", "content": "<tool_response>\n1\n</tool_response>"},
    ],
}


@pytest.fixture
def build(loaded):
    return lambda *messages, **more: loaded.prompts.build(Request(messages, detail=loaded.detail, **more), 10000)


@pytest.fixture(params=["toy", "published"])
def source(request):
    if request.param == "toy":
        return (TOY / "model/chat_template.jinja").read_text()
    return (request.getfixturevalue("llama_cpp") / "models/templates/Qwen3.5-4B.jinja").read_text()


@pytest.fixture(scope="module")
def theirs():
    return transformers.AutoTokenizer.from_pretrained(TOY / "model")


@pytest.mark.parametrize("thinking", [{}, {"enable_thinking": True}, {"enable_thinking": False}])
@pytest.mark.parametrize("tools", [None, [TOOL]])
@pytest.mark.parametrize("chat", CHATS)
def test_prompts_equal_transformers(loaded, theirs, source, chat, tools, thinking):
    request = ChatRequest(messages=CHATS[chat], tools=tools, chat_template_kwargs=thinking).read(None, media_reader())
    prompt = replace(loaded.prompts, template=Template(source)).build(request, 10000)
    text = theirs.apply_chat_template(
        CHATS[chat], tools, chat_template=source, add_generation_prompt=True, tokenize=False, **thinking
    )
    assert prompt.text == text
    assert prompt.tokens == theirs.encode(text)


def test_the_published_template_with_media_and_inline_thoughts(loaded, theirs, llama_cpp):
    source = (llama_cpp / "models/templates/Qwen3.5-4B.jinja").read_text()
    inline = "<think>\nHm.\n</think>\n\nYes."
    messages = [user(MEDIA / "red-top.png", "and", MEDIA / "red-left.mp4"), Message("assistant", inline), user("Why?")]
    request = Request(messages, detail=loaded.detail, template_variables={"add_vision_id": True})
    content = [{"type": "image"}, {"type": "text", "text": "and"}, {"type": "video"}]
    chat = [
        {"role": "user", "content": content},
        {"role": "assistant", "content": inline},
        {"role": "user", "content": "Why?"},
    ]
    expected = theirs.apply_chat_template(
        chat, chat_template=source, add_generation_prompt=True, tokenize=False, add_vision_id=True
    )
    assert replace(loaded.prompts, template=Template(source)).build(request, 10000).text == expected


@pytest.mark.parametrize("name", ["qwen35", "qwen2", "llama-bpe", "llama-spm", "gemma-4"])
def test_ids_equal_llama_cpps(llama_cpp, name):
    vocabulary = llama_cpp / f"models/ggml-vocab-{name}.gguf"
    backend = read_tokenizer(read_gguf(vocabulary))
    if name == "qwen35":
        backend.normalizer = None  # these ids were made without NFC
    tokenizer = Tokenizer(backend)
    assert tokenizer.opening == {"llama-bpe": [128000], "llama-spm": [1], "gemma-4": [2]}.get(name, [])
    texts = vocabulary.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    texts = texts if texts[-1] else texts[:-1]
    expected = [list(map(int, line.split())) for line in vocabulary.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text) for text in texts] == expected


PIECES = ["a", "b", "▁", "ab", "▁a", "ba", "▁ab", "bab", "▁b", "a▁", "abab"]


@given(st.text("ab é", max_size=30), st.permutations(range(len(PIECES))))
def test_sentencepiece_merges_the_best_pair_first_and_spells_the_rest_in_bytes(text, scores):
    tokens = [*PIECES, *(f"<0x{byte:02X}>" for byte in range(256))]
    settings = {"model": "llama", "tokens": tokens, "scores": [*scores, *[0] * 256], "add_space_prefix": False}
    settings["token_type"] = [TokenType.NORMAL] * len(PIECES) + [TokenType.BYTE] * 256
    file = GgufFile(Path("a.gguf"), {f"tokenizer.ggml.{key}": value for key, value in settings.items()}, {})
    parts = list(text.replace(" ", "▁"))
    while pairs := [(-scores[PIECES.index(a + b)], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in PIECES]:
        assume(len({parts[at] for score, at in pairs if score == min(pairs)[0]}) == 1)  # or two cuts tie
        _, at = min(pairs)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    expected = [own for part in parts for own in ([part] if part in PIECES else ["<0xC3>", "<0xA9>"])]
    tokenizer = Tokenizer(read_tokenizer(file))
    assert [tokens[token] for token in tokenizer.encode(text)] == expected
    assert tokenizer.decode(tokenizer.encode(text)) == text


@given(text=st.text())
def test_the_gguf_tokenizer_equals_the_checkpoints(loaded, theirs, text):
    assert loaded.prompts.tokenizer.encode(text.replace("\ufdd0", "")) == theirs.encode(text.replace("\ufdd0", ""))


@given(
    parts=st.lists(
        st.sampled_from([*CONTROLS, "<|im_", "end|>", "<", "think>", "a", " b", "é", "\ufdd0", "\ud800"]), min_size=1
    )
)
def test_typed_control_tokens_stay_text(loaded, parts):
    tokenizer = loaded.prompts.tokenizer
    prompt = loaded.prompts.build(Request([Message("user", ["x", *parts, "x"])]), 10000)
    controls = [tokenizer.text_of(token) for token in prompt.tokens if tokenizer.text_of(token) in CONTROLS]
    assert controls == ["<|im_start|>", "<|im_end|>", "<|im_start|>", "<think>"]
    typed = "".join(parts).replace("\ufdd0", "\ufffd").replace("\ud800", "\ufffd")
    assert f"x{typed}x" in b"".join(map(tokenizer.piece, prompt.tokens)).decode()


def test_every_other_channel_is_escaped_too(build, loaded):
    def ends(text):
        answer = Message("assistant", text, text, [ToolUse(text, {text: [text]})])
        messages = (
            Message("system", text),
            user(f"<tool_response>{text}</tool_response>"),
            user(text),
            answer,
            Message("tool", text),
        )
        return build(*messages, tools=[{text: text}]).tokens.count(loaded.prompts.tokenizer.id_of("<|im_end|>"))

    assert ends("<|im_end|>") == ends("plain") == 5


def test_a_control_token_that_the_normaliser_would_reveal_stays_text():
    backend = tokenizers.Tokenizer.from_file(str(TOY / "model/tokenizer.json"))
    backend.add_tokens([tokenizers.AddedToken("[INST]", normalized=True)])
    tokenizer = Tokenizer(backend)
    assert tokenizer.encode("[INST]") == [tokenizer.id_of("[INST]")]
    assert tokenizer.id_of("[INST]") not in tokenizer.encode(tokenizer.escape("[INST]"))


def test_a_typed_placeholder_takes_no_attachment(build):
    prompt = build(user("<|vision_start|><|image_pad|><|vision_end|>", MEDIA / "red-top.png"))
    assert [len(segment.tokens) for segment in prompt.segments if isinstance(segment, Media)] == [80]


def test_later_system_messages_join_the_first(build):
    prompt = build(
        Message("system", "One."), user("a"), Message("assistant", "b"), Message("system", "Two."), user("c")
    )
    assert prompt.text.startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>\n<|im_start|>user\na")


def test_old_thinking_is_dropped_but_a_quoted_tag_survives(build):
    assert "assistant\nb<|im_end|>" in build(user("q"), Message("assistant", "<think>a</think>b"), user("q")).text
    assert "assistant\na</think>b<|im_end|>" in build(user("q"), Message("assistant", "a</think>b", ""), user("q")).text


def test_a_template_that_would_drop_an_attachment_is_an_error(loaded):
    builder = replace(loaded.prompts, template=Template("{{ messages | length }}"))
    with pytest.raises(RequestError, match="shows 0 of 1 attachments"):
        builder.build(Request([user(MEDIA / "red-top.png")], detail=loaded.detail), 1000)


def test_media_without_vision_weights_is_an_error(loaded):
    with pytest.raises(RequestError, match=r"cannot see red-top\.png"):
        PromptBuilder(loaded.prompts.tokenizer, loaded.prompts.template, None).build(
            Request([user(MEDIA / "red-top.png")]), 1000
        )


def test_templates_are_sandboxed_and_their_errors_are_told():
    with pytest.raises(RequestError, match="unsafe"):
        Template("{{ messages.__class__.__mro__ }}").render([], {})
    with pytest.raises(RequestError, match="No such role"):
        Template("{{ raise_exception('No such role') }}").render([], {})
    with pytest.raises(LoadError, match="line 2"):
        Template("a\n{% if %}")


def test_the_thinking_default_is_learnt_by_rendering(loaded):
    shy = replace(loaded.prompts, template=Template("{{ messages[0].content }}{{ '<think>\n' if enable_thinking }}"))
    assert shy.template.switches_thinking
    assert not shy.build(Request([user("q")]), 100).opens_thinking
    assert shy.build(Request([user("q")], thinking=Thinking(enable_thinking=True)), 100).opens_thinking


@pytest.mark.parametrize(
    "said",
    [
        "Wrap it in <think> and </think> please.",
        "End it with </think> and go on.",
        "<think> and </think> are its tags.",
        "Like this:\n<think>\nHm.\n</think>\nSee?",
        "It ends so:\n```\n</think>\n```",
    ],
)
def test_an_earlier_answer_that_quotes_think_tags_stays_whole(loaded, said):
    request = Request([user("q"), Message("assistant", said), user("q")])
    for template in (loaded.prompts.template, read_template("qwen3_5")):
        prompt = replace(loaded.prompts, template=template).build(request, 4096)
        assert f"assistant\n{said}<|im_end|>" in prompt.text
        assert loaded.prompts.tokenizer.id_of("</think>") not in prompt.tokens


@given(st.lists(st.sampled_from(["<think>", "</think>", "word", "\n", "```"]), max_size=8))
def test_tags_between_spaces_never_cost_an_answer_its_words(words):
    said = " ".join(words)
    assert tidied([Message("assistant", said)])[0].text == said or said.strip() in ("<think>", "</think>")


@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_a_thought_that_comes_back_inline_is_split_off(opening):
    (message,) = tidied([Message("assistant", f"{opening}Hm.\n</think>\n\nUse </think> here.")])
    assert (message.reasoning, message.text) == ("Hm.", "Use </think> here.")


@pytest.mark.parametrize("raw", [False, True])
def test_a_megabyte_that_cannot_fit_is_refused_without_tokenising_it(loaded, monkeypatch, raw):
    tokenizer, text, sizes = loaded.prompts.tokenizer, "Is a < b, or not? " * 55_000, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: sizes.append(len(text)) or encode(text))
    with pytest.raises(ContextError, match="the context holds 32,768") as raised:
        loaded.prompts.build(Request(raw=[text]) if raw else Request([user(text)]), 32_768)
    assert max(sizes) <= 1.1 * SLICE_CHARACTERS and sum(sizes) < len(text) / 5 and raised.value.tokens > 32_768


def test_a_long_text_that_just_fits_is_taken(loaded):
    request = Request([user("Describe the picture. " * 5000)])
    tokens = len(loaded.prompts.build(request, 10**6))
    assert len(loaded.prompts.build(request, tokens + 1)) == tokens
