"""What each kind of constraint accepts and refuses, with no model."""

import gc
import json
import socket
import weakref

import pydantic
import pytest
import tiny

from pdecode import Choice, ConstraintError, Grammar, JsonSchema, Regex
from pdecode.grammar.holes import earley

TOKENIZER = tiny.make_tokenizer()


def accepts(constraint, text):
    guide = constraint.guide(TOKENIZER, tiny.VOCAB, [tiny.END])
    tokens = [*TOKENIZER.encode(text, add_special_tokens=False, split_special_tokens=True), tiny.END]
    accepted = all(map(guide.cursor.push, tokens))
    if accepted:  # the hole checker's grammar must never be the stricter one
        assert earley.advance(constraint.cfg, earley.start(constraint.cfg), text.encode()).complete
    assert constraint.accepts(text) == (accepted and not constraint.fault(text.encode()))
    return constraint.accepts(text)


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_the_json_schema_test_suite(monkeypatch, ensure_ascii):
    groups = tiny.shared_data("json_schema_suite.jsonl")
    monkeypatch.setattr(socket, "socket", None)
    compiled, valid = 0, []
    for group in groups:
        try:
            schema = JsonSchema(group["schema"])
        except ConstraintError:
            continue
        compiled += 1
        for case in group["tests"]:
            accepted = accepts(schema, json.dumps(case["data"], ensure_ascii=ensure_ascii))
            assert case["valid"] or not accepted, (group["description"], case["description"])
            valid += [accepted] * case["valid"]
    print(compiled, "groups;", sum(valid), "of", len(valid))
    assert compiled >= 240 and sum(valid) >= 0.9 * len(valid)


@pytest.mark.parametrize(
    "schema, good, bad",
    [
        ({"type": "string", "maxLength": 2}, ['"\\t\\""', '"😀é"', '"\\u00e9"'], ['"\t"', '"abc"']),
        ({"enum": ["naïve", "😀", 1.5, None]}, ['"naïve"', '"😀"', "1.5", "null"], ['"naive"', "1"]),
        (
            {"properties": {"a": {"type": "integer"}}},
            ['{"a": 1, "b": "x"}'],
            ['{"a": 1, "\\u0061": "x"}', '{"a": 1, "a": ""}'],
        ),
        ({"properties": {"\n": {"type": "null"}}}, ['{"\\n": null}'], ['{"\\u000a": 1}']),
        ({"type": "number", "exclusiveMaximum": 1}, ["0.99999", "-3"], ["1", "1.0", "0.99999999999999999999"]),
        ({"type": "number", "minimum": -0.25, "maximum": 0.75}, ["0.7", "0.75", "-0.2"], ["0.76", "-0.3"]),
        ({"type": "string", "pattern": r"^\D\d|z$"}, ['"a1b"', '"\\nz"'], ['"\u0663\u0031"', '"za"']),
        ({"type": "array"}, ["[ ]", "[\n  1\n]"], ["[" + " " * 30 + "]"]),
        ({"type": "array", "items": {"$ref": "#"}, "maxItems": 2}, ["[[], [[]]]"], ["[[], [], []]", "[1]"]),
    ],
)
def test_schema_traps(schema, good, bad):
    assert [text for text in good + bad if accepts(JsonSchema(schema), text)] == good


def test_a_schema_from_a_model_a_file_or_text(tmp_path):
    class Node(pydantic.BaseModel):
        größe: int = pydantic.Field(ge=1)
        next: "Node | None" = None

    (tmp_path / "schema.json").write_text(json.dumps(Node.model_json_schema()), encoding="utf-16")
    for source in (Node, tmp_path / "schema.json", str(tmp_path / "schema.json"), json.dumps(Node.model_json_schema())):
        assert accepts(JsonSchema(source), '{"größe": 1, "next": {"größe": 2}}')
        assert not accepts(JsonSchema(source), '{"größe": 0}')


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "kind, source, cause",
    [
        (JsonSchema, {"properties": {"a": {"uniqueItems": True}}}, "'uniqueItems' at #/properties/a"),
        (JsonSchema, {"properties": {"a": {"required": "b"}}}, "'required' at #/properties/a is malformed"),
        (JsonSchema, {"const": 2**53 + 1}, "a double cannot"),
        (JsonSchema, {"pattern": "^(?!a)"}, "lookaround.*strict=False"),
        (JsonSchema, {"description": "a" * 5_000_000}, "characters"),
        (Choice, "yes", "list of one or more strings"),
        (Choice, [], "list of one or more strings"),
        (JsonSchema, {"$ref": "https://example.invalid/a.json"}, "Nothing is fetched"),
        (JsonSchema, {"$ref": "#/nowhere"}, "nowhere"),
        (JsonSchema, {"oneOf": [{"type": "integer"}, {"minimum": 2}]}, "oneOf"),
        (JsonSchema, {"minProperties": 2}, "minProperties"),
        (JsonSchema, {"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        (JsonSchema, {"type": "array", "minItems": 10**9}, "minItems"),
        (JsonSchema, {"type": "array", "maxItems": 10**9}, "maxItems"),
        (JsonSchema, {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "No text"),
        (JsonSchema, nested(100), "nested more than 64"),
        (JsonSchema, '{"type":\n}', "line 2"),
        (Grammar, 'start: "a"\nb: ("c"\n', "line 2"),
        (Grammar, 'start: a\na: "x" missing', "Line 2.*missing"),
        (Grammar, "start: a\n\na: /(/", "Line 3.*broken"),
        (Grammar, 'begin: "a"', "no rule 'start'"),
        (Grammar, 'start: "a" start', "No text"),
        (Grammar, "%import .secrets.A\nstart: A", "Line 1.*imported"),
        (Grammar, 'start: "a"~999999999', "too large"),
        (Grammar, "start: A40\nA0: /a/\n" + "".join(f"A{n + 1}: A{n} A{n}\n" for n in range(40)), "too large"),
        (Grammar, 'start: a40\na0: "a"\n' + "".join(f"a{n + 1}: a{n} a{n}\n" for n in range(40)), "too large"),
        (Grammar, "start: " + "(" * 2000 + '"a"' + ")" * 2000, "nested"),
        (Grammar, "start: " + '"a" ' * 60_000, "characters"),
        (Regex, "a(b", "position 1"),
        (Regex, r"(a)\1", "backreference"),
        (Regex, "a(?=b)", "lookaround"),
        (Regex, "(a{1000}){1000}", "too large"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_refusals_name_their_cause(kind, source, cause):
    with pytest.raises(ConstraintError, match=cause):
        kind(source)


@pytest.mark.parametrize(
    "name, good, bad",
    [
        ("json", '{"a": [1, -2.5e3, "x\\n"], "b": {}}', '{"a": 01}'),
        ("smiles", "CC(=O)Oc1ccccc1C(=O)[O-].[Na+]", "CC(=O"),
        (
            "cpp",
            "#include <vector>\nint sum(const std::vector<int>& v) {\n"
            "  int t = 0;\n  for (int x : v) t += x;\n  return t;\n}",
            "int f() { return 1 }",
        ),
    ],
)
def test_the_example_grammars(name, good, bad):
    grammar = Grammar(tiny.ROOT / "examples" / "grammars" / f"{name}.lark")
    assert accepts(grammar, good) and not accepts(grammar, bad)


def test_larks_syntax():
    grammar = Grammar(
        """
        ?start: item ("," item)~1..2 -> items
        item.2: ESCAPED_STRING | SIGNED_INT | "yes"i | "x".."z" ["!"]
        %import common (ESCAPED_STRING, SIGNED_INT, WS)
        %ignore WS
        """
    )
    texts = ['"a\\"", -3', "YeS,y!, z", "x", "x,x,x,x", '"a"b", 1']
    assert [accepts(grammar, text) for text in texts] == [True, True, False, False, False]


@pytest.mark.parametrize(
    "grammar, good, bad",
    [
        ("%import common.ESCAPED_STRING -> STRING\nstart: STRING", '"a\\""', '"a"b"'),
        ("%import common.C_COMMENT -> NOTE\nstart: NOTE NOTE", "/* a */" * 2, "/* a */ b *//**/"),
        ('start: "n=" n{2}\nn: %json {"enum": [1, 2]}', "n=21", "n=13"),  # which only llguidance reads
    ],
)
def test_imports_under_another_name_and_llguidances_syntax(grammar, good, bad):
    assert accepts(Grammar(grammar), good) and not accepts(Grammar(grammar), bad)


def test_a_choice():
    choice = Choice(iter(["yes", "yes, but", "", "a|b", "né"]))
    assert [accepts(choice, text) for text in ("yes", "", "a|b", "né", "a", "yes,")] == [True] * 4 + [False] * 2


def test_compiled_grammars_do_not_pile_up():
    schema = JsonSchema({"type": "integer"})
    assert accepts(schema, "1")
    compiled = weakref.ref(schema.checker)
    del schema
    gc.collect()
    assert compiled() is None
