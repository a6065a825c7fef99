"""llama.cpp's grammars in Lark, by llguidance's converter, mending what it would change or refuse."""

import re

from llguidance import gbnf_to_lark as converter

_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


def as_lark(grammar: str) -> str:
    """llguidance matches each rule without recursion as one greedy word, and never gives a character back.

    So the root becomes such a rule too where it can, which leaves no border between words to get wrong.
    """
    if not re.search(r"(?m)^\s*[\w-]+\s*::=", grammar) and converter.is_lark_syntax(grammar):
        return grammar
    parsed = converter.GrammarParser().parse(_ESCAPE.sub(_unescaped, grammar))
    names = {name: f"rule{number}" for number, name in enumerate(parsed)}  # Lark's names differ in fewer ways
    if "root" not in names:
        raise ValueError("it has no rule called root")
    nodes: list[converter.ASTNode] = [*parsed.values()]
    for node in nodes:
        nodes += node.children()
        if isinstance(node, converter.RuleNode | converter.RuleRefNode):
            node.name = names.get(node.name, node.name)
        elif isinstance(node, converter.RegexNode) and node.rx in (".", "[^]"):
            node.rx = "(?s:.)"
    root = converter.RuleNode("root", converter.RuleRefNode(names["root"]), "")
    rules = {rule.name: rule for rule in (root, *parsed.values())}
    converter.resolve(rules)
    return "\n".join(map(str, rules.values()))


def _unescaped(escape: re.Match[str]) -> str:
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    return chr(code) if (code := int(digits, 16)) > 0x7F else f"\\x{code:02x}"
