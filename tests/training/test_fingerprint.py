import hashlib

import numpy as np
import pytest
from toys import make_incomplete_values

from jaximpute.training import fingerprint


@pytest.mark.parametrize("index", [np.s_[:], np.s_[:1], np.s_[:, ::2, 1:]])
def test_compute_fingerprint_in_chunks_matches_digest_of_all_bytes(index, monkeypatch):
    monkeypatch.setattr(fingerprint, "_MAX_CHUNK_BYTES", 100)
    array = make_incomplete_values((5, 41, 3))[index]
    expected = hashlib.sha256(f"float32{array.shape}".encode() + array.tobytes()).hexdigest()
    assert fingerprint.compute_fingerprint(array) == expected
