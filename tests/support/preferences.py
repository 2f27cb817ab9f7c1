"""Rows and jobs for the tests that train with DPO and KTO."""

import json

from support.project import SCRIPTS

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def said(role, text):
    return [{"role": role, "content": text}]


def rows_of(shape, numbers):
    """Return rows in one of the shapes that trl takes. Their lengths differ, so that batches need padding."""
    rows = []
    for number in numbers:
        question, good, bad = f"What is {number**3}?", f" It is {number * 7}.", " No" + "o" * (number % 5)
        prompt, chosen, rejected = said("user", question), said("assistant", good), said("assistant", bad)
        is_good = number % 3 > 0
        shapes = {
            "turns": {"prompt": prompt, "chosen": chosen, "rejected": rejected},
            "implicit-turns": {"chosen": prompt + chosen, "rejected": prompt + rejected},
            "text": {"prompt": question, "chosen": good, "rejected": bad},
            "implicit-text": {"chosen": question + good, "rejected": question + bad},
            "labelled-turns": {"prompt": prompt, "completion": chosen if is_good else rejected, "label": is_good},
            "labelled-text": {"prompt": question, "completion": good if is_good else bad, "label": is_good},
        }
        rows.append(shapes[shape])
    return rows


def recipe_for(folder, model, shape, method, zero_stage=None, **args):
    """Write 14 rows to train on and 5 to evaluate on, and return a job's `train` section that takes 4 steps."""
    (folder / "chat.jinja").write_text(TEMPLATE)
    for name, numbers in ((shape, range(14)), (f"{shape}-eval", range(20, 25))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_of(shape, numbers)))
    columns = {"columns": {"text": "prompt"}} if shape in ("text", "labelled-text") else {}
    schedule = {"max_steps": 4, "save_steps": 4, "eval_steps": 4, "eval_strategy": "steps", "logging_steps": 1}
    return {
        "objective": "kto" if shape.startswith("labelled") else "dpo",
        "model": str(model),
        "method": method,
        "data": {"path": f"{shape}.jsonl", "eval": f"{shape}-eval.jsonl", **columns},
        **({"strategy": {"zero_stage": zero_stage}} if zero_stage else {}),
        "args": {"chat_template_path": "chat.jinja", "learning_rate": 3e-3, "per_device_train_batch_size": 4}
        | schedule
        | args,
    }


def train_cases(tiny, folder, cases, trainers, ranks=1):
    """Train every case in one process for each rank, and return the logs."""
    (folder / "cases.json").write_text(
        json.dumps({name: {"train": train, "trainers": trainers} for name, train in cases.items()})
    )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    tiny.run(*(torchrun if ranks > 1 else ()), SCRIPTS / "preference_cases.py", "cases.json", cwd=folder)
    return json.loads((folder / "logs.json").read_text())


def figures(log):
    """Return a log's numbers by step and name, without those that measure time."""
    return {
        (record["step"], name): value
        for record in log
        for name, value in record.items()
        if not name.endswith(("runtime", "per_second", "step_time"))
    }
