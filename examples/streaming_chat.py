"""Streams two turns of a conversation without blocking the event loop.

python examples/streaming_chat.py MODEL
"""

import asyncio
import sys

import litert_executor as lx


async def talk(chat: lx.Conversation) -> None:
    for question in ("Name a river in France.", "Which city does it run through?"):
        print(f"> {question}")
        async for piece in chat.astream(question, max_tokens=40):
            print(piece.text, end="", flush=True)
            if piece.result:
                print(f"\n({piece.result.stats.reused_tokens} tokens of the history were already cached.)")


with lx.load(sys.argv[1]) as llm:
    asyncio.run(talk(llm.conversation(system="Answer in one sentence.")))
