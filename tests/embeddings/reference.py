"""Prints reference.json: the first 16 numbers of sentence-transformers' own vectors for a few texts.

uv run --with sentence-transformers tests/embeddings/reference.py > tests/embeddings/reference.json
"""

import json

from sentence_transformers import SentenceTransformer

MODELS = ["sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "sentence-transformers/all-MiniLM-L6-v2"]
TEXTS = [
    "Is A-100 in stock?",
    "这双鞋还有码吗",
    "  Größe ４２,\tcafé\n🙂 𓀀𓀁 ",
    "Refund order 81 and tell the customer why. " * 30,
]

print("{")
for model in MODELS:
    vectors = SentenceTransformer(model).encode(TEXTS, normalize_embeddings=True)
    starts = {text: [round(float(x), 6) for x in vector[:16]] for text, vector in zip(TEXTS, vectors, strict=True)}
    print(f'"{model}": {json.dumps(starts, ensure_ascii=False)}{"," if model != MODELS[-1] else ""}')
print("}")
