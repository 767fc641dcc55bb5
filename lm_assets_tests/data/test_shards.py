import numpy as np
import pyarrow as pa

from lm_assets.data.tokenizing.shards import SCHEMA, TOKENS, read_columns, shard_batch


def test_columns_are_read_without_keeping_the_tokens(tmp_path):
    document = np.ones(500_000, np.uint32), np.ones(500_000, bool)
    with pa.ipc.new_file(str(tmp_path / TOKENS), SCHEMA) as writer:
        for row in range(4):
            writer.write_batch(shard_batch([row], [2**63 + row], [row == 2], np.int32([500_000]), *document))
    before = pa.total_allocated_bytes()
    hashes, chats = read_columns(tmp_path, ["hash", "chat"])
    assert pa.total_allocated_bytes() - before < document[0].nbytes
    assert hashes.tolist() == [2**63 + row for row in range(4)]
    assert chats.tolist() == [False, False, True, False]
