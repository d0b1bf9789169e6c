"""The process that runs chat templates: `python -P sandbox.py`. It imports nothing of jaxrig.

A template is a stranger's code. Jinja's sandbox, narrowed as Transformers does, keeps it from
Python's objects, but bounds neither its time nor its memory. Here the kernel does.

Each line of its input is a request in JSON, and each line of its output the text or the fault. The
first request has the templates and the limits.
"""

import json
import resource
import signal
import sys
import time
from datetime import datetime
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace


class _Generation(Extension):
    """`{% generation %}` marks answers for Transformers. Here they are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"{name!r} is an unsafe name in a namespace")
        Namespace.__setitem__(self, name, value)


def _dict(*pairs: Any, **named: Any) -> dict[Any, Any]:
    """The class itself would lead to its unbound methods, which change their argument."""
    return dict(*pairs, **named)


def _raise(message: str) -> None:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter sorts the keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class _Runner:
    def start(self, texts: dict[str, str], date: str, memory_bytes: int, characters: int) -> str:
        for kind, limit in ((resource.RLIMIT_DATA, memory_bytes), (resource.RLIMIT_CORE, 0)):
            soft, hard = resource.getrlimit(kind)
            resource.setrlimit(kind, (limit if soft < 0 else min(limit, soft), hard))
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, "jinja2.ext.loopcontrols"],
        )
        vars(_dict)["fromkeys"] = dict.fromkeys
        jinja.filters["tojson"] = _to_json
        jinja.globals.update(raise_exception=_raise, dict=_dict, namespace=_Namespace)
        jinja.globals.update(strftime_now=datetime.fromisoformat(date).strftime)
        self._templates = {name: jinja.from_string(text) for name, text in texts.items()}
        self._characters = characters
        return ""

    def render(self, name: str, variables: dict[str, Any]) -> str:
        parts, size = [], 0
        for part in self._templates[name].generate(variables):
            parts.append(part)
            size += len(part)
            if size > self._characters:
                raise MemoryError
        return "".join(parts)


def main() -> None:
    runner = _Runner()
    for line in sys.stdin:
        action, seconds, arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
        try:
            answer: dict[str, Any] = {"text": getattr(runner, action)(**arguments)}
        except MemoryError:
            return
        except TemplateSyntaxError as error:
            answer = {"fault": f"line {error.lineno} is not valid Jinja: {error.message}"}
        except Exception as error:  # a template is a program, and may fail in any way
            answer = {"fault": str(error)[:500] or type(error).__name__}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer | {"seconds": time.process_time()}), flush=True)


if __name__ == "__main__":
    main()
