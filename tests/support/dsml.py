"""Answers as DeepSeek-V4 writes them."""

import json

QUESTION = [{"role": "user", "content": "What is the weather in 杭州?"}]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "units": {"type": "array"}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("weather", "news")
]
CALLS = [
    ("weather", {"city": '杭州 "<b>"\n🙂', "days": 3}),
    ("news", {"units": ["°C", {"a": None}], "city": "42"}),
]
REASONING, TEXT = "Is 1 < 2? I should ask.", "Let me look."


def markup(calls):
    lines = ["\n\n<｜DSML｜tool_calls>"]
    for name, arguments in calls:
        lines.append(f'<｜DSML｜invoke name="{name}">')
        for key, value in arguments.items():
            is_text = isinstance(value, str)
            tag = f'<｜DSML｜parameter name="{key}" string="{str(is_text).lower()}">'
            lines.append(
                f"{tag}{value if is_text else json.dumps(value, ensure_ascii=False)}</｜DSML｜parameter>"
            )
        lines.append("</｜DSML｜invoke>")
    return "\n".join([*lines, "</｜DSML｜tool_calls>"])


TWO_CALLS = f"{REASONING}</think>{TEXT}{markup(CALLS)}"
