"""The task that asks a saved model or adapter questions, and returns its answers."""

import transformers

from podlaunch_payload.train import importing
from podlaunch_payload.train.data import tokens
from podlaunch_payload.train.tasks import frameworks, messages


def main(request: messages.GenerateRequest) -> list[str]:
    transformers.logging.disable_progress_bar()
    trusts_code = request["trust_remote_code"]
    with importing.without_garbage_collection():  # transformers imports most of itself, and torch, at its first use
        tokenizer = transformers.AutoTokenizer.from_pretrained(request["model"], trust_remote_code=trusts_code)
    generate = frameworks.import_module("reloading").load_generator(request)

    def answer(question: str) -> str:
        if tokenizer.chat_template:
            ids = tokens.prompt_ids(tokenizer, [{"role": "user", "content": question}])
        else:
            ids = tokenizer(question)["input_ids"]
        return str(tokenizer.decode(generate(list(ids)), skip_special_tokens=True)).strip()

    return [answer(question) for question in request["questions"]]


if __name__ == "__main__":
    # The newline ends any line that a library has left unfinished.
    print("\n" + messages.GENERATE.serve(main))
