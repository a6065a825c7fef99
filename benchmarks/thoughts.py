"""Run the loop watch over a model's real thoughts: python -m benchmarks.thoughts MODEL OUT.jsonl

The thoughts are written with the watch off, and saved, so that each alarm can be read and judged. Many of the questions
invite honest repetition. Also counts the answers in which the closing tag comes again after the budget forced it.
"""

import argparse
import json
from contextlib import closing
from pathlib import Path

import core
from core import Message, Request, Sampling, Stopping, Thinking
from core.reply.reader import LoopWatch
from core.request.groups import DEFAULT_THINKING_BUDGET

ANSWER_TOKENS = 150
QUESTIONS = [
    "How many times does the letter s stand in 'Mississippi possesses sassafras'?",
    "Multiply 4827 by 3916 by hand.",
    "List the prime numbers between 100 and 200.",
    "Write 1000 in binary, octal and hexadecimal.",
    "Sort these: 42, 7, 19, 88, 3, 56, 23, 71, 11, 64. Show each pass of bubble sort.",
    "Give the truth table of (A and B) or (not C and D).",
    "Solve the Towers of Hanoi for four discs.",
    "Multiply the matrices [[1,0,2],[0,1,0],[3,0,1]] and [[2,1,0],[0,0,1],[1,1,1]].",
    "What day of the week was 14 July 1789?",
    "With jugs of 3 and 5 litres, measure exactly 4.",
    "A farmer must ferry a wolf, a goat and a cabbage. How?",
    "A says that B lies, B says that C lies, and C says that both A and B lie. Who tells the truth?",
    "Make 24 from 3, 3, 8 and 8, using each once.",
    "Ann has 3 brothers and 2 sisters. How many sisters does her brother have?",
    "Which is larger, 9.11 or 9.9?",
    "Prove that the square root of 3 is irrational.",
    "What is the chance of at least one six in four throws of a die?",
    "Write a haiku about rain, and check its syllables.",
    "Write a limerick about a baker from Leeds.",
    "Write a sentence of ten words without the letter e.",
    "Name five countries whose names end in 'lia'.",
    "Find an anagram of 'orchestra'.",
    "Spell 'incomprehensibility' backwards.",
    "Write a Python function that checks a sudoku grid, with tests.",
    "Trace quicksort on [5, 2, 9, 1, 5, 6].",
    "Write a regular expression for a valid IPv4 address.",
    "Write SQL for each customer's second most recent order.",
    "Plan a week of dinners for two, as a table.",
    "Why is the sky blue, but a sunset red?",
    "Who was the third mayor of the town of Quillbrook?",
    "Conjugate the French verb 'aller' in four tenses.",
    "一个笼子里有鸡和兔，共35个头，94只脚。鸡和兔各有几只？",
    "Wie viele Sekunden hat ein Schaltjahr?",
    "¿Cuál es la capital de Australia y por qué no es Sídney?",
]


def alarm_at(thought: str) -> int | None:
    """After how many characters the watch would have closed it."""
    watch = LoopWatch()
    for at, character in enumerate(thought):
        watch.feed(character)
        if watch.circling:
            return at
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--budget", type=int, default=DEFAULT_THINKING_BUDGET)
    options = parser.parse_args()
    thinking = Thinking(enable_thinking=True, reasoning_budget_tokens=options.budget, loop_watch=False)
    stopping = Stopping(max_tokens=options.budget + ANSWER_TOKENS)
    tokens = alarms = forced = second_tags = 0
    with closing(core.load(options.model, cache_disk=0)) as engine, options.out.open("w", encoding="utf-8") as out:
        requests = [Request([Message("user", text)], Sampling(seed=1), thinking, stopping) for text in QUESTIONS]
        for question, stream in zip(QUESTIONS, [engine.stream(request) for request in requests], strict=True):
            reply = stream.result()
            alarm, was_forced = alarm_at(reply.reasoning), reply.finished.usage.reasoning_tokens >= options.budget
            row = {"question": question, "alarm_at": alarm, "thought": reply.reasoning, "answer": reply.answer}
            print(json.dumps(row, ensure_ascii=False), file=out, flush=True)
            tokens += reply.finished.usage.reasoning_tokens
            alarms += alarm is not None
            forced += was_forced
            second_tags += was_forced and engine.info.reply_format.tags.thought_end in reply.answer
    print(f"{len(QUESTIONS)} thoughts of {tokens:,} tokens in all: {alarms} alarms.")
    print(f"{forced} reached the budget, and {second_tags} of their answers had the closing tag again.")


if __name__ == "__main__":
    main()
