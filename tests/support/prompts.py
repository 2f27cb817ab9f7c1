"""Rows, rewards and jobs for the tests of GRPO and distillation."""

import json

from support.preferences import TEMPLATE, said

# A random model earns different rewards with these, so that it has something to learn.
REWARDS = """
from scoring import text_of


def letters(completions, weight, **kwargs):
    return [factor * sum(map(str.isalpha, text_of(completion))) for completion, factor in zip(completions, weight)]


async def odd_only(completion_ids, facts, **kwargs):
    return [ids[0] % 7 if fact["number"] % 2 else None for ids, fact in zip(completion_ids, facts)]
"""
SCORING = """
def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def recipe_for(folder, model, teacher=None, method="lora", shape="turns", zero_stage=None, **args):
    """Write 18 prompts to train on and 3 to evaluate on, and return a job's `train` section that takes 4 steps.

    The objective is distillation if there is a teacher, and otherwise GRPO.
    """
    objective = "distill" if teacher else "grpo"
    for name, text in (("chat.jinja", TEMPLATE), ("rewards.py", REWARDS), ("scoring.py", SCORING)):
        (folder / name).write_text(text)
    data = {"path": f"{objective}-{shape}.jsonl", "eval": f"{objective}-{shape}-eval.jsonl"}
    for name, numbers in ((data["path"], range(18)), (data["eval"], range(20, 23))):
        questions = {number: f"What is {number**3}?" for number in numbers}
        rows = [
            {"prompt": said("user", question) if shape == "turns" else question}
            | ({} if teacher else {"weight": number / 4 + 1, "facts": {"number": number}})
            for number, question in questions.items()
        ]
        write_rows(folder / name, rows)
    schedule = {"max_steps": 4, "save_steps": 4, "eval_steps": 4, "eval_strategy": "steps", "logging_steps": 1}
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "max_completion_length": 6}
    return {
        "objective": objective,
        "model": str(model),
        **({"teacher": str(teacher)} if teacher else {"rewards": ["rewards.py:letters", "rewards.py:odd_only"]}),
        "method": method,
        **({} if method == "full" else {"lora": {"dropout": 0}}),  # as in peft's own config
        "data": data | ({"columns": {"text": "prompt"}} if shape == "text" else {}),
        **({"strategy": {"zero_stage": zero_stage}} if zero_stage else {}),
        "args": {"chat_template_path": "chat.jinja", "learning_rate": 3e-3}
        | ({} if teacher else {"num_generations": 4})
        | schedule
        | sizes
        | args,
    }
