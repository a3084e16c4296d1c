"""Small random changes to a file's bytes."""

_NOISE = [
    *(b"", b"\n", b"\r", b" ", b"\t", b",", b";", b"|", b"::", b'"', b"[", b"]", b"(", b".", b"-"),
    *(b"\0", b"\0\0\0\0", b"\1\0\0\0", b"\xff\xff\xff\x7f", b"\xff" * 4, b"\xef\xbb\xbf"),
    *(b"0", b"1", b"e999", b"nan", b"NA", b"id", b"word", b"Total", b"sep=", b"9" * 30),
    *(character.encode() for character in "\N{SUPERSCRIPT TWO}\N{NO-BREAK SPACE}\u2028\u0663"),
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(min(len(data), rng.choice([16, 200, 10**6])) or 1)
        start = rng.randrange(len(data) or 1)
        copied = data[start : start + rng.choice([4, 40])]
        noise = rng.choice([rng.choice(_NOISE), rng.choice(_NOISE), rng.randbytes(1), copied])
        noise *= rng.choices([1, 5000], [200, 1])[0]
        if rng.random() < 0.1:  # the same change on every line
            data = data.replace(data[at : at + 1] or b"\n", noise[:40])
        else:
            data[at : at + rng.choice([0, 0, 1, len(noise), len(noise), 7, len(data)])] = noise
    return bytes(data)
