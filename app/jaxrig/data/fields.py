"""The names of a record's fields: which form of conversation they make, and what each one is.

`FORMS` and `_BESIDE` have the usual names, and data.columns gives others.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from jaxrig.config.schema import DataConfig
from jaxrig.data import cells, chats
from jaxrig.data.records import DEFAULT_FIELD
from jaxrig.util.errors import UsageError, closest

Columns = Mapping[str, Sequence[str]]  # by role, the fields that the user has named


class Form(NamedTuple):
    """A record has it if it has one of `prompts`, and one of `answers` if there are any."""

    prompts: tuple[str, ...]
    answers: tuple[str, ...] = ()
    before: tuple[str, ...] = ()  # more of the question, where a record has them
    after: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # these may be a part of the question, or not
    labels: tuple[str, ...] = ()  # as a `label`, these say "do not learn" and are no class


_ANSWERS = ("completion", "output", "response", "answer", "solution", "assistant")
_CONTEXT = ("input", "context", "passage")
_PAIR = Form((), _ANSWERS, after=_CONTEXT, doubts=("choices", "options", DEFAULT_FIELD))
_TRL = Form(("prompt",), ("completion",), ("instruction",), _CONTEXT, labels=("false", "0"))
FORMS = (  # the first that a record has counts
    Form(("messages",), labels=("false",)),
    Form(("conversations",), labels=("false",)),
    Form(("conversation",), labels=("false",)),
    _TRL,
    Form(("instruction",), ("output",), after=("question", *_CONTEXT), doubts=(DEFAULT_FIELD,)),
    _PAIR._replace(prompts=("prompt", "question", "query", "problem"), before=("instruction",)),
    *(_PAIR._replace(prompts=(name,)) for name in ("instruction", "input", "context")),
    _PAIR._replace(prompts=("user",), answers=("assistant",), before=("instruction",)),
)
_BESIDE = {  # any form, by role
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "weight": (*chats.MARKS, "kto_tag"),
    "reasoning": (),
    "variables": ("chat_template_kwargs",),
}
_USUAL = frozenset(chain(*(chain(*form._replace(labels=())) for form in FORMS), *_BESIDE.values()))


def plain(name: Any) -> str:
    return str(name).strip().lower().replace(" ", "_")


def listed(names: Iterable[Any]) -> str:
    return ", ".join([repr(str(name)[:40]) for name in names][:12]) or "none"


def is_filled(value: Any) -> bool:
    """NaN is how pandas writes a missing value."""
    if isinstance(value, str):
        return bool(value.strip())
    return value == value and value not in (None, [], {})


def columns_of(data: DataConfig) -> Columns:
    return {**data.columns, "messages": [data.field]} if data.field else data.columns


def named(columns: Columns) -> list[str]:
    return [name for names in columns.values() for name in names]


def _forms(columns: Columns) -> Sequence[Form]:
    """Those that data.columns leaves. Where it names a side, the other has any usual name."""
    prompts, answers = (tuple(columns.get(role, ())) for role in ("prompt", "completion"))
    if columns.get("messages"):
        return [Form(tuple(columns["messages"]), labels=("false",))]
    if prompts:
        sides = [answers] if answers else [_TRL.answers, _ANSWERS]
        return [Form(prompts, side) for side in sides]
    if answers or "messages" in columns:
        return [form._replace(answers=answers or form.answers) for form in FORMS if form.answers]
    return FORMS


class Fields:
    """A record's fields by their plain names, and which of them have been read."""

    def __init__(self, record: Mapping[Any, Any], columns: Columns) -> None:
        self.record, self.columns = record, columns
        self._spelt: dict[str, list[Any]] = {}
        for name in record:
            self._spelt.setdefault(plain(name), []).append(name)
        self._claimed = {plain(name) for name in named(columns)}
        self.used: set[Any] = set()

    def key(self, name: str) -> Any:
        """The record's own spelling. `page.body` may be a part of `page`."""
        keys = self._spelt.get(plain(name)) or self._spelt.get(plain(name.partition(".")[0]), [])
        if len(keys) > 1 and name not in named(self.columns):
            raise UsageError(
                f"several fields could be {name!r}: {listed(keys)}",
                remedy="name one exactly with data.field or data.columns, or rename the others",
            )
        return name if name in keys else next(iter(keys), None)

    def get(self, name: str) -> Any:
        value = self.record.get(self.key(name))
        if plain(name) in self._spelt or not is_filled(value):
            return value
        inner, value = name.partition(".")[2], cells.parsed(value, f"the field {self.key(name)!r}")
        fields = Fields(value if isinstance(value, dict) else {}, {})
        if fields.key(inner) is None:
            raise UsageError(f"it has no field {name!r}", remedy="check the name after the dot")
        return fields.get(inner)

    def among(self, names: Iterable[str], role: str) -> list[str]:
        """Those that the record has. One that data.columns names has no other role."""
        if role in self.columns and (self.columns[role] or role in _BESIDE):
            return [name for name in self.columns[role] if self.key(name) is not None]
        return [name for name in names if name in self._spelt and name not in self._claimed]

    def take(self, names: Iterable[str]) -> dict[str, Any]:
        """The values that are not blank, by name."""
        values = {name: self.get(name) for name in names}
        self.used.update(map(self.key, values))
        return {name: value for name, value in values.items() if is_filled(value)}

    def of(self, role: str) -> dict[str, Any]:
        return self.take(self.among(_BESIDE[role], role))

    def sides(self, form: Form) -> tuple[list[str], list[str]] | None:
        prompts = self.among(form.prompts, "prompt" if form.answers else "messages")
        answers = self.among(form.answers, "completion") if form.answers else []
        return (prompts, answers) if prompts and (answers or not form.answers) else None

    def form(self) -> Form | None:
        """A table has the fields of all its rows' forms, so one with values comes first."""
        forms = [form for form in _forms(self.columns) if self.sides(form)]
        if not self.columns.get("messages"):  # `conversation` may be an id
            lists = [form for form in forms if not form.answers]
            ids = [form for form in lists if not _may_be_list(self.get(form.prompts[0]))]
            forms = [form for form in forms if form not in ids]
        filled = (form for form in forms if any(map(is_filled, self._values(form))))
        form = next(filled, forms[0] if forms else None)
        if form is None and cells.messages_in(self.get(DEFAULT_FIELD), "the field 'text'"):
            return Form((DEFAULT_FIELD,))
        return form

    def _values(self, form: Form) -> list[Any]:
        values = [self.get(name) for side in self.sides(form) or () for name in side]
        return [value for value in values if value != "[]"]


def _may_be_list(value: Any) -> bool:
    is_list = isinstance(value, list | dict) or str(value).lstrip().startswith("[")
    return is_list or not is_filled(value)


def may_be_read(names: Iterable[str], columns: Columns) -> list[str]:
    wanted = _USUAL | {plain(x) for name in named(columns) for x in (name, name.partition(".")[0])}
    return [name for name in names if plain(name) in wanted]


def keys_of(names: Iterable[Any], columns: Columns) -> list[str]:
    """Of a record's names, those that make it a conversation."""
    fields = Fields({name: None for name in names if isinstance(name, str)}, columns)
    sides = next(filter(None, map(fields.sides, _forms(columns))), ())
    return [fields.key(name) for side in sides for name in side]


def key_fields(columns: Columns) -> list[str]:
    """Every conversation has one of these."""
    names = (name for form in _forms(columns) for name in form.prompts)
    return list(dict.fromkeys(each for name in names for each in (name, name.partition(".")[0])))


def refuse_missing(names: Iterable[Any], columns: Columns, what: str) -> None:
    fields = Fields(dict.fromkeys(names), columns)
    for role, wanted in columns.items():
        for name in wanted:
            if fields.key(name) is None:
                raise UsageError(
                    f"{what} has no field {name!r}; its fields are {listed(fields.record)}",
                    closest=closest(name, map(str, fields.record)),
                    remedy=f"name the {role} with data.columns.{role}=NAME, or with [NAME,NAME]",
                )
