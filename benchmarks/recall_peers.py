"""Other libraries' memory search, with local models and no chat model.

Each takes a user's messages, and gives a function from a question to their positions, best first.
"""

import os
import tempfile
import uuid
from contextlib import contextmanager

MODEL, DIMENSIONS = "sentence-transformers/all-MiniLM-L6-v2", 384
RESULTS = 200  # more than fit in the prompt


@contextmanager
def langgraph(texts):
    from langgraph.store.memory import InMemoryStore
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL)
    index = {"embed": lambda texts: model.encode(texts).tolist(), "dims": DIMENSIONS}
    store = InMemoryStore(index=index)
    for at, text in enumerate(texts):
        store.put(("user",), str(at), {"text": text}, index=["text"])
    yield lambda query: [
        int(item.key) for item in store.search(("user",), query=query, limit=RESULTS)
    ]


@contextmanager
def mem0(url, texts):
    """On PostgreSQL with pgvector, where it searches by both keywords and vectors."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MEM0_TELEMETRY="False", MEM0_DIR=folder)  # read on import
        import spacy
        from mem0 import Memory

        # Mem0 would go on without this, and be measured with a weaker search than it has.
        spacy.load("en_core_web_sm")
        vectors = {
            "connection_string": url,
            "embedding_model_dims": DIMENSIONS,
            "hnsw": False,
            "collection_name": f"bench_{uuid.uuid4().hex}",
        }
        memory = Memory.from_config(
            {
                "embedder": {"provider": "huggingface", "config": {"model": MODEL}},
                "vector_store": {"provider": "pgvector", "config": vectors},
                "llm": {"provider": "openai", "config": {"api_key": "never-used"}},
                "history_db_path": ":memory:",
            }
        )
        for at, text in enumerate(texts):
            memory.add(text, user_id="user", metadata={"at": at}, infer=False)

        def search(query):
            found = memory.search(query, filters={"user_id": "user"}, top_k=RESULTS, threshold=0)
            return [each["metadata"]["at"] for each in found["results"]]

        yield search
        memory.vector_store.delete_col()
