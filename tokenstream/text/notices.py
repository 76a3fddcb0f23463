"""The ways in which a record can be stored other than as it was meant. Each is counted."""

from typing import NamedTuple

Notices = dict[str, str]  # An example of each cause, by the cause's name.


class Cause(NamedTuple):
    summary: str  # Reads on from "Records with".
    remedy: str


_OTHER_TEMPLATE = "Pass a chat_template that keeps it."

CAUSES = {
    "reasoning": Cause(
        "reasoning that the chat template leaves out",
        "Most keep only the last answer's. To learn all of it, make one record for each answer "
        "and pass learn='last' (--learn last).",
    ),
    "answer": Cause("text of the assistant that the chat template leaves out", _OTHER_TEMPLATE),
    "call": Cause("a tool call that the chat template leaves out, or part of one", _OTHER_TEMPLATE),
    "context": Cause("a prompt or tool result that the chat template leaves out", _OTHER_TEMPLATE),
    "stop_token": Cause(
        "an answer that ends in no stop token",
        "Use a chat template that ends each turn with a special token of this tokenizer.",
    ),
    "role": Cause(
        "an unknown role, whose turns carry no loss",
        "Rename it to 'assistant' if they are to be learned.",
    ),
    "flag": Cause(
        "a flag on a turn that is not applied",
        "A loss is on whole turns of the assistant, and is either on or off.",
    ),
    "label": Cause(
        "a label of false, which are learned like the others",
        "Remove them, or keep the column (--meta label) and read with where={'label': True}.",
    ),
    "column": Cause(
        "messages that end before the answer, and a column that may hold it and is left out",
        "To learn it, pass columns={'prompt': 'messages', 'completion': NAME} (--column).",
    ),
    "not_json": Cause(
        "messages as Python prints them, which are taken for plain text",
        "Export them as JSON Lines or Parquet, or put JSON in the cells.",
    ),
    "system": Cause(
        "two system prompts, of which the column's is left out", "Keep one, or join them."
    ),
    "template_argument": Cause(
        "chat_template_kwargs that the chat template does not read", "Check the names."
    ),
}
