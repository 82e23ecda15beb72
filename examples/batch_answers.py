"""Answers several prompts at once. They share passes, and each gets the text that it would get alone.

python examples/batch_answers.py MODEL
"""

import sys

import litert_executor as lx

COUNTRIES = ["France", "Italy", "Japan", "Egypt"]

with lx.load(sys.argv[1]) as llm:
    prompts = [f"What is the capital of {country}?" for country in COUNTRIES]
    results = llm.generate_batch(prompts, max_tokens=16)
for country, result in zip(COUNTRIES, results, strict=True):
    print(f"{country}: {result.text}")
