"""Whisper on real speech. These download `openai/whisper-base`."""

import contextlib
import difflib
import os
import re
import shutil
import wave
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import openai
import pytest
import torch

from benchmarks.hearing import words_of
from benchmarks.process import running
from core import Attachment
from core.conversation.exchange import TurnOptions
from core.conversation.service import ChatService, Visit
from core.kernels.cpu.backend import CpuBackend
from core.kernels.reference import TorchBackend
from core.media.sound import RATE, open_sound
from core.media.subtitles import read_subtitles
from core.models.families.whisper import Whisper
from core.request.events import silent
from core.request.speech import Hints, Line
from core.sharing.policy import Policy
from core.speech.decoding import WindowDecoder
from core.speech.listener import Listener, Transcripts
from core.speech.transcriber import Advance, Transcriber, Utterance, VoiceDetector
from core.system.settings import ModelSettings
from tests.support.calling import GREETING, as_url, client_of, post
from tests.support.clips import combined, write_clip, write_sound
from tests.support.commands import mull
from tests.support.models import fetched
from tests.support.servers import eventually, manager_of
from tests.support.toy import MEETING

pytestmark = pytest.mark.download
GERMAN = MEETING.with_name("german.ogg")
SAID = words_of(MEETING.with_suffix(".txt").read_text())


@pytest.fixture(scope="module", autouse=True)
def folder():
    return fetched(ModelSettings().speech_model).weights


@pytest.fixture(scope="module")
def samples():
    return np.concatenate(list(open_sound(Attachment.from_path(MEETING)).samples(0, 99)))[:, 0].copy()


@pytest.fixture(scope="module")
def opening(samples, tmp_path_factory):
    """The first sentence."""
    return write_sound(tmp_path_factory.mktemp("sound") / "opening.mp3", samples[: 5 * RATE], "libmp3lame")


@pytest.fixture
def transcripts():
    return Transcripts(Listener(ModelSettings()))


def likeness(speech):
    return difflib.SequenceMatcher(None, words_of(speech.text), SAID, autojunk=False).ratio()


def test_the_logits_are_those_of_transformers(folder, samples):
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    sound = samples[: 9 * RATE]
    tokens = [50258, 50259, 50359, 50364, 2205, 2446]
    features = WhisperFeatureExtractor()(sound, sampling_rate=RATE, return_tensors="pt").input_features
    with torch.inference_mode():
        reference = WhisperForConditionalGeneration.from_pretrained(folder.path)
        wanted = reference(features, decoder_input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
        plain = Whisper(folder, TorchBackend(), quantized=False)
        # The mean, since rounding to bytes can move one uncertain token by twice as much on another processor.
        for model, most in ((plain, 1e-6), (Whisper(folder, CpuBackend()), 3e-3)):
            states = model.encode(sound)
            ours = torch.tensor(np.array([model.step(token, states) for token in tokens])).log_softmax(-1)
            assert (wanted.exp() * (wanted - ours)).sum(-1).mean() < most


def test_speech_after_a_long_noise_keeps_its_times_and_gains_no_words(transcripts, samples, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.03, 70 * RATE)
    file = write_sound(tmp_path / "a.flac", np.concatenate([noise, samples, noise]), "flac")
    speech = transcripts.listen(Attachment.from_path(file))
    assert likeness(speech) > 0.95 and speech.language == "en"
    assert 69.5 < speech.lines[0].start < 70.5 and 149 < speech.lines[-1].end < 152
    assert [line.start for line in speech.lines] == sorted(line.start for line in speech.lines)


def test_listening_pauses_when_it_is_stopped_and_goes_on_from_there(transcripts):
    file = Attachment.from_path(MEETING)
    with transcripts.following(file) as hearing:
        eventually(lambda: hearing.lines, 120)
    eventually(lambda: not hearing.has_worker)
    first = hearing.lines[0]
    assert not hearing.ended.is_set()
    speech = transcripts.listen(file)
    assert speech.lines[0] is first and likeness(speech) > 0.95
    assert transcripts.known([Attachment(MEETING.read_bytes(), "copy.ogg", span=(5, 9))])[0].speech is speech
    assert replace(transcripts, owner="another").known([file])[0].speech is None


def test_the_openai_client_transcribes(server, opening):
    transcribe = openai.OpenAI(base_url=f"{server}/v1", api_key="none").audio.transcriptions.create
    text = transcribe(model="whisper-1", file=opening).text
    assert words_of(text)[:7] == SAID[:7]
    assert transcribe(model="", file=opening, response_format="text") == f"{text}\n"
    verbose = transcribe(model="", file=opening, response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.language, round(verbose.duration), verbose.segments[0].start < 0.5) == ("en", 5, True)
    for kind, start in (("srt", r"1\n00:00:00,\d+ --> "), ("vtt", r"WEBVTT\n\n")):
        written = transcribe(model="", file=opening, response_format=kind)
        assert re.match(start, written) and read_subtitles(Attachment(written.encode(), "a.srt")).text == text
    assert list(transcribe(model="", file=opening, stream=True))[-1].text == text
    assert transcribe(model="", file=opening, prompt="GOOD MORNING, ALL OF YOU. WELCOME HERE.").text != text
    for wrong, message in (
        ({"language": "xx"}, "no language 'xx'"),
        ({"timestamp_granularities": ["word"]}, "verbose_json"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            transcribe(model="", file=opening, **wrong)


def test_a_request_hears_a_recording_and_a_clip_unless_it_declines(scripted_server, script, opening, tmp_path):
    def prompt(part, **fields):
        script.say("a</think>b")
        client = openai.OpenAI(base_url=f"{scripted_server}/v1", api_key="none")
        client.chat.completions.create(model="", messages=[{"role": "user", "content": [part]}], extra_body=fields)
        return script.prompt()

    recording = {"data": as_url(opening).partition(",")[2], "format": "mp3"}
    assert "[0:00] Good morning" in prompt({"type": "input_audio", "input_audio": recording})
    clip = combined(tmp_path / "a.mkv", write_clip(tmp_path / "a.mp4", 150), opening)
    part = {"type": "video_url", "video_url": {"url": as_url(clip)}}
    assert "morning" not in prompt(part, video_sound=False)
    assert "Speech:\n[0:00] Good morning" in prompt(part)


def test_a_chat_keeps_a_transcript_for_as_long_as_its_file(loaded, script, opening, tmp_path):
    script.say("a</think>b")
    manager = manager_of(replace(loaded, model=script, identity="scripted"))
    with contextlib.closing(manager), contextlib.closing(ChatService(manager, tmp_path, Policy())) as service:
        service.ask(visit := Visit(""), TurnOptions(), "Well?", [Attachment.from_path(opening)])
        eventually(lambda: service.chat(visit).turns[0].reply.answer, 120)
        assert "Good morning" in script.prompt() and len(list(tmp_path.rglob("speech-*.json"))) == 1
        manager.listener = Listener(manager.settings)  # as after a restart
        service.ask(visit, TurnOptions(), "And?", [])
        assert service.replies.of(visit.chat).running
        service.delete(visit, visit.chat)
    assert not list(tmp_path.rglob("speech-*.json"))


def test_mull_ask_listens_once_and_not_when_told_not_to(opening, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    clip = combined(tmp_path / "a.mkv", write_clip(tmp_path / "a.mp4", 150), opening)
    ask = ("ask", "Well?", clip, "--model", "demo", "--max-tokens", "1")
    assert "does not hear its sound" in mull(*ask, "--no-listening").stderr
    assert "does not hear" not in mull(*ask).stderr
    (kept,) = tmp_path.glob("transcripts/*/*")
    assert "Good morning" in kept.read_text()


def test_the_first_transcription_goes_on_beside_a_reply_without_openmp(tmp_path):
    """Numba has only its own threads on macOS, and they serve one caller at a time."""
    unchecked = shutil.copytree(
        os.environ["NUMBA_CACHE_DIR"], tmp_path / "k", ignore=shutil.ignore_patterns("checked-*")
    )
    variables = {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_CACHE_DIR": str(unchecked)}
    with running(**variables) as mull, ThreadPoolExecutor() as callers:
        client = client_of(mull.address).with_options(timeout=120)
        heard = callers.submit(client.audio.transcriptions.create, model="any", file=MEETING)
        while not heard.done():
            assert post(mull.address).json()["choices"][0]["message"]["content"] == GREETING
        assert difflib.SequenceMatcher(None, words_of(heard.result().text), SAID).ratio() > 0.9


def heard(transcripts, path, *channels):
    with wave.open(str(path), "w") as file:
        file.setparams((len(channels), 2, RATE, 0, "NONE", ""))
        file.writeframes((np.stack(channels, 1).clip(-1, 1) * 32_000).astype("<i2").tobytes())
    return transcripts.listen(Attachment.from_path(path))


def test_speech_is_heard_whatever_the_other_channel_has(transcripts, samples, tmp_path):
    voice = samples[: 5 * RATE]
    noise = np.random.default_rng(0).normal(0, 0.3, len(voice))
    for number, other in enumerate([-voice / 10, noise, 0 * voice]):
        assert heard(transcripts, tmp_path / f"{number}.wav", other, voice / 10).text.count("Good morning") == 1
    both = heard(transcripts, tmp_path / "both.wav", samples[: 12 * RATE], samples[66 * RATE : 78 * RATE]).text
    assert "Good morning" in both and "purple elephant" in both


def test_each_language_is_heard_as_itself_and_translated(transcripts, samples, server, tmp_path):
    german = np.concatenate(list(open_sound(Attachment.from_path(GERMAN)).samples(0, 99)))[:, 0]
    pause = np.zeros(RATE, np.float32)
    mixed = np.concatenate([samples[: 5 * RATE], pause, german, pause, samples[: 5 * RATE]])
    text = heard(transcripts, tmp_path / "a.wav", mixed).text
    assert text.count("Good morning") == 2 and "Guten Morgen" in text and "sehr schön" in text
    assert "Good morning" in client_of(server).audio.translations.create(model="", file=GERMAN).text


def test_words_have_the_times_that_transformers_gives_them(folder, server, samples, opening):
    from transformers import pipeline

    reference = pipeline("automatic-speech-recognition", str(folder.path))
    wanted = reference(
        np.concatenate(list(open_sound(Attachment.from_path(opening)).samples(0, 9)))[:, 0].copy(),
        return_timestamps="word",
    )
    transcribe = partial(client_of(server).audio.transcriptions.create, model="", timestamp_granularities=["word"])
    words = transcribe(file=opening, response_format="verbose_json").words
    assert [word.word for word in words[:2]] == ["Good", "morning"]
    errors = [abs(word.start - chunk["timestamp"][0]) for word, chunk in zip(words, wanted["chunks"], strict=False)]
    assert len(errors) > 6 and np.median(errors) < 0.05 and all(word.start <= word.end for word in words)
    with pytest.raises(openai.BadRequestError, match="verbose_json"):
        transcribe(file=opening)


def test_an_unsure_window_is_tried_again_and_one_without_speech_is_passed_over(folder, samples, monkeypatch):
    decoder = WindowDecoder(Whisper(folder, CpuBackend()), folder)
    write = decoder._write
    temperatures = []

    def unsure(opening, states, seconds, temperature):
        temperatures.append(temperature)
        return write(opening, states, seconds, temperature)._replace(log_probability=-1.1 + temperature / 3)

    monkeypatch.setattr(decoder, "_write", unsure)
    with torch.inference_mode():
        assert decoder.decode(np.zeros(5 * RATE, np.float32), Hints("en")).is_silent
        assert "morning" in decoder.decode(samples[: 5 * RATE], Hints("en")).lines[0].text
    assert temperatures == [0, 0, 0.2, 0.4]


@pytest.mark.skipif("MULL_PUBLIC_VOICES" not in os.environ, reason="needs a folder of short WAVs in MULL_PUBLIC_VOICES")
def test_real_voices_give_the_words_that_the_reference_does(folder, transcripts):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    model = WhisperForConditionalGeneration.from_pretrained(folder.path)
    processor = WhisperProcessor.from_pretrained(folder.path)
    thresholds = {"logprob_threshold": -1.0, "no_speech_threshold": 0.6, "compression_ratio_threshold": 2.4}
    ours, theirs = [], []
    for path in sorted(Path(os.environ["MULL_PUBLIC_VOICES"]).rglob("*.wav")):
        file = Attachment.from_path(path)
        sound = np.concatenate(list(open_sound(file).samples(0, 30))).mean(1)
        features = processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = model.generate(features, return_timestamps=True, temperature=(0.0, 0.2, 0.4), **thresholds)
        theirs += re.findall(r"\w+", processor.decode(tokens[0], skip_special_tokens=True).lower())
        ours += re.findall(r"\w+", transcripts.listen(file.but(span=(0, 30))).text.lower())
    alike = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).ratio()
    print(f"{alike:.1%} of {len(theirs)} words are alike")
    assert len(theirs) > 100 and alike > 0.9


def test_a_short_leftover_keeps_the_language_before_it(samples, monkeypatch):
    utterances = [Utterance(0, np.resize(samples[: 5 * RATE], 29 * RATE)), Utterance(30, samples[: 2 * RATE])]
    monkeypatch.setattr(VoiceDetector, "utterances", lambda *_: [(utterances, 32)])
    asked = []

    def write_down(self, utterances, hints, report):
        asked.append(hints.language)
        return Advance([Line(0, 1, "Ja.")], [], "de", 0)

    monkeypatch.setattr(Transcriber, "_write_down", write_down)
    list(Transcriber(ModelSettings()).advances(open_sound(Attachment.from_path(MEETING)), 0, 32, Hints(), silent))
    assert asked == [None, "de"]
