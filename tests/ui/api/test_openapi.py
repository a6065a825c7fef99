"""No request made from our OpenAPI description, valid or not, gets a 500. `FUZZ_EXAMPLES` says how many to try."""

import os
from dataclasses import replace

import hypothesis
import pytest
import schemathesis
from hypothesis import strategies as st

from core.request.errors import MediaError
from core.request.groups import SETTINGS as GROUPED
from tests.support.calling import HELLO, WEATHER, send
from tests.support.servers import manager_of, served
from ui.api.bodies import ALIASES, Generation

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "12"))
SETTINGS = hypothesis.settings(
    max_examples=EXAMPLES, suppress_health_check=list(hypothesis.HealthCheck), phases=["generate"]
)
SECOND_NAMES = r"^/(completions|chat/completions.*|responses.*|embedding|reranking|v1/rerank.*|api/pull)$"
SOUND = {
    "/v1/chat/completions": {"messages": HELLO, "tools": [WEATHER]},
    "/v1/completions": {"prompt": "Hello"},
    "/completion": {"prompt": ["Hello", [5]]},
    "/generate": {"prompt": "<think>"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 20},
}
SCALARS = st.sampled_from([0, 1, 2, -1, 0.5, 797, 10**30, True, False, None, "", "a", "none", "required", "\ud800"])
VALUES = SCALARS | st.recursive(
    SCALARS,
    lambda own: (
        st.lists(own, max_size=2) | st.dictionaries(st.sampled_from(["1", "type", "id", "seed"]), own, max_size=2)
    ),
    max_leaves=4,
)
NAMES = st.sampled_from(
    [*Generation.model_fields, *GROUPED, *(alias for aliases in ALIASES.values() for alias in aliases)]
)


@pytest.fixture(scope="module")
def address(loaded):
    def refuse(*_):
        raise MediaError("A made-up address is never looked up.")

    with pytest.MonkeyPatch.context() as patch, served(manager_of(replace(loaded, context=200))) as address:
        patch.setattr("core.media.urls.UrlReader._fetch", refuse)
        yield address


@pytest.mark.fuzz
@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
def test_schemathesis_finds_no_server_error(address, mode):
    description = schemathesis.openapi.from_url(f"{address}/v1/openapi.json").exclude(path_regex=SECOND_NAMES)
    posted = [operation for found in description.get_all_operations() if (operation := found.ok()).method == "post"]
    assert len(posted) == 24

    @SETTINGS
    @hypothesis.given(st.data())
    def fuzz(operation, data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        case.call_and_validate(checks=[schemathesis.checks.not_a_server_error], timeout=120)

    for operation in posted:
        fuzz(operation)


@hypothesis.settings(SETTINGS, max_examples=20 * EXAMPLES)
@hypothesis.given(st.sampled_from(list(SOUND)), st.dictionaries(NAMES, VALUES, min_size=1, max_size=3))
def test_odd_settings_in_a_sound_request_cause_no_server_error(address, path, settings):
    """Most of what schemathesis makes is refused at once; these get as far as the engine."""
    response = send(address, path, **SOUND[path] | {"max_tokens": 4} | settings)
    assert response.status_code in (200, 400, 408) and "server_error" not in response.text, response.text
