"""Embeddings and reranking: by the chat model, and by models that are trained for them."""

from contextlib import closing

import numpy as np
import ollama
import pytest
import torch
import transformers

from core import Message, Request, Returns, Stopping, Thinking
from core.engine.encoders import JUDGING
from core.engine.manager import ModelManager
from core.models.encoders import CrossEncoder, SentenceEncoder
from core.models.locate import locate
from core.request.errors import HubError
from core.request.events import silent
from core.system.settings import ModelSettings
from tests.support.calling import answer, client_of, encoded, send
from tests.support.ggufs import converted
from tests.support.models import fetched
from tests.support.servers import served

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Bread is baked in an oven.", "Berlin has 3.7 million inhabitants.", "Berlin is known for its museums."]


def vectors(address, **body):
    return [np.array(row["embedding"]) for row in answer(address, "/embeddings", **body)]


def test_the_openai_client_gets_unit_vectors_in_order(server):
    create = client_of(server).embeddings.create
    reply = create(model="m", input=[f"text {n}" for n in range(20)])
    rows = np.array([row.embedding for row in reply.data])
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(
        create(model="m", input="text 13", encoding_format="float").data[0].embedding, rows[13], atol=1e-6
    )
    np.testing.assert_allclose(
        create(model="m", input="text 0", dimensions=8).data[0].embedding,
        rows[0, :8] / np.linalg.norm(rows[0, :8]),
        atol=1e-6,
    )
    assert reply.usage.prompt_tokens == sum(
        len(answer(server, "/tokenize", content=f"text {n}")["tokens"]) for n in range(20)
    )


def test_norms_and_pooling(server):
    (plain,), (each,) = (
        vectors(server, content="a b c", embd_normalize=-1),
        vectors(server, input="a b c", pooling="none"),
    )
    np.testing.assert_allclose(plain[0], each.mean(0), atol=1e-5)
    for norm, size in (
        (0, np.abs(plain).max() / 32760),
        (1, np.abs(plain).sum()),
        (3, (np.abs(plain) ** 3).sum() ** (1 / 3)),
    ):
        np.testing.assert_allclose(vectors(server, input="a b c", embd_normalize=norm)[0], plain / size, rtol=1e-5)


def test_pictures_are_embedded(server):
    inputs = [
        {"prompt_string": "<__media__>", "multimodal_data": [encoded(name)]}
        for name in ("red-top.png", "red-top.png", "black-bottom.webp")
    ]
    red, again, black = (rows[0] for rows in vectors(server, input=inputs))
    assert red @ again == pytest.approx(1, abs=1e-4)
    assert red @ black < 0.999


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/embeddings", {"input": ""}, "input"),
        ("/embeddings", {"input": ["a", ""]}, "input.1"),
        ("/v1/embeddings", {"input": "a", "pooling": "none"}, "pooling"),
        ("/v1/embeddings", {"input": "a", "dimensions": 9999}, "dimensions"),
        ("/rerank", {"query": "a", "documents": []}, "documents"),
        ("/rerank", {"query": "a"}, "documents"),
        ("/rerank", {"query": 5, "texts": ["a"]}, "query"),
    ],
)
def test_a_bad_request_names_its_field(server, path, body, name):
    assert send(server, path, **body).json()["error"]["param"] == name


def test_the_chat_model_ranks_by_yes_against_no(server, engine):
    messages = [Message("system", JUDGING), Message("user", f"Query: {QUERY}\n\nDocument: {DOCUMENTS[0]}")]
    request = Request(
        messages,
        thinking=Thinking(enable_thinking=False),
        stopping=Stopping(max_tokens=1),
        returns=Returns(return_all_probs=True),
    )
    probs = engine.stream(request).result().tokens[0].vectors["all_probs"]
    yes, no = (sum(probs[engine.tokenizer.encode(own)[0]] for own in (word, word.title())) for word in ("yes", "no"))
    scores = answer(server, "/reranking", query=QUERY, texts=DOCUMENTS, return_text=True)
    assert [row["score"] for row in scores] == sorted((row["score"] for row in scores), reverse=True)
    assert {row["text"]: row["score"] for row in scores}[DOCUMENTS[0]] == pytest.approx(yes / (yes + no), rel=1e-3)


@pytest.fixture(scope="module")
def trained():
    """A server with both real models, and their folders."""
    try:
        folders = [locate(name).weights.path for name in (EMBEDDER, RERANKER)]
    except HubError as error:
        pytest.skip(f"needs a download: {error}")
    manager = ModelManager(ModelSettings(model="demo", embedding_model=EMBEDDER, rerank_model=RERANKER))
    manager.load()
    with served(manager) as address:
        yield address, *folders


@torch.inference_mode()
def test_a_real_embedder_equals_transformers_and_knows_what_is_near(trained):
    address, folder, _ = trained
    reply = client_of(address).embeddings.create(model="m", input=[QUERY, *DOCUMENTS])
    query, *documents = rows = np.array([row.embedding for row in reply.data])
    assert (reply.model, rows.shape, (documents @ query).argmax()) == ("all-MiniLM-L6-v2", (4, 384), 1)
    theirs = transformers.AutoModel.from_pretrained(folder)(
        **transformers.AutoTokenizer.from_pretrained(folder)(DOCUMENTS[0], return_tensors="pt")
    )[0][0].mean(0)
    np.testing.assert_allclose(documents[0], theirs / theirs.norm(), atol=5e-4)
    assert "has 602 tokens, and all-MiniLM-L6-v2 takes 512" in send(address, "/embeddings", input="word " * 600).text


@torch.inference_mode()
def test_a_real_reranker_equals_transformers(trained):
    address, _, folder = trained
    results = answer(address, "/v1/rerank", query=QUERY, documents=DOCUMENTS, top_n=2)["results"]
    pair = transformers.AutoTokenizer.from_pretrained(folder)(QUERY, DOCUMENTS[1], return_tensors="pt")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**pair).logits.item()
    assert ([row["index"] for row in results], results[0]["relevance_score"]) == (
        [1, 2],
        pytest.approx(theirs, abs=0.02),
    )


def test_ollamas_route_cuts_a_long_input_unless_told_not_to(trained):
    client = ollama.Client(trained[0])
    assert client.embed("any", "word " * 600).prompt_eval_count == 512
    with pytest.raises(ollama.ResponseError, match="takes 512"):
        client.embed("any", "word " * 600, truncate=False)


@pytest.fixture
def usual(monkeypatch):
    monkeypatch.delenv("MULL_EMBEDDING_MODEL")
    monkeypatch.delenv("MULL_RERANK_MODEL")
    return ModelSettings(model="demo")


@pytest.mark.download
def test_with_no_flag_models_of_many_languages_answer_as_sentence_transformers_does(usual):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = ["Wie viele Menschen leben in Berlin?  ", *DOCUMENTS, "ベルリンの人口\n\nｶﾅ ﬁn"]
    embedder, reranker = (str(fetched(name).weights.path) for name in (usual.embedding_model, usual.rerank_model))
    with closing(manager := ModelManager(usual)), served(manager) as address:
        manager.load()
        rows = np.array([row.embedding for row in client_of(address).embeddings.create(model="demo", input=texts).data])
        ranked = answer(address, "/v1/rerank", query=texts[0], documents=DOCUMENTS)["results"]
    exact = {"device": "cpu", "model_kwargs": {"dtype": "float32"}}
    assert (rows * SentenceTransformer(embedder, **exact).encode(texts)).sum(1).min() > 0.9999
    assert (rows[1:4] @ rows[0]).argmax() == ranked[0]["index"] == 1
    (score,) = CrossEncoder(reranker, **exact).predict([(texts[0], DOCUMENTS[1])])
    assert ranked[0]["relevance_score"] == pytest.approx(score, abs=0.02)


def test_an_embedder_that_cannot_be_fetched_is_no_reason_to_use_the_chat_model(usual, hub):
    with closing(manager := ModelManager(usual)), served(manager) as address:
        manager.load()
        refusal = send(address, "/v1/embeddings", input="a")
    assert refusal.status_code == 503 and "--embedding-model" in refusal.text


@pytest.mark.real
def test_the_converters_ggufs_and_other_architectures_give_the_same(usual, tmp_path):
    from sentence_transformers import SentenceTransformer

    def embedded(model):
        rows = SentenceEncoder(str(model), usual, silent).embed([["Héllo, unbelievable  WORLD [SEP] 東京."]], None)
        return (vector := next(rows)[0][0]) / np.linalg.norm(vector)

    for name in (EMBEDDER, usual.embedding_model):
        assert embedded(converted(fetched(name).weights.path, tmp_path / "a.gguf")) @ embedded(name) > 0.9999
    forms = usual.rerank_model, converted(fetched(usual.rerank_model).weights.path, tmp_path / "b.gguf")
    one, other = (next(CrossEncoder(str(form), usual, silent).rank(QUERY, DOCUMENTS))[0] for form in forms)
    assert one == pytest.approx(other, abs=0.01)
    ours = next(
        SentenceEncoder(mpnet := "sentence-transformers/all-mpnet-base-v2", usual, silent).embed([[QUERY]], None)
    )
    assert ours[0][0] @ SentenceTransformer(mpnet).encode(QUERY) / np.linalg.norm(ours[0]) > 0.9999
