"""A server on a thread of this process, with the official client."""

from contextlib import contextmanager
from threading import Event, Thread

import openai

from lm_assets.serving.access import listen
from lm_assets.serving.following import Following
from lm_assets.serving.server import Server
from lm_assets.serving.shared_bases import SharedBases
from lm_assets.store.shared import open_store
from lm_assets.store.tags import move_tag
from lm_assets_tests.serving.lessons import user


def point_tag(project, name, tag):
    """Moves the tag to a recipe's model, and returns that model's fingerprint."""
    entry = {key: project.results[name].manifest[key] for key in ("asset", "fingerprint")}
    move_tag(open_store(project.path), tag, "set", lambda old: [entry, *old])
    return entry["fingerprint"]


class Running:
    def __init__(self, project, ref, width, queue, key):
        """`ref` may hold several names. The first is the one that is asked by default."""
        self.ref, *others = refs = ref.split()
        self.log, self.listener, shared = [], listen("127.0.0.1", 0, key), SharedBases() if others else None
        served = [Following(open_store(project.path), name, width, self.log.append, shared) for name in refs]
        self.server = Server(served, key, queue)
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/v1"
        self.client = openai.OpenAI(base_url=self.url, api_key=key or "none", max_retries=0, timeout=120)

    @property
    def model(self):
        return self.server.served[self.ref].model

    def ask(self, messages="Greet", **options):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.client.chat.completions.create(**{"model": self.ref, "messages": messages} | options)

    def text(self, *messages, **options):
        return self.ask(*messages, **options).choices[0].message.content

    def streamed(self, text, **options):
        options |= {"model": self.ref, "messages": user(text), "stream_options": {"include_usage": True}}
        with self.client.chat.completions.stream(**options) as stream:
            stream.until_done()
            return stream.current_completion_snapshot

    @contextmanager
    def paused(self):
        """The next pass waits until the block ends. Gives each pass's count of tokens."""
        passes, released = [], Event()

        def before(_, ids):
            passes.append(ids[0].numel())
            released.wait(120)

        model = self.model.generator.network.model
        model.get_input_embeddings().register_forward_pre_hook(before)
        try:
            yield passes
        finally:
            released.set()


@contextmanager
def serving(project, ref, width=8, queue=64, key=""):
    running = Running(project, ref, width, queue, key)
    (thread := Thread(target=running.server.run, args=([running.listener],))).start()
    try:
        yield running
    finally:
        running.server.should_exit = True
        thread.join()
