"""Scores results with plain transformers and peft, in a process that cannot import lm_assets."""

import json
import sys
from pathlib import Path

sys.modules["lm_assets"] = None

import torch  # noqa: E402
from peft import PeftModel  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig  # noqa: E402


@torch.no_grad()
def score(folder, base, quantized, examples, **_):
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    options = {"dtype": torch.float32, "trust_remote_code": True}
    if quantized:
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    if (Path(folder) / "adapter_config.json").exists():
        model = AutoModelForCausalLM.from_pretrained(base, **options)
        for module in model.modules():
            module.support_avx512bf16_for_cpu = False  # bitsandbytes' inference kernel computes in bf16.
        if len(tokenizer) > model.config.vocab_size:
            model.resize_token_embeddings(len(tokenizer))
        model = PeftModel.from_pretrained(model, folder)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
    total = count = 0
    for example in examples:
        ids = torch.tensor([example["input_ids"]])
        labels = ids.where(torch.tensor([example["loss_mask"]]).bool(), -100)
        targets = int((labels[0, 1:] != -100).sum())
        total, count = (
            total + float(model.eval()(input_ids=ids, labels=labels).loss) * targets,
            count + targets,
        )
    logits = model(input_ids=torch.tensor([examples[0]["input_ids"]])).logits[0, :, :64]
    return {"loss": total / count, "logits": logits.tolist(), "added": tokenizer.get_added_vocab()}


if __name__ == "__main__":
    requests = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[1]).write_text(json.dumps({name: score(**request) for name, request in requests.items()}))
