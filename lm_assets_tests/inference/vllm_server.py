"""A stand-in for `vllm serve` on loopback, with the routes and errors of vLLM 0.32.

It samples with plain transformers and peft, from the files that it is told to load.
"""

import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import AutoModelForCausalLM

_NO_ROUTE = 404, {"detail": "Not Found"}


def error(status, message):
    return status, {"error": {"message": message, "type": "Error", "param": None, "code": status}}


class VllmServer:
    """Its attributes stand for vLLM's options. Any reply that `check` gives to a request is sent instead."""

    def __init__(self, base):
        self.base, self.name, self.key = AutoModelForCausalLM.from_pretrained(base).eval(), "tiny", None
        self.enable_lora = self.runtime_updating = self.processed_logprobs = self.shares_files = True
        self.max_lora_rank, self.max_model_len, self.ignored_layers = 64, 4096, ()
        self.generation_config = {"top_k": 2, "temperature": 0.1}
        self.check = lambda path, body: None
        self.reported = lambda token, logprob: logprob
        self.script = lambda prompt, seed: []
        """The tokens that it must write after a prompt."""
        self.adapters, self.loaded, self.completions = {}, [], []
        self._port, self._lock = 0, threading.Lock()

    @property
    def sampler(self):
        return {"url": f"http://127.0.0.1:{self._port}/v1", "name": "tiny"}

    def __enter__(self):
        """Entered again, it comes back on the same port, without its adapters."""
        owner, self.adapters = self, {}

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                status, reply = owner._respond(self.path, body, self.headers["Authorization"])
                content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

        self._server = Server(("127.0.0.1", self._port), Handler)
        self._port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.socket.close()

    def _respond(self, path, body, authorization):
        if self.key and authorization != f"Bearer {self.key}":
            return 401, {"error": f"Unauthorized: {authorization}"}
        routes = {"/v1/models": self._models, "/v1/completions": self._complete}
        if self.runtime_updating:
            routes |= {"/v1/load_lora_adapter": self._load, "/v1/unload_lora_adapter": self._unload}
        if reply := self.check(path, body):
            return reply
        with self._lock:
            return routes[path](body) if path in routes else _NO_ROUTE

    def _models(self, _):
        cards = [{"id": name, "parent": self.name} for name in self.adapters]
        return 200, {"object": "list", "data": [{"id": self.name, "parent": None}, *cards]}

    def _load(self, body):
        name, folder = body["lora_name"], Path(body["lora_path"])
        if name in self.adapters:
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        if not self.enable_lora:
            return error(500, "Call to add_lora method failed: LoRA is not enabled. Use --enable-lora.")
        if not (self.shares_files and folder.is_absolute() and folder.exists()):
            return error(404, f"Loading lora {name} failed: No adapter found for {folder}")
        config = json.loads((folder / "adapter_config.json").read_text())
        if config["r"] > self.max_lora_rank:
            return error(500, f"LoRA rank {config['r']} is greater than max_lora_rank {self.max_lora_rank}.")
        assert not config["rank_pattern"] and not config["alpha_pattern"]
        with torch.random.fork_rng():  # A run in this process has the same generator.
            model = PeftModel.from_pretrained(copy.deepcopy(self.base), folder).eval()
        for place, layer in model.named_modules():
            if isinstance(layer, LoraLayer) and place.endswith(self.ignored_layers):
                layer.scaling["default"] = 0
        self.adapters[name] = model
        self.loaded.append(folder)
        return 200, f"Success: LoRA adapter '{name}' added successfully."

    def _unload(self, body):
        if self.adapters.pop(name := body["lora_name"], None) is None:
            return error(404, f"The lora adapter '{name}' cannot be found.")
        return 200, f"Success: LoRA adapter '{name}' removed successfully."

    @torch.no_grad()
    def _complete(self, body):
        if (model := ({self.name: self.base} | self.adapters).get(body["model"])) is None:
            return error(404, f"The model `{body['model']}` does not exist.")
        if len(prompt := body["prompt"]) + body["max_tokens"] > self.max_model_len:
            return error(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        settings, stops = self.generation_config | body, body.get("stop_token_ids", [])
        stops = stops if body.get("ignore_eos") else [*stops, model.config.eos_token_id]
        generator, script = torch.Generator().manual_seed(body["seed"]), self.script(prompt, body["seed"])
        tokens, logprobs, likeliest = [], [], []
        scripted = model(torch.tensor([prompt + script])).logits[0, len(prompt) - 1 :] if script else None
        while len(tokens) < min(body["max_tokens"], settings.get("max_new_tokens", 1 << 20)):
            raw = scripted[len(tokens)] if script else model(torch.tensor([prompt + tokens])).logits[0, -1]
            logits = raw.float() / (settings["temperature"] or 1)
            if settings["top_k"] > 0:
                logits[logits < logits.topk(settings["top_k"]).values[-1]] = -torch.inf
            drawn = torch.multinomial(logits.softmax(0), 1, generator=generator)
            token = script[len(tokens)] if script else int(drawn if settings["temperature"] else raw.argmax())
            scores = (logits if self.processed_logprobs else raw.float()).log_softmax(0)
            tokens.append(token)
            logprobs.append(self.reported(token, float(scores[token])))
            shown = [token, *scores.topk(body["logprobs"]).indices.tolist()]
            likeliest.append({f"token_id:{one}": float(scores[one]) for one in shown})
            if token in stops:
                break
        self.completions.append(body | {"tokens": tokens})
        choice = {
            "index": 0,
            "text": "",
            "token_ids": tokens if body.get("return_token_ids") else None,
            "logprobs": {"token_logprobs": logprobs, "top_logprobs": likeliest},
            "finish_reason": "stop" if tokens[-1] in stops else "length",
        }
        return 200, {"object": "text_completion", "choices": [choice]}
