"""Long text, cut into pieces that join to give it again."""

from collections.abc import Iterable, Iterator

DOCUMENT_CHARS = 8192


def cut_into_documents(blocks: Iterable[str], limit: int = DOCUMENT_CHARS) -> Iterator[str]:
    """Cuts after a paragraph, else a line, else a word. Where one block ends and the next begins has no effect."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > limit:
            end = start + limit
            for mark in ("\n\n", "\n", " "):
                if (at := text.rfind(mark, start + limit // 2, end)) >= 0:
                    end = at + len(mark)
                    break
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def cut_at_lines(text: str, limit: int) -> Iterator[str]:
    """Pieces of at most `limit` characters that join to give the text."""
    start = 0
    while len(text) - start > limit:
        end = text.rfind("\n", start, start + limit) + 1 or start + limit
        yield text[start:end]
        start = end
    if start < len(text):
        yield text[start:]
