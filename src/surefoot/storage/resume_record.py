"""The `[[resumed]]` tables of `config.toml`."""

from dataclasses import dataclass

from surefoot.constraints.limit import Limits, parse_limit
from surefoot.core.migrations import Document
from surefoot.core.validation import validate_value


@dataclass(frozen=True, kw_only=True)
class ResumeRecord:
    """The arguments that applied until a call of `resume` changed them."""

    after_update: int  # the number of updates at that call
    steps: int
    limits: Limits  # only `value` and `kind` are stored
    env: str | None = None
    encoded_env_kwargs: Document | None = None

    def to_document(self) -> Document:
        """Limits are stored in the syntax of the `--limit` option."""
        document = {
            "after_update": self.after_update,
            "env": self.env,
            "env_kwargs": self.encoded_env_kwargs,
            "steps": self.steps,
            "limits": {name: str(limit) for name, limit in self.limits.items()},
        }
        return {key: value for key, value in document.items() if value is not None}

    @staticmethod
    def from_document(document: Document) -> ResumeRecord:
        limits = validate_value("resumed.limits", document.get("limits", {}), dict[str, str])
        return ResumeRecord(
            after_update=validate_value("resumed.after_update", document.get("after_update"), int),
            steps=validate_value("resumed.steps", document.get("steps"), int),
            limits={name: parse_limit(f"limit={text}")[1] for name, text in limits.items()},
            env=document.get("env"),
            encoded_env_kwargs=document.get("env_kwargs"),
        )
