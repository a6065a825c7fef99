"""A model that says what a test tells it to, under the real engine, sampler and parser."""

import copy
import time
from dataclasses import dataclass, field

import numpy as np

from core.models.base import Chunk, Output
from core.reply.format import COMMON_FORMAT

FOREVER = "∞"
"""In a script: write `hmm` and count, which is no loop, until the thought is closed from outside, then go on."""


@dataclass
class State:
    before: list
    after: list | None
    read: list = field(default_factory=list)


class ScriptedModel:
    rewinds = False

    def __init__(self, tokenizer, reply_format=COMMON_FORMAT):
        self.reply_format = reply_format
        self.tokenizer = tokenizer
        self.say("")

    def say(self, script, *, pause=0.0, filler="hmm hmm {} ", then=(), doubts=None):
        """`then` are the scripts of the following requests. The last of all is repeated.

        `doubts` gives probabilities for some tokens, by their text. All others are certain.
        """
        self.doubts = {self.tokenizer.id_of(text): chance for text, chance in (doubts or {}).items()}
        self.then = list(then)
        self.filler = filler
        self.script, self.pause, self.steps, self.states, self.failure = script, pause, 0, [], None

    def warm_up(self):
        pass

    def finish_loading(self):
        pass

    def new_state(self):
        if self.states and self.then:
            self.script = self.then.pop(0)
        before, endless, after = (self.script + "<|im_end|>").partition(FOREVER)
        self.states.append(State(self.tokenizer.encode(before), self.tokenizer.encode(after) if endless else None))
        return self.states[-1]

    def save(self, state, back=0):
        return None

    def fork(self, state):
        return copy.deepcopy(state)

    def look(self, media):
        return ()

    def chunks(self, media, seen, size):
        yield Chunk(media.tokens)

    def step(self, runs):
        self.steps += 1
        time.sleep(self.pause)
        if self.failure:
            raise self.failure
        return [Output(self._logits(run)) for run in runs]

    def _logits(self, run):
        state, logits = run.state, np.zeros((run.logits, self.tokenizer.size), np.float32)
        state.read += run.chunk.tokens
        end, gap = self.reply_format.tags.thought_end, self.reply_format.after_thought
        if state.after and end not in self.script and list(run.chunk.tokens) == self.tokenizer.encode(end):
            state.before, state.after = [*self.tokenizer.encode(gap), *state.after], None  # the gap is forced anyway
        if run.logits:
            state.before = state.before or self.tokenizer.encode(self.filler.format(len(state.read)))
            token = state.before.pop(0)
            chance = self.doubts.get(token)
            logits[:, token] = np.log(chance / (1 - chance) * (self.tokenizer.size - 1)) if chance else 1e4
        return logits

    def prompt(self, number=-1):
        """All that one request has read, as text."""
        return "".join(map(self.tokenizer.text_of, self.states[number].read)).replace("Ġ", " ").replace("Ċ", "\n")
