"""A job for `launch.job` that saves and resumes, or has the fault that $FAULT names."""

SCRIPT = """
fault, resumed = os.environ["FAULT"], os.environ.get("LAUNCH_RESUME_FROM")
assert os.environ["LAUNCH_REHEARSAL"]
state = {"step": 0, "weight": 1, "momentum": 0}
if resumed and fault != "starts over":
    state = json.loads(Path(resumed, "state.json").read_text()) | ({"momentum": 0} if fault == "drops state" else {})

def save_checkpoint(folder):
    if fault == "crashes at save":
        raise TypeError("cannot pickle the optimizer")
    folder.mkdir()
    (folder / "state.json").write_text(json.dumps(state))
    (folder / ".done").touch()

while state["step"] < 6:
    step, weight, momentum = state.values()
    state = {"step": step + 1, "weight": weight + momentum, "momentum": momentum + 1}
    if state["step"] % 2 == 0 and fault != "never saves":
        save_checkpoint(OUTPUT / f"checkpoint-{state['step']}")
    if (ATTEMPT, state["step"], fault) == (2, 5, "none"):
        pause()
(OUTPUT / "result.json").write_text(json.dumps(state))
"""
