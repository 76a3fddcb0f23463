"""A conversation, rearranged so that a template has a place for every part of it."""

from dataclasses import replace
from typing import Any

from tokenstream.text.chat.habits import Habits
from tokenstream.text.conversation import (
    Conversation,
    Turn,
    last_prompt,
    paragraphs,
    with_reasoning,
)
from tokenstream.text.values import from_json, to_json

_TOOLS_HEADING = "You can call these tools:"


def adapted(chat: Conversation, habits: Habits) -> tuple[list[Turn], list[Any]]:
    """The turns and the tools. What the template keeps as it is stays as it is."""
    prompt = last_prompt(chat.turns)
    turns = [_adapted_turn(t, habits, is_earlier=n < prompt) for n, t in enumerate(chat.turns)]
    if any(turn.calls_as_text for turn in turns):
        turns = with_call_ids(turns)
    if any(len(turn.calls) > 1 for turn in turns) and not habits.shows_parallel_calls:
        turns = _one_call_at_a_time(turns)
    if habits.opening:
        turns[0] = replace(turns[0], content=turns[0].content.removeprefix(habits.opening))
    tools = chat.tools
    if tools and not habits.shows_tools:
        if turns[0].role != "system":
            turns.insert(0, Turn("system", ""))
        listing = f"{_TOOLS_HEADING}\n{_as_lines([tool['function'] for tool in tools])}"
        turns[0] = replace(turns[0], content=paragraphs(turns[0].content, listing))
        tools = []
    return _with_shown_roles(turns, habits), tools


def _adapted_turn(turn: Turn, habits: Habits, *, is_earlier: bool) -> Turn:
    if turn.data is not None and not habits.shows_data:
        turn = replace(turn, data=None)
    if turn.role != "assistant":
        return turn
    if habits.closing in habits.end_tokens and turn.content.rstrip().endswith(habits.closing):
        turn = replace(turn, content=turn.content.rstrip().removesuffix(habits.closing))
    if turn.calls and habits.call_form is None:
        functions = [call["function"] for call in turn.calls]
        lines = _as_lines([f | {"arguments": from_json(f["arguments"])} for f in functions])
        content = paragraphs(turn.content, turn.calls_as_text or lines)
        turn = replace(turn, content=content, calls=[], calls_as_text="")
    has_no_place = bool(turn.reasoning.strip()) and habits.reasoning_field is None
    if has_no_place and not (is_earlier and habits.cuts_earlier_reasoning):
        turn = replace(turn, content=with_reasoning(turn.reasoning, turn.content), reasoning="")
    elif turn.reasoning and turn.content and turn.calls and habits.refuses_text_with_reasoning:
        turn = replace(turn, content="", reasoning=paragraphs(turn.reasoning, turn.content))
    return turn


def _with_shown_roles(turns: list[Turn], habits: Habits) -> list[Turn]:
    """What has a role that the template passes over is said by the user."""
    result: list[Turn] = []
    joins_next = False
    for index, turn in enumerate(turns):
        is_system = turn.role == "system"
        if is_system:
            is_shown = habits.shows_later_system if index else habits.shows_system
        else:
            is_shown = turn.role != "tool" or habits.shows_results
        if not is_shown:
            turn = replace(turn, role="user", data=None)
        follows_user = bool(result) and result[-1].role == turn.role == "user"
        if follows_user and (joins_next or habits.roles_alternate):
            result[-1] = replace(turn, content=paragraphs(result[-1].content, turn.content))
        else:
            result.append(turn)
        joins_next = is_system and not is_shown
    return result


def _one_call_at_a_time(turns: list[Turn]) -> list[Turn]:
    """Each call in a turn of its own, followed by its result."""
    result: list[Turn] = []
    index = 0
    while index < len(turns):
        turn = turns[index]
        index += 1
        if len(turn.calls) < 2:
            result.append(turn)
            continue
        outcomes = []
        while index < len(turns) and turns[index].role == "tool":
            outcomes.append(turns[index])
            index += 1
        for number, call in enumerate(turn.calls):
            begun = Turn("assistant", "", turn.learn) if number else turn
            result.append(replace(begun, calls=[call]))
            ids = [outcome.fields.get("tool_call_id") for outcome in outcomes]
            later_ids = {later.get("id") for later in turn.calls[number + 1 :]} - {None}
            if call.get("id") in ids:
                result.append(outcomes.pop(ids.index(call.get("id"))))
            elif outcomes and ids[0] not in later_ids:
                result.append(outcomes.pop(0))
        result += outcomes
    return result


def with_call_ids(turns: list[Turn], *, renumber: bool = False) -> list[Turn]:
    """With the ids and names that link results to calls, which some templates need."""
    result = []
    waiting: list[tuple[Any, dict[str, Any]]] = []  # Each open call, after the id that it had.
    for index, turn in enumerate(turns):
        if turn.calls:
            waiting = []
            for number, call in enumerate(turn.calls):
                own_id = None if renumber else call.get("id")
                waiting.append(
                    (call.get("id"), call | {"id": own_id or f"c{index:05d}{number:03d}"})
                )
            turn = replace(turn, calls=[call for _, call in waiting])
        elif turn.role == "tool" and waiting:
            ids = [old_id for old_id, _ in waiting]
            answered = turn.fields.get("tool_call_id")
            _, call = waiting.pop(ids.index(answered) if answered in ids else 0)
            link = {
                "tool_call_id": call["id"],
                "name": turn.fields.get("name", call["function"]["name"]),
            }
            turn = replace(turn, fields=turn.fields | link)
        result.append(turn)
    return result


def _as_lines(objects: list[Any]) -> str:
    return "\n".join(map(to_json, objects))
